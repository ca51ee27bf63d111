"""The other models, each beside its own layers driven plainly.

That baseline is in fp32, with a bare Adam loop. It reads trained encoders' photos from their files
and gives each of a speaker's captions its own copy of the photo's features.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pandas as pd
import torch

from affection_lib.base import hardware
from affection_lib.data.emotions import EMOTIONS
from affection_lib.data.text import Vocabulary
from affection_lib.models.base import Model, predicting
from affection_lib.models.batches import Examples
from affection_lib.models.classifiers import BertClassifier, ImageClassifier, LSTMClassifier
from affection_lib.models.listener import Listener
from affection_lib.settings import Settings
from affection_lib.speakers.decoding import generate
from affection_lib.speakers.grit import GRIT
from affection_lib.speakers.sat import SAT
from affection_lib.speakers.speaker import Speaker
from affection_lib.speakers.vlm import VLM
from affection_lib.training.learner import Objective
from benchmarks.bench import WORDS, Bench, Rates, agree, first, in_precision, stock_fp32, train_for

LABELS = list(EMOTIONS)
MODELS: dict[str, Callable[[Settings, Vocabulary], Model]] = {
    "lstm": lambda s, words: LSTMClassifier(s.classifiers.lstm, words, LABELS),
    "bert": lambda s, _: BertClassifier(s.classifiers.bert, LABELS),
    "image": lambda s, _: ImageClassifier(s.classifiers.image, s.clip, LABELS, "half"),
    "listener": lambda s, words: Listener(s.listener, s.clip, words),
    "sat": lambda s, words: SAT(s.sat, s.clip, words, LABELS),
    "grit": lambda s, words: GRIT(s.grit, s.clip, words, LABELS),
    "vlm": lambda s, _: VLM(s.vlm, LABELS),
}


def training(bench: Bench, name: str, size: int, photos: int) -> Rates:
    """Two steps of `size` photos or texts against one, from a corpus of so many `photos`.

    A GPU takes the recipe's own batch, and repeats those steps.
    """
    model = _build(bench, name)
    if bench.on_gpu:
        photos = photos * model.settings.training.batch_size // size
        size = model.settings.training.batch_size
    corpus = bench.corpus(bench.scaled(photos, 5))
    plain, examples = copy.deepcopy(model), model.examples(corpus, "train", bench.cache)
    size = min(bench.scaled(size, 1), math.ceil(len(examples.units) / 2))
    recipe = model.settings.training.model_copy(update={"batch_size": size})
    model.settings = model.settings.model_copy(update={"training": recipe})

    one, many = first(examples, size), first(examples, 2 * size, bench.repeats)
    with predicting(model):
        loss = Objective(model)(next(one.batches(size))).objective.item()
    train_for(model, 1, many if bench.on_gpu else first(examples, 1), first(examples, 1))
    _, ours = bench.timed(lambda: train_for(model, 1, many, first(examples, 1)))

    if isinstance(plain, Speaker):
        theirs = _one_caption_each(one)
    else:
        theirs = first(plain.examples(corpus, "train", None), size)
    with in_precision(bench.settings, "fp32"):
        with predicting(plain):
            expected = Objective(plain)(next(theirs.batches(len(theirs.units)))).objective.item()
        agree(f"{name}'s loss", loss, expected, 0.02 * expected + 1e-3)
        optimiser = torch.optim.Adam([p for p in plain.parameters() if p.requires_grad], 1e-4)
        _step(plain, optimiser, theirs if bench.on_gpu else first(theirs, 1))
        _, baseline = bench.timed(lambda: _step(plain, optimiser, theirs))
    unit = "photos/s" if name == "image" else "captions/s"
    return Rates(sum(map(len, many.units)) / ours, sum(map(len, one.units)) / baseline, unit)


def searching(bench: Bench, name: str, photos: int) -> Rates:
    """On cached features, beside the same search in fp32 on one photo."""
    photos = bench.settings.decoding.of(name).batch_size if bench.on_gpu else photos
    speaker, corpus = _build(bench, name), bench.corpus(bench.scaled(photos, 5))
    assert isinstance(speaker, Speaker)
    emotions = pd.Series(EMOTIONS[0], corpus.photos.index)
    inputs = speaker.encoder.inputs(corpus, bench.cache)  # for both precisions
    speaker.encoder.inputs = lambda corpus, cache: inputs  # type: ignore[method-assign]

    def search(count: int, words: int = WORDS) -> pd.DataFrame:
        limited = bench.settings.decoding.model_copy(update={"max_words": words})
        return generate(speaker, corpus, emotions[:count], limited)

    search(len(emotions)) if bench.on_gpu else search(1, words=1)
    found, ours = bench.timed(lambda: search(len(emotions)))
    with stock_fp32(bench.settings):
        search(1, WORDS if bench.on_gpu else 1)
        expected, baseline = bench.timed(lambda: search(1))
    score, exact = found["log_speaker"][0], expected["log_speaker"][0]
    agree(f"{name}'s best score", score, exact, 1 + 0.1 * abs(exact))
    return Rates(len(emotions) / ours, 1 / baseline, "photos/s")


def _build(bench: Bench, name: str) -> Model:
    torch.manual_seed(0)
    return MODELS[name](bench.settings, bench.vocabulary).to(hardware.device())


def _one_caption_each(examples: Examples) -> Examples:
    apart = replace(examples)
    apart.units = [np.array([row]) for unit in examples.units for row in unit]
    return apart


def _step(model: Model, optimiser: torch.optim.Optimizer, examples: Examples) -> None:
    (batch,) = examples.batches(len(examples.units))
    optimiser.zero_grad()
    Objective(model.train())(batch).objective.backward()
    optimiser.step()
