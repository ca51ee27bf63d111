"""Does a speaker repeat itself, or its training data? Unique productions and Max-LCS."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Literal

import numpy as np
from rapidfuzz.distance import LCSseq
from rapidfuzz.process import cdist

from affection_lib.base.progress import cores, track
from affection_lib.metrics.measure import Measure

CAPTIONS_AT_ONCE = 256


def unique(captions: Sequence[str]) -> Measure:
    """Distinct captions over captions. The count varies with those that occur once or twice."""
    counts = Counter(captions)
    # One repeat gives two captions a twin. This weight counts it once in the variance.
    influences = {1: 1.0, 2: 1 - np.sqrt(0.5)}
    influence = np.array([influences.get(counts[caption], 0.0) for caption in captions])
    return Measure.of_set(len(counts) / len(captions), influence, lowest=0, share=True)


class TrainingSample:
    """A seeded draw of distinct training texts, spelt with a character for each word.

    rapidfuzz compares such strings a machine word at a time, and is quickest on low characters,
    which therefore go to the commonest words.
    """

    def __init__(self, texts: Iterable[str], size: int, seed: int) -> None:
        distinct = sorted(set(texts) - {""})
        drawn = np.random.default_rng(seed).permutation(len(distinct))[:size]
        self.texts = [distinct[index] for index in drawn]
        words = Counter(word for text in self.texts for word in text.split()).most_common()
        self._letters = {word: chr(rank) for rank, (word, _) in enumerate(words, 1)}
        self.spelt = list(map(self.spell, self.texts))

    def spell(self, text: str) -> str:
        return "".join(self._letters.get(word, "\0") for word in text.split())


def max_lcs(
    captions: Sequence[str],
    training: TrainingSample,
    divisor: Literal["generation", "longer", "none"] = "generation",
) -> Measure:
    """Each caption's longest common subsequence of words with any text of the sample."""
    spelt = list(map(training.spell, captions))
    distinct = sorted(set(spelt), key=len)
    their_lengths = np.array(list(map(len, training.spelt)))
    best: dict[str, float] = {}
    for start in track(range(0, len(distinct), CAPTIONS_AT_ONCE), "Max-LCS"):
        ours = distinct[start : start + CAPTIONS_AT_ONCE]
        common = cdist(ours, training.spelt, scorer=LCSseq.similarity, workers=cores())
        lengths = np.array([max(len(text), 1) for text in ours])
        if divisor == "longer":
            shares = (common / np.maximum(lengths[:, None], their_lengths)).max(1)
        else:
            shares = common.max(1) / (lengths if divisor == "generation" else 1)
        best.update(zip(ours, shares, strict=True))
    values = [best[text] for text in spelt]
    return Measure.mean(values, 1, "In words.") if divisor == "none" else Measure.mean(values)
