"""`python -m benchmarks.false_alarms`: how often a sweep's test finds a gap where there is none."""

import numpy as np
import pandas as pd

from affection_lib.analysis.intervals import seeds_and_photos_test, student_quantile
from benchmarks.markdown import markdown

PHOTOS = 50


def alarms(
    random: np.random.Generator,
    seeds: int,
    by_seed: float,
    by_recipe: float,
    gap: float = 0,
    trials: int = 4000,
) -> tuple[float, float]:
    """The share of p < 0.05: from the test, and from one that allows for photos alone.

    A score is the sum of the photo's difficulty, how the recipe suits it, its seed's luck and
    skewed noise. `by_seed` is that luck in standard errors of the noise.
    """
    found = []
    for _ in range(trials):
        scores = random.exponential(size=PHOTOS) + random.exponential(size=(2, seeds, PHOTOS))
        scores += by_recipe * random.normal(size=(2, 1, PHOTOS))
        scores += by_seed * random.normal(size=(2, seeds, 1)) / np.sqrt(PHOTOS)
        scores[0] += gap
        values = np.asarray(scores.mean(2))
        errors = (scores - values[..., None]) / np.sqrt(PHOTOS * (PHOTOS - 1))
        by_photo = np.linalg.norm(errors[0].mean(0) - errors[1].mean(0))
        alone = abs(values[0].mean() - values[1].mean()) > student_quantile(PHOTOS - 1) * by_photo
        found.append((seeds_and_photos_test(list(values), list(errors))["p"] < 0.05, alone))
    ours, photos_alone = np.mean(found, axis=0)
    return ours, photos_alone


if __name__ == "__main__":
    random = np.random.default_rng(0)
    rows = [
        (seeds, *luck, *(100 * share for share in alarms(random, seeds, *luck)))
        for seeds in (2, 3, 5)
        for luck in [(0, 0), (0, 1), (1, 0.5), (2, 1), (4, 1), (10, 1)]
    ]
    names = ["seeds", "luck of seeds", "recipe by photo", "false alarms, %", "photos alone, %"]
    print(markdown(pd.DataFrame(rows, columns=names)))
