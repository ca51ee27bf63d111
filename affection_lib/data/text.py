"""Raw text to the release's `utterance_spelled` form: lower-case words without punctuation.

Contractions are expanded as whole words only, so "the rabbit's ears" keeps its possessive.
In scripts that put no spaces between words, each character is a word.
"""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib.resources import files
from itertools import groupby
from typing import Self

import regex
from symspellpy import SymSpell, Verbosity

# One character with its marks. The line-breaking class SA is Thai, Lao, Khmer, Myanmar and the Tai
# scripts. Japanese's sign for a long vowel belongs to no script.
UNSPACED = regex.compile(
    r"[\p{Han}\p{Hiragana}\p{Katakana}\u30fc\p{Bopomofo}\p{Yi}\p{Javanese}\p{Balinese}"
    r"\p{Line_Break=SA}]\p{M}*"
)
MAX_FOREIGN = 0.25  # the share of texts in other scripts that still passes for English
_LATIN_WORD = regex.compile(r"\p{Latin}+")
_OTHER_WORD = regex.compile(rf"{UNSPACED.pattern}|[^\P{{L}}\p{{Latin}}][\p{{L}}\p{{M}}]*")
_LETTER = r"[\p{L}\p{M}\p{N}]"
_APOSTROPHES = str.maketrans(dict.fromkeys("\u2018\u2019\u02bc\u00b4`", "'"))
_TOKEN = regex.compile(
    rf"\d+(?:[.,:]\d+)+{_LETTER}*"  # 3.5, 1,000 and 10:30 stay whole
    rf"|(?:(?<={_LETTER})|(?<={_LETTER} ))'s(?!{_LETTER})"  # the possessive is a token
    rf"|{_LETTER}+(?:'(?!s(?!{_LETTER})){_LETTER}+)*"
)
_PARTICIPLE = (
    r"(?:been|better|seen|done|gone|had|made|taken|known|got|gotten|lost|left|found|forgotten"
    r"|felt|heard|thought|told|given|eaten|fallen|\w+[^e\W]ed)\b"
)
_ADVERBS = r"(?:(?:never|just|already|always|ever|not) )*"
_PRONOUN = r"(it|he|she|that|there|here|what|who|where|how|when|why)"
_CONTRACTIONS = [
    (regex.compile(pattern), expansion)
    for pattern, expansion in [
        (r"(?<=\w) (n't|'m|'re|'ve|'ll|'d|'s)\b(?!')", r"\1"),  # text that came tokenised
        (r"\bcan't\b", "can not"),
        (r"\bwon't\b", "will not"),
        (r"\bshan't\b", "shall not"),
        (r"\bain't\b", "is not"),
        (r"\blet's\b", "let us"),
        (r"\by'all\b", "you all"),
        (r"(?<=\w)n't\b", " not"),
        (r"(?<=\bi)'m\b", " am"),
        (r"(?<=\w)'re\b", " are"),
        (r"(?<=\w)'ve\b", " have"),
        (r"(?<=\w)'ll\b", " will"),
        (rf"(?<=\w)'d (?={_ADVERBS}{_PARTICIPLE})", " had "),
        (r"(?<=\w)'d\b", " would"),
        (rf"\b{_PRONOUN}'s (?={_ADVERBS}(?:been|got|had)\b)", r"\1 has "),
        (rf"\b{_PRONOUN}'s\b", r"\1 is"),
    ]
]

# Missing from SymSpell's dictionary, and one edit from a word that is in it.
NEW_WORDS = frozenset(
    {"covid", "selfie", "selfies", "wifi", "vlog", "vape", "emoji", "meme", "memes", "app", "apps"}
    | {"lol", "omg", "bbq", "suv", "aww", "eww", "ew", "yum", "meh", "gonna", "wanna", "kinda"}
)
MIN_RATIO = 3  # a misspelling is at least this much rarer than its word


SPECIALS = ("<pad>", "<sos>", "<eos>", "<unk>")
PAD, SOS, EOS, UNK = range(4)


def tokenise(utterance: str) -> list[str]:
    """The words of a raw utterance."""
    text = unicodedata.normalize("NFKC", utterance.translate(_APOSTROPHES)).lower()
    text = split_characters(text.replace("&", " and "))
    if "'" in text:
        for pattern, expansion in _CONTRACTIONS:
            text = pattern.sub(expansion, text)
    if "cannot" in text:
        text = regex.sub(r"\bcannot\b", "can not", text)
    return _TOKEN.findall(text)


def clean(utterance: str) -> str:
    """The words of a raw utterance, joined by single spaces."""
    return " ".join(tokenise(utterance))


def as_sentence(text: str) -> str:
    """Cleaned text as people write it, with capitals and a full stop. `clean` undoes that."""
    text = regex.sub(rf"(?<={UNSPACED.pattern}) (?={UNSPACED.pattern})| (?='s\b)", "", text)
    text = regex.sub(r"(?<!\S)i(?!\S)", "I", regex.sub(r"\bcan not\b", "cannot", text))
    first = text[:1].upper()
    text = first + text[1:] if first.lower() == text[:1] else text  # ß has no capital of its own
    return text + "." * bool(text and not UNSPACED.search(text[-1]))


def split_characters(text: str) -> str:
    """A text with single spaces, also around each character of a script that has none."""
    return " ".join((text if text.isascii() else UNSPACED.sub(r" \g<0> ", text)).split())


def without_stutter(text: str) -> str:
    """Cleaned text in which no word follows itself. A doubled character may be one word."""
    runs = groupby(text.split())
    return " ".join(" ".join(run) if UNSPACED.fullmatch(word) else word for word, run in runs)


def why_not_english(texts: Iterable[str]) -> str:
    """The reason that a tool for English cannot read these texts, or "". Only the script tells."""
    foreign = [
        not text.isascii() and len(_OTHER_WORD.findall(text)) > len(_LATIN_WORD.findall(text))
        for text in texts
        if text
    ]
    if sum(foreign) <= MAX_FOREIGN * len(foreign):
        return ""
    return "It knows only English, and the text is in another script."


def as_texts(texts: str | Iterable[str]) -> list[str]:
    """One text or many as a list, so that a lone string is not read letter by letter."""
    return [texts] if isinstance(texts, str) else list(texts)


def cleaned_texts(texts: str | Iterable[str], raw: bool = True) -> list[str]:
    """One text or many in the form that models learn from, which those not `raw` already have."""
    return list(map(clean, as_texts(texts))) if raw else as_texts(texts)


def correct_spelling(texts: Sequence[str]) -> list[str]:
    """Replace each unknown word by a dictionary word one edit away that the corpus prefers.

    Frequency in the corpus protects what the dictionary lacks, such as American spellings.
    """
    speller = SymSpell(max_dictionary_edit_distance=1)
    dictionary = files("symspellpy") / "frequency_dictionary_en_82_765.txt"
    speller.load_dictionary(str(dictionary), term_index=0, count_index=1, encoding="utf-8")
    counts = Counter(word for text in texts for word in text.split())
    fixes = {}
    for word, count in counts.items():
        known = word in speller.words or word in NEW_WORDS
        if not known and len(word) > 2 and word.isascii() and word.isalpha():
            near = [match.term for match in speller.lookup(word, Verbosity.ALL)]
            best = max(near, key=lambda term: counts[term], default=word)
            if counts[best] >= MIN_RATIO * count:
                fixes[word] = best
    return [" ".join(fixes.get(word, word) for word in text.split()) for text in texts]


@dataclass
class Vocabulary:
    words: list[str]

    def __post_init__(self) -> None:
        self.ids = {word: index for index, word in enumerate(self.words) if word not in SPECIALS}
        self.start, self.end, self.banned = SOS, EOS, [PAD, SOS, UNK]
        self.conjunction = self.ids.get("and")
        self.doubling = [index for word, index in self.ids.items() if UNSPACED.fullmatch(word)]

    @classmethod
    def from_texts(cls, texts: Iterable[str], min_count: int) -> Self:
        """The words seen at least `min_count` times, in order of first appearance."""
        counts = Counter(word for text in texts for word in text.split())
        kept = (word for word, n in counts.items() if n >= min_count and word not in SPECIALS)
        return cls([*SPECIALS, *kept])

    def __len__(self) -> int:
        return len(self.words)

    def encode(self, text: str) -> list[int]:
        return [self.ids.get(word, UNK) for word in text.split()]

    def word_lengths(self, text: str) -> list[int]:
        return [1] * len(text.split())

    def decode(self, ids: Iterable[int]) -> str:
        return " ".join(self.words[index] for index in ids if index not in (PAD, SOS, EOS))
