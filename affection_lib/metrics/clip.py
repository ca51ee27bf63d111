"""CLIPScore and RefCLIPScore (Hessel et al. 2021), and the paper's ClipDivCos."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from affection_lib.analysis.accuracy import chance_of_finding
from affection_lib.metrics.measure import Measure, Unavailable

if TYPE_CHECKING:  # importing it loads torch
    from affection_lib.models.clip import CLIP


PREFIX = "A photo depicts "
WEIGHT = 2.5


class Embeddings:
    """CLIP with a memory: each photo and each text is embedded once."""

    def __init__(self, clip: "CLIP") -> None:
        self.clip = clip
        self._photos: dict[str, np.ndarray] = {}
        self._texts: dict[str, np.ndarray] = {}

    def note(self, prefix: str = PREFIX) -> str:
        """Scores from other weights, or under another prefix, cannot be compared with these."""
        model, weights = self.clip.settings.model, self.clip.settings.weights
        name = Path(model).name + (f" ({Path(weights).name})" if weights else "")
        return f"CLIP {name}, " + (f'with the prefix "{prefix}".' if prefix else "with no prefix.")

    def photos(self, paths: Sequence[str]) -> np.ndarray:
        return _recall(self._photos, paths, self.clip.embed_photos)

    def texts(self, texts: Sequence[str], prefix: str = PREFIX) -> np.ndarray:
        return _recall(self._texts, [prefix + text for text in texts], self.clip.embed_texts)


def clip_score(captions: Sequence[str], paths: Sequence[str], clip: Embeddings) -> Measure:
    return Measure.mean(_fit(captions, paths, clip), note=clip.note())


def ref_clip_score(
    captions: Sequence[str],
    paths: Sequence[str],
    references: Sequence[Sequence[str]],
    clip: Embeddings,
) -> Measure:
    """The harmonic mean of CLIPScore and the cosine to the closest reference, floored at 0."""
    counts = [len(texts) for texts in references]
    theirs = clip.texts(list(chain.from_iterable(references)))
    cosines = np.einsum("rw,rw->r", theirs, clip.texts(captions).repeat(counts, axis=0))
    closest = np.maximum.reduceat(cosines, np.cumsum([0, *counts[:-1]])).clip(0)
    fit = _fit(captions, paths, clip)
    return Measure.mean(2 * fit * closest / np.maximum(fit + closest, 1e-12), note=clip.note())


def clip_div_cos(captions: Sequence[str], clip: Embeddings, prefix: str = "") -> Measure:
    """The mean cosine over pairs of different photos' captions, without forming the pairs."""
    if len(captions) < 2:
        raise Unavailable("It compares captions with each other. Score two photos or more.")
    return replace(mean_cosine(clip.texts(captions, prefix).astype(float)), note=clip.note(prefix))


def mean_cosine(vectors: np.ndarray) -> Measure:
    to_others = np.einsum("cw,cw->c", vectors, vectors.sum(0) - vectors) / (len(vectors) - 1)
    return Measure.of_set(to_others.mean(), 2 * to_others, lowest=-1)  # a pair has two ends


def _fit(captions: Sequence[str], paths: Sequence[str], clip: Embeddings) -> np.ndarray:
    return WEIGHT * np.einsum("pw,pw->p", clip.texts(captions), clip.photos(paths)).clip(0)


def _recall(
    memory: dict[str, np.ndarray], items: Sequence[str], embed: Callable[[list[str]], np.ndarray]
) -> np.ndarray:
    if new := [item for item in dict.fromkeys(items) if item not in memory]:
        memory.update(zip(new, embed(new), strict=True))
    return np.stack([memory[item] for item in items])


def found_by_listener(heard: np.ndarray, gallery: np.ndarray) -> Measure:
    """How often a caption finds its photo among distractors. Both are a listener's embeddings."""
    chances = chance_of_finding(heard, gallery, np.arange(len(gallery)))
    note = f"Among {chances.columns[-1]} distractors."
    return Measure.mean(chances.iloc[:, -1], note=note, share=True)
