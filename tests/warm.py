"""Processes forked from one that has already imported torch, and small models to run in them."""

import multiprocessing
from dataclasses import replace

import torch

from affection_lib.data.text import Vocabulary
from affection_lib.models.classifiers import (
    BertClassifier,
    ClipClassifier,
    ImageClassifier,
    LSTMClassifier,
)
from affection_lib.models.listener import Listener
from affection_lib.speakers.grit import GRIT
from affection_lib.speakers.sat import SAT
from affection_lib.speakers.vlm import VLM

KINDS = ["lstm", "bert", "image", "clip", "listener", "sat", "grit", "vlm"]
SMALL = [
    "hardware.precision=fp32",
    *(
        f"{model}.encoder={{name: test_resnet, size: 64, trained_stages: 2}}"
        for model in ("classifiers.image", "listener", "sat")
    ),
]
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["preload"])


def start(function, *arguments):
    process = _context.Process(target=function, args=arguments, daemon=True)
    process.start()
    return process


def exit_code(process):
    process.join(120)
    process.kill()
    return process.exitcode


def build(kind, settings, corpus, seed=0):
    vocabulary, labels = Vocabulary.from_texts(corpus.rows("train")["text"], 1), corpus.labels
    chosen, clip, rule = settings.classifiers, settings.clip, settings.data.strong_majority
    torch.manual_seed(seed)
    return {
        "lstm": lambda: LSTMClassifier(chosen.lstm, vocabulary, labels),
        "bert": lambda: BertClassifier(chosen.bert, labels),
        "image": lambda: ImageClassifier(chosen.image, clip, labels, rule),
        "clip": lambda: ClipClassifier.build(corpus, settings),
        "listener": lambda: Listener(settings.listener, clip, vocabulary),
        "sat": lambda: SAT(settings.sat, clip, vocabulary, labels),
        "grit": lambda: GRIT(settings.grit, settings.clip, vocabulary, labels),
        "vlm": lambda: VLM(settings.vlm, labels),
    }[kind]()


def uneven(corpus):
    """The corpus with texts of many lengths, and unequally many to a photo."""
    rows = corpus.annotations[corpus.annotations.index % 7 > 0]
    texts = [" ".join(text.split()[n * n % 6 :]) for n, text in enumerate(rows["text"])]
    return replace(corpus, annotations=rows.assign(text=texts))
