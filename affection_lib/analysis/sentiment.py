"""The sentiment of words and of adjective-noun pairs, from SentiCap's sources or open ones."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd

from affection_lib.base.errors import AffectionError
from affection_lib.base.files import read_lines
from affection_lib.data.tables import read_table

Lexicon = Callable[[str, Literal["a", "n"]], float]  # of an adjective or a noun; 0 if unknown
_SHARE = r"(0(?:[.,]\d+)?|1(?:[.,]0+)?)"
_SYNSET = re.compile(rf"([anrvs])\t\d+\t{_SHARE}\t{_SHARE}\t([^\t]+)")
_STRENGTH = re.compile(r"([^\t]+)\t\s*([-+]?[0-5])(?:\s|$)")

_SENTIBANK = re.compile(r"([^\s_]+)_(\S+)\s+\[sentiment:\s*(-?(?:[01](?:\.\d+)?|2(?:\.0+)?))\]")
_SIDE = re.compile(r"(positive|negative) anps\W*")
Pair = tuple[str, str, float]


def read_sentiwordnet(path: Path) -> Lexicon:
    """Positive minus negative score, averaged over a word's senses with weights of 1 / rank."""
    senses: dict[tuple[str, str], list[tuple[float, float]]] = defaultdict(list)
    for number, line in read_lines(path):
        if line.startswith(("#", '"#', "POS\t")):
            continue
        if not (synset := _SYNSET.match(line)):
            raise AffectionError(
                f"{path}, line {number}: expected POS, ID, PosScore, NegScore and SynsetTerms "
                "between tabs. Give SentiWordNet_3.0.0.txt as it is released."
            )
        tag, positive, negative, terms = synset.groups()
        score = float(positive.replace(",", ".")) - float(negative.replace(",", "."))
        for word, rank in re.findall(r"(\S+)#([1-9]\d{0,3})", terms.lower()):
            senses[word, tag.replace("s", "a")].append((score, 1 / int(rank)))
    _check_filled(path, senses)

    def lookup(word: str, tag: str) -> float:
        scores, weights = zip(*senses.get((word, tag), [(0.0, 1.0)]), strict=True)
        return float(np.average(scores, weights=weights))

    return lookup


def read_sentistrength(path: Path) -> Lexicon:
    """Strengths run from 1 (none) to 5 on either side. A term that ends in * is a prefix."""
    terms = {}
    for number, line in read_lines(path):
        if not (entry := _STRENGTH.match(line.lower())):
            raise AffectionError(
                f"{path}, line {number}: expected a term, a tab and a strength from -5 to 5. "
                "Give SentiStrength's EmotionLookupTable.txt as it is released."
            )
        strength = int(entry[2])
        terms[entry[1].strip()] = float(strength - np.sign(strength)) / 4
    _check_filled(path, terms)

    def lookup(word: str, _: str) -> float:
        forms = [word, *(f"{word[:end]}*" for end in range(len(word), 0, -1))]
        return next((terms[form] for form in forms if form in terms), 0.0)

    return lookup


def _check_filled(path: Path, entries: dict) -> None:
    if not entries:
        raise AffectionError(f"{path} holds no entries. Name the lexicon's own file.")


def lexicons(
    sentiwordnet: Path | None = None, sentistrength: Path | None = None
) -> dict[str, Lexicon]:
    """Two lexicons by name. Each file that is not given has a stand-in of its own kind."""
    import textblob.en  # slow, and the files' readers do without
    from vaderSentiment.vaderSentiment import SentimentIntensityAnalyzer

    vader = SentimentIntensityAnalyzer().lexicon
    chosen: dict[str, Lexicon] = {}
    if sentiwordnet:
        chosen["SentiWordNet"] = read_sentiwordnet(sentiwordnet)
    else:
        chosen["TextBlob"] = lambda word, _: textblob.en.polarity(word)
    if sentistrength:
        chosen["SentiStrength"] = read_sentistrength(sentistrength)
    else:
        chosen["VADER"] = lambda word, _: vader.get(word, 0.0) / 4
    return chosen


def read_pairs(path: Path) -> pd.DataFrame:
    """`adjective`, `noun` and `score` from -1 to 1. SentiCap's list has only the two extremes."""
    lines = [(number, line.lower().strip('"')) for number, line in read_lines(path)]
    if any("[sentiment:" in line for _, line in lines):
        pairs = _sentibank(lines, path)
    elif any(_SIDE.fullmatch(line) for _, line in lines):
        pairs = _senticap(lines, path)
    else:
        pairs = _table(path)
    if not pairs:
        raise AffectionError(f"{path} holds no pairs. Name a file that lists some.")
    nfc = partial(unicodedata.normalize, "NFC")  # as captions spell an accent
    rows = [(nfc(adjective), nfc(noun), score) for adjective, noun, score in pairs]
    return pd.DataFrame(rows, columns=["adjective", "noun", "score"])


def _sentibank(lines: list[tuple[int, str]], path: Path) -> list[Pair]:
    """Pairs scored from -2 to 2, under numbered adjectives. A sample of the format comes first."""
    pairs = []
    for number, line in lines:
        if found := _SENTIBANK.match(line):
            pairs.append((found[1], found[2], float(found[3]) / 2))
        elif not line[:1].isdigit() and (pairs or "[sentiment:" in line):
            raise AffectionError(
                f"{path}, line {number}: expected 'adjective_noun [sentiment: 1.50]'. Mend it."
            )
    return pairs


def _senticap(lines: list[tuple[int, str]], path: Path) -> list[Pair]:
    """A title, the positive pairs, the line "Negative ANPs:" and the negative ones."""
    pairs, score = [], 1.0
    for number, line in lines:
        if side := _SIDE.fullmatch(line):
            score = 1.0 if side[1] == "positive" else -1.0
        elif len(words := line.split()) == 2 and not line.endswith(":"):
            pairs.append((words[0], words[1], score))
        elif pairs:
            raise AffectionError(f"{path}, line {number}: expected 'adjective noun'. Mend it.")
    return pairs


def _table(path: Path) -> list[Pair]:
    table = read_table(path, [("adjective",), ("noun",), ("score",)])
    scores = pd.to_numeric(table["score"].str.replace(",", "."), errors="coerce")
    words = [table[column].str.lower() for column in ("adjective", "noun")]
    faulty = ~(scores.abs() <= 1) | ~(words[0] + " " + words[1]).str.fullmatch(r"\S+ \S+")
    if faulty.any():
        raise AffectionError(
            f"{path}, line {faulty.idxmax()}: expected an adjective, a noun and a score from -1 "
            "to 1. Mend it."
        )
    return list(zip(*words, scores, strict=True))
