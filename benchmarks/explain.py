"""`affection explain` with its defaults, beside `generate` with the same model and beam."""

from pathlib import Path

import torch

from affection_lib.data.corpus import SAMPLE
from affection_lib.data.images import open_photo
from affection_lib.explain.explainer import Explainer
from affection_lib.speakers.vlm import VLM
from benchmarks.bench import Bench, Rates, stock_fp32


def explain(bench: Bench) -> Rates:
    """Ours also predicts the emotion and re-ranks, which the baseline is spared."""
    first, *photos = sorted((SAMPLE / "images").iterdir())[::40][: 1 + bench.scaled(6)]
    explainer = Explainer(overrides=[f"hardware.device={bench.settings.hardware.device}"])
    explainer.explain(first)
    said, ours = bench.timed(lambda: list(explainer.stream(photos, one_by_one=True)))
    with stock_fp32(bench.settings):
        _generate(explainer, first, said[0].emotion)
        _, baseline = bench.timed(
            lambda: [_generate(explainer, Path(item.image), item.emotion) for item in said]
        )
    return Rates(len(photos) / ours, len(photos) / baseline, "photos/s")


@torch.no_grad()
def _generate(explainer: Explainer, path: Path, emotion: str) -> str:
    speaker = explainer.speaker
    assert isinstance(speaker, VLM)
    processor, model = speaker.encoder.processor, speaker.network
    decoding = speaker.decoding(explainer.manifest.decoding)
    parts = [{"type": "image"}, {"type": "text", "text": speaker.settings.instruction}]
    prompt = processor.apply_chat_template([{"role": "user", "content": parts}]) + "Assistant"
    photo = speaker.encoder.resize(open_photo(path))
    inputs = processor(text=f"{prompt} {emotion}:", images=[photo], return_tensors="pt")
    search = {"num_beams": decoding.beam, "max_new_tokens": decoding.max_words, "length_penalty": 0}
    ids = model.generate(**inputs.to(model.device), **search, eos_token_id=speaker.vocabulary.end)
    return processor.decode(ids[0, inputs["input_ids"].shape[1] :])
