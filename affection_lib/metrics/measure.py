"""What every metric returns: numbers per photo that add up, and the formula on their sum.

Leaving a photo out, as an interval does, is then a subtraction, so no caption is scored twice.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from affection_lib.analysis.intervals import (
    FEWEST_PHOTOS,
    FEWEST_TELLING,
    NO_INTERVAL,
    TOO_FEW,
    Bounds,
    Interval,
    jackknife,
    share_interval,
    student_interval,
)
from affection_lib.base.errors import AffectionError

FEW_MATCHES = f"{NO_INTERVAL} fewer than {FEWEST_TELLING} captions have a match of that length."
FEW_CHANGES = f"{NO_INTERVAL} the scores differ on fewer than {FEWEST_TELLING} photos."


class Unavailable(AffectionError):
    """A metric cannot be computed. The message gives the reason and the remedy."""


@dataclass(frozen=True, eq=False)
class Measure:
    counts: np.ndarray  # [photos, k]; NaN in the rows of photos that the metric leaves out
    formula: Callable[[np.ndarray], np.ndarray]  # counts [..., k] to the score [...]
    scale: float = 100.0
    separable: bool = True  # whether a single photo has a score of its own
    note: str = ""
    bounds: Bounds = (0, 1)  # of the interval, before scaling
    share: bool = False  # whether each photo's value is an outcome, or the chance of one
    matches: int | None = None  # the column of counts without which the score collapses to 0

    @classmethod
    def mean(
        cls, values: ArrayLike, scale: float = 100.0, note: str = "", share: bool = False
    ) -> Self:
        """The mean of a value per photo. That of booleans is always a `share`."""
        share = share or np.asarray(values).dtype == bool
        column = np.asarray(values, dtype=float)
        counts = np.stack([column, np.where(np.isnan(column), np.nan, 1)], axis=1)
        # Whatever the metric's range is, it holds the photos' own values.
        bounds = (0, 1) if share else (np.fmin.reduce(column), np.fmax.reduce(column))
        return cls(counts, _ratio, scale, note=note, bounds=bounds, share=share)

    @classmethod
    def of_set(
        cls, value: float, influence: np.ndarray, lowest: float, share: bool = False
    ) -> Self:
        """A property of all the captions together, between `lowest` and 1.

        It varies like the mean of each photo's `influence`: how far leaving that photo out moves
        the value, times n.
        """
        counts = cls.mean(value + influence - influence.mean()).counts
        return cls(counts, _ratio, separable=False, bounds=(lowest, 1), share=share)

    @property
    def counted(self) -> np.ndarray:
        return ~np.isnan(self.counts[:, 0])

    @property
    def value(self) -> float:
        if not self.counted.any():
            return np.nan
        total = self._score(np.ones(len(self.counts)) @ np.nan_to_num(self.counts))
        return float(total if self.separable else np.clip(total, *self._limits))

    @property
    def per_photo(self) -> np.ndarray:
        return np.where(self.counted, self._score(self.counts), np.nan)

    def interval(self) -> Interval:
        if reason := self._why_no_interval():
            return Interval(note=reason)
        errors = self.errors()[self.counted]
        if self.share:
            return share_interval(self.value, errors, self._limits, len(errors))
        return student_interval(self.value, errors, self._limits)

    def interval_minus(self, other: "Measure") -> Interval:
        """The interval of the difference from another speaker's measure of the same photos."""
        if reason := self._why_no_interval() or other._why_no_interval():
            return Interval(note=reason)
        value = self.value - other.value
        errors = (self.errors() - other.errors())[self.counted | other.counted]
        bounds = (self._limits[0] - other._limits[1], self._limits[1] - other._limits[0])
        if self.share and other.share:
            return share_interval(value, errors, bounds, len(errors))
        if np.sum(~np.isclose(self.per_photo, other.per_photo, equal_nan=True)) < FEWEST_TELLING:
            return Interval(note=FEW_CHANGES)
        return student_interval(value, errors, bounds)

    def among(self, chosen: np.ndarray, reason: str) -> Self:
        """This measure of the `chosen` photos (a mask) as one of all, noting how many are out."""
        if chosen.all():
            return self
        counts = np.full((len(chosen), self.counts.shape[1]), np.nan)
        counts[chosen] = self.counts
        note = f"Leaves out {np.sum(~chosen):,} of {len(chosen):,} photos {reason}. {self.note}"
        return replace(self, counts=counts, note=note.strip())

    @property
    def _limits(self) -> Bounds:
        return self.scale * self.bounds[0], self.scale * self.bounds[1]

    def _why_no_interval(self) -> str:
        if self.counted.sum() < FEWEST_PHOTOS:
            return TOO_FEW
        if self.matches is not None and np.sum(self.counts[:, self.matches] > 0) < FEWEST_TELLING:
            return FEW_MATCHES
        return ""

    def errors(self) -> np.ndarray:
        """The jackknife's error for each photo; 0 for one that the metric leaves out."""
        counts, errors = self.counts[self.counted], np.zeros(len(self.counts))
        errors[self.counted] = jackknife(self._score(counts.sum(0) - counts))
        return errors

    def _score(self, counts: np.ndarray) -> np.ndarray:
        with np.errstate(divide="ignore", invalid="ignore"):
            return self.scale * self.formula(counts)


def _ratio(sums: np.ndarray) -> np.ndarray:
    return sums[..., 0] / sums[..., 1]


@dataclass(eq=False)
class Scores:
    photos: list[str]
    names: list[str]  # the metrics asked for; each is in `measures` or in `unavailable`
    measures: dict[str, Measure] = field(default_factory=dict)
    unavailable: dict[str, str] = field(default_factory=dict)  # the reason and the remedy

    def add(self, name: str, measure: Measure) -> None:
        """Include a measure of one's own, with a row for each of `photos`."""
        self.names = list(dict.fromkeys([*self.names, name]))
        self.measures[name] = measure

    def skip(self, name: str, reason: str) -> None:
        """List a metric as unavailable."""
        self.names = list(dict.fromkeys([*self.names, name]))
        self.unavailable[name] = reason

    @property
    def values(self) -> dict[str, float]:
        return {name: self.measures[name].value for name in self.names if name in self.measures}

    @property
    def intervals(self) -> dict[str, tuple[float, float]]:
        """95% intervals, of the metrics that have one. `table` says why another has none."""
        found = {name: self.measures[name].interval() for name in self.values}
        return {name: (low, high) for name, (low, high, why_not) in found.items() if not why_not}

    @property
    def per_photo(self) -> pd.DataFrame:
        """A row per photo. Unique and ClipDivCos describe the whole set, so have no column."""
        measures = {name: self.measures[name] for name in self.values}
        columns = {name: m.per_photo for name, m in measures.items() if m.separable}
        return pd.DataFrame(columns, index=pd.Index(self.photos, name="photo"))

    def table(self) -> pd.DataFrame:
        """A row per metric: `value`, `low`, `high`, `n` and `note`; NaN where unavailable."""
        rows = {name: (np.nan, np.nan, np.nan, 0, why) for name, why in self.unavailable.items()}
        for name, value in self.values.items():
            measure = self.measures[name]
            low, high, why_not = measure.interval()
            note = f"{measure.note} {why_not}".strip()
            rows[name] = (value, low, high, int(measure.counted.sum()), note)
        return pd.DataFrame(
            [rows[name] for name in self.names],
            index=pd.Index(self.names, name="metric"),
            columns=["value", "low", "high", "n", "note"],
        )

    def minus(self, other: "Scores") -> pd.DataFrame:
        """The paired difference in each metric that both have: `value`, `low`, `high`, `note`."""
        if self.photos != other.photos:
            raise AffectionError("A paired difference needs both scored on the same evidence.")
        mine, theirs = self.values, other.values
        names = [name for name in mine if name in theirs]
        rows = [
            (mine[name] - theirs[name], *self.measures[name].interval_minus(other.measures[name]))
            for name in names
        ]
        return pd.DataFrame(rows, pd.Index(names, name="metric"), ["value", "low", "high", "note"])
