"""BLEU, ROUGE-L and CIDEr, as the COCO scorer computes them, over n-grams counted once."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import cached_property, partial
from itertools import chain

import numpy as np
from rapidfuzz.distance import LCSseq

from affection_lib.base.progress import track
from affection_lib.metrics.measure import Measure, Unavailable

ORDERS = 4
NGram = tuple[str, ...]

BETA = 1.2

SIGMA = 6.0


def count_ngrams(text: str) -> Counter[NGram]:
    """The runs of one to four words in a text."""
    words = text.split()
    tails = [words[start:] for start in range(ORDERS)]
    return Counter(chain(*(zip(*tails[:n], strict=False) for n in range(1, ORDERS + 1))))


class References:
    """Tokenised references, at least one for each photo, in the captions' order.

    If they are `part_of` others, those decide how rare an n-gram is.
    """

    def __init__(self, texts: Sequence[Sequence[str]], part_of: "References | None" = None) -> None:
        self.texts, self.whole = texts, part_of or self

    @cached_property
    def lengths(self) -> list[list[int]]:
        return [[len(text.split()) for text in texts] for texts in self.texts]

    @cached_property
    def ngrams(self) -> list[list[Counter[NGram]]]:
        return [list(map(count_ngrams, texts)) for texts in track(self.texts, "Counting n-grams")]

    @cached_property
    def photos_with(self) -> Counter[NGram]:
        """For each n-gram, how many photos have it in some reference."""
        return Counter(chain.from_iterable(set().union(*counts) for counts in self.ngrams))

    @cached_property
    def norms(self) -> list[list[list[float]]]:
        return [list(map(self.norm, counts)) for counts in track(self.ngrams, "Weighing n-grams")]

    def rarity(self, ngram: NGram) -> float:
        """The inverse document frequency, a photo's references being one document."""
        return math.log(len(self.whole.texts) / self.whole.photos_with.get(ngram, 1))

    def norm(self, counts: Counter[NGram]) -> list[float]:
        """The length of a text's tf-idf vector, for each order of n-gram."""
        squares = [0.0] * ORDERS
        for ngram, count in counts.items():
            squares[len(ngram) - 1] += (count * self.rarity(ngram)) ** 2
        return list(map(math.sqrt, squares))


def bleu(captions: Sequence[str], references: References) -> list[Measure]:
    """BLEU-1 to BLEU-4. Their counts are 4 of matches, 4 of n-grams and the reference length."""
    rows = []
    for caption, theirs, lengths in zip(
        captions, references.ngrams, references.lengths, strict=True
    ):
        matches = [0] * ORDERS
        for ngram, count in count_ngrams(caption).items():
            most = max([reference.get(ngram, 0) for reference in theirs])
            matches[len(ngram) - 1] += min(count, most)
        length = len(caption.split())
        closest = min((abs(other - length), other) for other in lengths)[1]
        rows.append([*matches, *(max(length - n, 0) for n in range(ORDERS)), closest])
    counts = np.array(rows, dtype=float)
    return [Measure(counts, partial(_formula, n=n), matches=n - 1) for n in range(1, ORDERS + 1)]


def _formula(counts: np.ndarray, n: int) -> np.ndarray:
    precisions = (counts[..., :n] + 1e-15) / (counts[..., ORDERS : ORDERS + n] + 1e-9)
    shortness = (counts[..., -1] + 1e-9) / (counts[..., ORDERS] + 1e-15)
    return precisions.prod(-1) ** (1 / n) * np.exp(np.minimum(1 - shortness, 0))


def rouge_l(captions: Sequence[str], references: References) -> Measure:
    return Measure.mean([_f_score(*pair) for pair in zip(captions, references.texts, strict=True)])


def _f_score(caption: str, references: Sequence[str]) -> float:
    """The best precision and the best recall may come from different references."""
    ids: dict[str, int] = {}  # given words, rapidfuzz would compare their hashes
    ours, *theirs = (
        [ids.setdefault(word, len(ids)) for word in text.split(" ")]
        for text in (caption, *references)
    )
    common = [LCSseq.similarity(ours, words) for words in theirs]
    if not (caption and any(common)):
        return 0.0
    precision = max(common) / len(ours)
    recall = max(length / len(words) for length, words in zip(common, theirs, strict=True))
    return (1 + BETA**2) * precision * recall / (recall + BETA**2 * precision)


def cider(captions: Sequence[str], references: References) -> Measure:
    if len(references.whole.texts) < 2:
        raise Unavailable("It weighs words by their rarity across photos. Score two or more.")
    photos = track(range(len(captions)), "CIDEr")
    return Measure.mean([_consensus(captions[photo], photo, references) for photo in photos])


def _consensus(caption: str, photo: int, references: References) -> float:
    """Ten times the mean cosine of tf-idf vectors, over the references and the four orders."""
    ours = count_ngrams(caption)
    our_norm, length = references.norm(ours), len(caption.split())
    total = 0.0
    for theirs, norm, their_length in zip(
        references.ngrams[photo], references.norms[photo], references.lengths[photo], strict=True
    ):
        gap = max(length, 1) - max(their_length, 1)  # the COCO scorer counts bigrams
        penalty = math.exp(-(gap**2) / (2 * SIGMA**2))
        for ngram, count in ours.items():
            if ngram in theirs and (rarity := references.rarity(ngram)):
                order = len(ngram) - 1
                product = min(count, theirs[ngram]) * theirs[ngram] * rarity**2
                total += penalty * product / (our_norm[order] * norm[order])
    return 10 * total / (ORDERS * len(references.texts[photo]))
