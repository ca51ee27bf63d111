"""Two speakers that learn nothing, to measure the others against."""

from collections.abc import Mapping, Sequence
from random import Random

import numpy as np
import pandas as pd

SAME_PHOTO = 1.0  # ArtEmis takes features closer than this for two copies of one picture
PHOTOS_AT_ONCE = 256  # bounds the [photos, training photos] distances in memory


def hold_out(
    references: Mapping[str, Sequence[str]], seed: int
) -> tuple[dict[str, str], dict[str, list[str]]]:
    """One random explanation of each photo that has any, and the others as its references.

    Copies of the chosen text go with it, so it is never scored against itself.
    """
    random = Random(seed)
    present = {photo: references[photo] for photo in sorted(references) if references[photo]}
    chosen = {photo: random.choice(texts) for photo, texts in present.items()}
    others = {photo: [t for t in texts if t != chosen[photo]] for photo, texts in present.items()}
    return chosen, others


def nearest_neighbours(features: np.ndarray, training: np.ndarray) -> np.ndarray:
    """For each row of `features`, the closest training row; the next closest if that is a copy."""
    training = training.astype(float)
    squares, nearest = (training**2).sum(1), []
    for start in range(0, len(features), PHOTOS_AT_ONCE):
        ours = features[start : start + PHOTOS_AT_ONCE].astype(float)
        distances = (ours**2).sum(1, keepdims=True) - 2 * ours @ training.T + squares  # squared
        copies = np.flatnonzero(distances.min(1) < SAME_PHOTO**2)
        distances[copies, distances[copies].argmin(1)] = np.inf
        nearest.append(distances.argmin(1))
    return np.concatenate(nearest)


def copy_from_neighbours(
    features: pd.DataFrame, photos: Sequence[str], training: Mapping[str, Sequence[str]], seed: int
) -> dict[str, str]:
    """For each photo, a random explanation of the training photo that looks most like it.

    `features` has a row for every photo and every training photo.
    """
    random = Random(seed)
    known = [photo for photo in sorted(training) if training[photo]]
    nearest = nearest_neighbours(features.loc[photos].to_numpy(), features.loc[known].to_numpy())
    theirs = [training[known[index]] for index in nearest]
    return {p: random.choice(texts) for p, texts in zip(photos, theirs, strict=True)}
