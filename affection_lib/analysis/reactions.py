"""Section 3.2: the dataset's counts, which emotions people report, and how often they agree."""

from collections.abc import Iterable, Mapping
from typing import get_args

import numpy as np
import pandas as pd

from affection_lib.analysis.intervals import mean_interval
from affection_lib.analysis.language import photo_groups
from affection_lib.data.emotions import (
    POLARITY,
    count_votes,
    has_polarity,
    order_labels,
    strong_majority,
)
from affection_lib.settings import MajorityRule

COLUMNS = ["count", "value", "low", "high", "n", "note"]


def census(rows: pd.DataFrame) -> pd.Series:
    """Counts of explanations, photos, annotators and so on; those without a column are left out."""
    per_photo = rows.loc[rows["photo"] != "", "photo"].value_counts()
    units = rows.drop_duplicates("photo") if len(per_photo) else rows  # what the split divides
    counts = {
        "explanations": len(rows),
        "images": len(per_photo),
        "fewest_per_image": min(per_photo, default=0),
        "annotators": len(set(rows["workerid"].unique()) - {""}),
        "sources": len(set(rows["dataset"].unique()) - {""}),
        "emotions": rows["emotion"].nunique(),
        "vocabulary": len({word for text in rows["text"].tolist() for word in text.split()}),
        "test_explanations": (rows["split"] == "test").sum(),
    } | {split: (units["split"] == split).sum() for split in ("train", "val", "test")}
    return pd.Series({name: int(count) for name, count in counts.items() if count}, name="count")


def stack(tables: Mapping[str, pd.DataFrame], by: str = "corpus") -> pd.DataFrame:
    """One table from several, with a first column that says which each row came from."""
    if not tables:
        return pd.DataFrame(columns=[by])
    return pd.concat(tables, names=[by]).reset_index(level=0).reset_index(drop=True)


def emotion_shares(rows: pd.DataFrame) -> pd.DataFrame:
    """The share of explanations with each `emotion`."""
    labels = order_labels(rows["emotion"].unique())
    return _shares("emotion", _equal_to(rows["emotion"], labels), photo_groups(rows))


def polarity_shares(rows: pd.DataFrame) -> pd.DataFrame:
    """The share of explanations with each `polarity`; empty for labels other than Affection's."""
    kinds = dict.fromkeys(POLARITY.values()) if has_polarity(rows["emotion"].unique()) else {}
    return _shares("polarity", _equal_to(rows["emotion"].map(POLARITY), kinds), photo_groups(rows))


def agreement_shares(rows: pd.DataFrame) -> pd.DataFrame:
    """The share of photos with a strong majority by each rule, and with `mixed` polarity."""
    if (rows["photo"] == "").all():
        return _shares("measure", {})
    votes = count_votes(rows)
    passes = {
        rule: votes.index.isin(strong_majority(votes, rule).index)
        for rule in get_args(MajorityRule)
    }
    if has_polarity(votes.columns):
        sides = np.array([POLARITY[label] for label in votes.columns])
        positive, negative = (
            votes.loc[:, sides == side].to_numpy().any(1) for side in ("positive", "negative")
        )
        passes["mixed"] = positive & negative
    return _shares("measure", passes)


def majority_shares(rows: pd.DataFrame, rule: MajorityRule) -> pd.DataFrame:
    """Among photos with a strong majority, the share that each `emotion` wins."""
    if (rows["photo"] == "").all():
        return _shares("emotion", {})
    votes = count_votes(rows)
    winners = strong_majority(votes, rule)
    return _shares("emotion", _equal_to(winners, votes.columns if len(winners) else []))


def _equal_to(values: pd.Series, choices: Iterable[str]) -> dict[str, np.ndarray]:
    return {choice: (values == choice).to_numpy(bool) for choice in choices}


def _shares(
    key: str, flags: Mapping[str, np.ndarray], groups: np.ndarray | None = None
) -> pd.DataFrame:
    rows = [
        {key: name, "count": int(flag.sum()), **mean_interval(100.0 * flag, groups, share=True)}
        for name, flag in flags.items()
    ]
    return pd.DataFrame(rows, columns=[key, *COLUMNS])
