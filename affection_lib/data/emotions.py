"""Affection's nine emotions in the authors' order, other label sets, and a photo's votes."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from affection_lib.settings import SOMETHING_ELSE, MajorityRule

POSITIVE = ("amusement", "awe", "contentment", "excitement")
NEGATIVE = ("anger", "disgust", "fear", "sadness")
EMOTIONS = (*POSITIVE, *NEGATIVE, SOMETHING_ELSE)
POLARITY = (
    dict.fromkeys(POSITIVE, "positive")
    | dict.fromkeys(NEGATIVE, "negative")
    | {SOMETHING_ELSE: "neither"}
)


def has_polarity(labels: Iterable[str]) -> bool:
    """Whether every label is one of Affection's, so that positive and negative are defined."""
    return set(labels) <= set(EMOTIONS)


def order_labels(labels: Iterable[str]) -> list[str]:
    """The distinct labels: in the authors' order if they are Affection's, else alphabetical."""
    present = set(labels)
    return sorted(present, key=EMOTIONS.index if has_polarity(present) else None)


def count_votes(annotations: pd.DataFrame) -> pd.DataFrame:
    """Votes by photo (rows) and label (columns)."""
    votes = annotations.groupby(["photo", "emotion"]).size().unstack(fill_value=0)
    return votes[order_labels(votes.columns)]


def strong_majority(votes: pd.DataFrame, rule: MajorityRule = "unique") -> pd.Series:
    """The majority label of each photo that has one.

    `half` asks for at least half of the votes, `unique` also for no tie, `over_half` for more
    than half. With six votes, 3-2-1 passes the first two and 3-3 only the first.
    """
    counts = votes.to_numpy()
    top, total = counts.max(1), counts.sum(1)
    passes = 2 * top > total if rule == "over_half" else 2 * top >= total
    if rule == "unique":
        passes &= np.sum(counts == top[:, None], axis=1) == 1
    return votes.idxmax(axis=1)[passes].rename("emotion")
