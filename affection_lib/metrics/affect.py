"""Whether sentences carry a feeling: ArtEmis's similes and emotional alignment, and steering."""

from collections.abc import Iterable, Sequence
from typing import Protocol

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from affection_lib.analysis.intervals import mean_interval
from affection_lib.data.text import as_texts, split_characters
from affection_lib.metrics.diversity import unique
from affection_lib.metrics.measure import Measure, Unavailable

SIMILES = (
    *("is like", "are like", "looks like", "look like", "seems like", "resembles", "resembling"),
    *("reminds me", "remind me", "think of", "could be", "appears to be", "appear to be"),
)

ENDING = 3  # words


class Classifier(Protocol):
    def predict(self, texts: Sequence[str], /) -> pd.DataFrame:
        """Probabilities, a row per cleaned text and a column per label."""


def has_simile(texts: str | Iterable[str], phrases: Sequence[str] | None = None) -> np.ndarray:
    """Whether each text holds a phrase. As in ArtEmis, even inside words: "th[is like]ly"."""
    wanted = [p.lower() if p.isascii() else split_characters(p.lower()) for p in phrases or SIMILES]
    lower = map(str.lower, as_texts(texts))
    return np.array([any(phrase in text for phrase in wanted) for text in lower])


def emo_alignment(
    captions: Sequence[str], majorities: Sequence[str | None], classifier: Classifier
) -> Measure:
    """How often the classifier reads a photo's majority emotion, if it has one, in its caption."""
    chosen = np.array([label is not None for label in majorities])
    if not chosen.any():
        raise Unavailable("No photo has a strong majority. Score more, or relax its rule.")
    labels = np.array(majorities, dtype=object)[chosen]
    probabilities = classifier.predict(np.array(captions, dtype=object)[chosen].tolist())
    if not set(labels) & set(probabilities.columns):
        raise Unavailable("The classifier knows other labels than the references. Use another run.")
    read = np.full(len(chosen), "", dtype=object)
    read[chosen] = probabilities.idxmax(axis=1).to_numpy()
    return emotion_accuracy(read.tolist(), majorities)


def emotion_accuracy(named: Sequence[str], majorities: Sequence[str | None]) -> Measure:
    """How often the emotion that a system names for a photo is its majority's, if it has one."""
    chosen = np.array([label is not None for label in majorities])
    agrees = np.array(named, dtype=object)[chosen] == np.array(majorities, dtype=object)[chosen]
    return Measure.mean(agrees).among(chosen, "without a strong majority")


def steering_scores(
    captions: Sequence[str], emotion: str, classifier: Classifier, photos: ArrayLike | None = None
) -> pd.DataFrame:
    """Percentages of the cleaned captions, by `metric`; the commonest ending opens its `note`.

    Give each caption's photo in `photos` if some share one.
    """
    said = pd.Series(list(captions))
    endings = said.str.split().str[-ENDING:].str.join(" ")
    commonest = endings.mode()[0]
    heard = np.asarray(classifier.predict(said.tolist()).idxmax(axis=1))
    distinct = unique(said.tolist())
    ending = mean_interval(100 * (endings == commonest), photos, share=True)
    rows = {
        "Recognised": mean_interval(100 * (heard == emotion), photos, share=True),
        "Unique": {"value": distinct.value, "n": len(said)} | distinct.interval()._asdict(),
        "Commonest ending": ending | {"note": f"{commonest} {ending['note']}".strip()},
    }
    return pd.DataFrame(list(rows.values()), pd.Index(rows, name="metric"))
