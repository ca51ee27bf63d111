"""SPICE-lite: SPICE's F-score over scene-graph tuples, from a light parser instead of CoreNLP.

Each word's tag becomes one letter, a pattern over the letters finds the noun phrases, and one pass
links them: a verb to the clause's subject, a preposition to the nearest noun. Words match if they
share a WordNet synset. The values are not SPICE's, and are never shown under that name.
"""

import re
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import chain, islice

from affection_lib.base.progress import track
from affection_lib.metrics.java import cut_note, installed, one_line
from affection_lib.metrics.measure import Measure
from affection_lib.metrics.meteor import JAR
from affection_lib.metrics.overlap import References

_PLURALS = [("ies", "y"), ("s", ""), ("es", ""), ("men", "man")]
_ENDINGS = {
    "NOUN": _PLURALS,
    "VERB": [*_PLURALS[:3], ("ed", "e"), ("ed", ""), ("ing", "e"), ("ing", "")],
}


Tuple = tuple[str, ...]  # (object,), (object, attribute) or (subject, relation, object)

# Noun, adJective, Count, Determiner, Verb, Preposition, prOnoun and adveRb come from the tagger.
# Be, auXiliary, poSsessive, relative Who, "and" and a clause's start are told by the word.
_TAGS = {"NOUN": "N", "ADJ": "J", "NUM": "C", "DET": "D", "VERB": "V", "ADP": "P", "PRT": "P"}
_TAGS |= {"PRON": "O", "ADV": "R"}
_CLOSED_CLASSES = {
    "B": "am is are was were be been being",
    "X": "can could will would shall should may might must do does did not",
    "D": "a an the my your his its our their",
    "O": "i me you he him she it we us they them",
    "S": "'s",
    "W": "that which who",
    "&": "and or",
    ".": "as because but if since so though although when where while there",
}
_WORDS = {word: kind for kind, words in _CLOSED_CLASSES.items() for word in words.split()}
_PREPOSITIONS = re.compile(r"(?<!\S)(?:in front of|on top of|next to|close to)(?!\S)")
_CHUNKS = re.compile(r"(?P<phrase>(?:DV|D)?(?:JV|J&(?=J)|NS|[CJNR])*N)|.")

MAX_BYTES = 1500  # every subject is linked to every object, so tuples grow quadratically
Concept = frozenset[str]  # the words and synsets of everything merged into it
Scene = list[tuple[Concept, ...]]


@cache
def base_form(word: str, tag: str) -> str:
    """The singular of a noun or the infinitive of a verb; any other word as it is."""
    if tag not in _ENDINGS or word.endswith(("ss", "us")):
        return word
    # The irregular forms carry no part of speech, and the noun "ground" is not from "grind".
    plural = word.endswith(("s", "men", "teeth")) or word not in _synsets()
    if word in _irregular() and (tag == "VERB" or plural):
        return _irregular()[word]
    bases = (word.removesuffix(old) + new for old, new in _ENDINGS[tag] if word.endswith(old))
    return next((base for base in bases if len(base) > 1 and base in _synsets()), word)


@cache
def senses(phrase: str) -> frozenset[str]:
    """A phrase itself and its synsets. Two phrases are synonyms if they share one of these."""
    synsets = _synsets().get(phrase.replace(" ", "_"), "").split()
    return frozenset([phrase, *(f"#{synset}" for synset in synsets)])


@cache
def _synsets() -> dict[str, str]:
    return _read("synsets")


@cache
def _irregular() -> dict[str, str]:
    bases = reversed(_read("exceptions").items())  # the first of two bases wins: leaves is leaf
    return {form: base for base, forms in bases for form in forms.split()}


def _read(name: str) -> dict[str, str]:
    """A file whose lines alternate between a word and what is known of it."""
    with zipfile.ZipFile(installed(JAR)) as jar:
        lines = jar.read(f"synonym/english.{name}").decode().splitlines()
    return dict(zip(lines[::2], lines[1::2], strict=True))


def read_tuples(texts: Sequence[str]) -> list[list[Tuple]]:
    """The tuples of each cleaned text, in the order they are found."""
    from affection_lib.analysis.tagging import tag_words  # NLTK is slow to import

    texts = [" ".join(text.split()) for text in texts]
    tags = iter(tag_words(texts)["tag"].tolist() if any(texts) else [])
    return [_Parser(text, list(islice(tags, len(text.split())))).tuples for text in texts]


class _Parser:
    def __init__(self, text: str, tags: list[str]) -> None:
        words = text.split()
        letters = [_WORDS.get(w, _TAGS.get(tag, ".")) for w, tag in zip(words, tags, strict=True)]
        for match in _PREPOSITIONS.finditer(text):
            start, length = text.count(" ", 0, match.start()), len(match[0].split())
            letters[start : start + length] = "P" * length
        self.letters = "".join(letters)
        kinds = ({"N": "NOUN", "V": "VERB"}.get(letter, "") for letter in letters)
        self.words = list(map(base_form, words, kinds))

        self.tuples: list[Tuple] = []
        self.subjects: list[str] = []
        self.nearest: list[str] = []  # the last noun, with any joined to it by "and"
        self.links: list[Tuple] = []  # the (subject, relation) pairs that lead to it
        self.verb, self.preposition = "", ""  # waiting for their object
        self.previous = "."
        for chunk in _CHUNKS.finditer(self.letters):
            letter = "N" if chunk["phrase"] else chunk[0]
            if letter == "N":
                self._link(self._phrase(*chunk.span()), self.letters[chunk.end() :][:1])
            else:
                self._word(letter, self.words[chunk.start()])
            self.previous = self.previous if letter in "DRX" else letter
        self._close()

    def _phrase(self, start: int, end: int) -> str:
        """Record a noun phrase's object with its attributes and owners; return the object."""
        owner = self.letters.rfind("S", start, end)
        head = self.words[end - 1]
        self.tuples.append((head,))
        for at in range(max(start, owner + 1), end - 1):
            if self.letters[at] in "CJNV":
                self.tuples.append((head, self.words[at]))
        if owner > 0:
            before = max(start, self.letters.rfind("S", start, owner) + 1)
            self.tuples.append((self._phrase(before, owner), "have", head))
        return head

    def _link(self, noun: str, following: str) -> None:
        new_clause = bool(self.links) and following in ("B", "V", "X")
        if self.previous == "&" and self.nearest and not new_clause:
            self.nearest.append(noun)  # when it is the list of subjects, they grow with it
        else:
            verb = "" if self.verb == "be" else self.verb
            relation = f"{verb} {self.preposition}".strip()
            sources = self.subjects if self.verb else self.nearest
            self.links = [(source, relation) for source in sources] if relation else []
            if self.verb == "be" and not relation:
                self.tuples += [(subject, noun) for subject in self.subjects]
            # In "a group of people standing", it is the people who stand.
            is_subject = not (self.verb or relation) or (
                relation == "of" and self.nearest is self.subjects
            )
            self.nearest = [noun]
            self.subjects = self.nearest if is_subject else self.subjects
        self.tuples += [(*link, noun) for link in self.links]
        self.verb = self.preposition = ""

    def _word(self, letter: str, word: str) -> None:
        if letter == "P":
            self.preposition = f"{self.preposition} {word}".strip()
        elif letter in "BV":
            self._close()
            self.subjects = self.nearest if self.previous == "W" else self.subjects
            self.verb = "be" if letter == "B" else word
        elif letter == "J" and (self.verb or self.previous in "&J"):
            self.tuples += [(subject, word) for subject in self.subjects]
        elif letter in "&O.":
            if letter == "O" and self.previous in "BPV":  # "makes me": the verb had its object
                self.verb = ""
            self._close()
            if letter != "&":
                self.subjects, self.nearest, self.links = [], [], []
            elif self.previous != "N":
                self.nearest = []

    def _close(self) -> None:
        """A verb that found no object is an attribute of its subject."""
        if self.verb not in ("", "be", "have"):
            self.tuples += [(subject, self.verb) for subject in self.subjects]
        self.verb = self.preposition = ""


def spice_lite(captions: Sequence[str], references: References, scenes: Sequence[Scene]) -> Measure:
    """The mean F-score; `scenes` are those of the references."""
    ours = read_scenes([[caption] for caption in captions])
    values = [_f_score(*pair) for pair in zip(ours, scenes, strict=True)]
    return Measure.mean(values, note=cut_note(captions, references.texts, MAX_BYTES))


def read_scenes(groups: Sequence[Sequence[str]]) -> list[Scene]:
    """One scene for each group of texts."""
    parsed = iter(read_tuples([one_line(text, MAX_BYTES) for texts in groups for text in texts]))
    return [_merge(chain(*islice(parsed, len(texts)))) for texts in track(groups, "SPICE-lite")]


def _merge(tuples: Iterable[Tuple]) -> Scene:
    """Synonymous objects become one; so do synonymous attributes of one, or relations of two."""
    objects: list[Concept] = []
    labels: dict[tuple[int, ...], list[Concept]] = defaultdict(list)
    for words in dict.fromkeys(tuples):
        ends = tuple(_place(word, objects) for word in words[::2])
        if len(words) > 1:
            _place(words[1], labels[ends])
    return [(concept,) for concept in objects] + [
        (label, *(objects[end] for end in ends)) for ends in labels for label in labels[ends]
    ]


def _place(word: str, concepts: list[Concept]) -> int:
    """The index of the word's concept, which is added if it shares no sense with any."""
    meanings = senses(word)
    for index, concept in enumerate(concepts):
        if not concept.isdisjoint(meanings):
            concepts[index] = concept if meanings <= concept else concept | meanings
            return index
    concepts.append(meanings)
    return len(concepts) - 1


def _f_score(ours: Scene, theirs: Scene) -> float:
    """Tuples match if their concepts share a sense, place by place. Each matches at most once."""
    unmatched = list(theirs)
    for mine in ours:
        for index, other in enumerate(unmatched):
            if len(mine) == len(other) and not any(map(frozenset.isdisjoint, mine, other)):
                del unmatched[index]
                break
    return 2 * (len(theirs) - len(unmatched)) / max(len(ours) + len(theirs), 1)
