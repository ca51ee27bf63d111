"""CLIP's two encoders beside stock open_clip. Loading the weights is left out on both sides."""

from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import open_clip
import torch
from PIL import Image

from affection_lib.base import hardware
from affection_lib.models.clip import CLIP
from affection_lib.settings import ClipSettings
from benchmarks.bench import Bench, Rates, agree

BATCH = 64


class StockCLIP:
    """open_clip as its README uses it, in fp32."""

    def __init__(self, settings: ClipSettings) -> None:
        model, _, self.preprocess = open_clip.create_model_and_transforms(
            settings.model, settings.weights, device=hardware.device()
        )
        self.model, self.tokenizer = model.eval(), open_clip.get_tokenizer(settings.model)

    def embed_texts(self, texts: Sequence[str]) -> np.ndarray:
        return self._embed(self.model.encode_text, self.tokenizer(texts))

    def embed_photos(self, paths: Sequence[str | Path]) -> np.ndarray:
        images = torch.stack([self.preprocess(Image.open(path)) for path in paths])
        return self._embed(self.model.encode_image, images)

    @torch.no_grad()
    def _embed(self, encode: Callable, inputs: torch.Tensor) -> np.ndarray:
        parts = [encode(batch.to(hardware.device()), True) for batch in inputs.split(BATCH)]
        return torch.cat(parts).cpu().numpy()


@cache
def both_clips(bench: Bench) -> tuple[CLIP, StockCLIP]:
    """Ours and the stock one, each loaded and used once."""
    clips = CLIP(bench.settings.clip), StockCLIP(bench.settings.clip)
    for clip in clips:
        clip.embed_texts(["warm"])
        clip.embed_photos(bench.photos[:2])
    return clips


def clip_text(bench: Bench) -> Rates:
    texts = list(dict.fromkeys(text for texts in bench.coco for text in texts))
    return _race(bench, "embed_texts", texts[: bench.scaled(2500)], 2 * BATCH, "captions/s")


def clip_image(bench: Bench) -> Rates:
    return _race(bench, "embed_photos", bench.photos[: bench.scaled(192)], BATCH, "photos/s")


def _race(bench: Bench, method: str, items: Sequence[Any], stock_items: int, unit: str) -> Rates:
    (clip, stock), few = both_clips(bench), items[: bench.scaled(stock_items)]
    if bench.on_gpu:
        getattr(clip, method)(items), getattr(stock, method)(few)
    found, ours = bench.timed(lambda: getattr(clip, method)(items))
    expected, baseline = bench.timed(lambda: getattr(stock, method)(few))
    agree("The cosines to stock embeddings", (found[: len(few)] * expected).sum(1), 1, 0.005)
    return Rates(len(items) / ours, len(few) / baseline, unit)
