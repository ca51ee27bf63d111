"""Table 2 beside pycocoevalcap and stock open_clip, and Max-LCS beside a dynamic programme."""

from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec
from subprocess import Popen
from typing import Any
from unittest.mock import patch

import numpy as np

from affection_lib.data.text import clean
from affection_lib.metrics import diversity
from affection_lib.metrics.affect import SIMILES
from affection_lib.metrics.clip import PREFIX, WEIGHT, Embeddings
from affection_lib.metrics.java import java
from affection_lib.metrics.measure import Scores, Unavailable
from affection_lib.metrics.meteor import PROGRAM
from affection_lib.metrics.scoring import BLEU, Evidence, score
from benchmarks.bench import Bench, Rates, agree
from benchmarks.clip import StockCLIP, both_clips
from benchmarks.synthetic import sentences

VARIANTS = 4
References = dict[str, list[str]]
Captions = dict[str, str]

PHOTO_METRICS = ("CLIPScore", "RefCLIPScore")


def table_2(bench: Bench) -> Rates:
    """Stock CLIP costs the same for every photo and text, so it is timed on 32 photos of 1,000."""
    if not find_spec("pycocoevalcap"):
        raise Unavailable("Its baseline needs pycocoevalcap.")
    (clip, stock), (references, variants) = both_clips(bench), _captions(bench)
    names = [*BLEU, "ROUGE-L", *PHOTO_METRICS, "Unique", "ClipDivCos", "Similes"]
    names += [] if bench.quick else ["METEOR"]

    def tabulate() -> list[Scores]:
        paths, settings = {photo: photo for photo in references}, bench.settings.metrics
        evidence = Evidence(references, settings, paths=paths, clip=Embeddings(clip))
        columns = [score(captions, evidence, names) for captions in variants]
        for column in columns:
            column.table()  # with its intervals, which the baseline goes without
        PROGRAM.stop()
        return columns

    columns, ours = bench.timed(tabulate)
    few = {photo: references[photo] for photo in list(references)[: bench.scaled(32)]}
    words, for_words = bench.timed(lambda: _stock_words(references, variants, "METEOR" in names))
    fits, for_clip = bench.timed(lambda: _stock_clip(stock, few, variants))
    for column, values, fit in zip(columns, words, fits, strict=True):
        for name, value in values.items():
            agree(name, column.values[name], 100 * value, 1e-6)
        for name in PHOTO_METRICS:
            agree(name, column.per_photo.loc[list(few), name].mean(), 100 * fit[name], 0.5)
    baseline = for_words + for_clip * len(references) / len(few)
    return Rates(len(references) / ours, len(references) / baseline, "photos/s")


def max_lcs(bench: Bench) -> Rates:
    """The release's 8,501 test captions, each against 25,000 training texts."""
    captions = list(sentences(bench.scaled(8501), seed=2))
    training = sorted(set(sentences(bench.scaled(25_000), seed=3)))
    found, ours = bench.timed(
        lambda: diversity.max_lcs(captions, diversity.TrainingSample(training, len(training), 0))
    )
    few, split = [caption.split() for caption in captions[:8]], [text.split() for text in training]
    expected, baseline = bench.timed(
        lambda: [max(_lcs(words, other) for other in split) / len(words) for words in few]
    )
    agree("Max-LCS", found.per_photo[: len(few)] / 100, expected, 1e-9)
    words_done = sum(map(len, few)) / np.mean([len(caption.split()) for caption in captions])
    return Rates(len(captions) / ours, words_done / baseline, "captions/s")


def _lcs(ours: Sequence[str], theirs: Sequence[str]) -> int:
    table = [[0] * (len(theirs) + 1) for _ in range(len(ours) + 1)]
    for i, word in enumerate(ours):
        for j, other in enumerate(theirs):
            match = word == other
            table[i + 1][j + 1] = (
                table[i][j] + 1 if match else max(table[i][j + 1], table[i + 1][j])
            )
    return table[-1][-1]


def _captions(bench: Bench) -> tuple[References, list[Captions]]:
    """A variant begins like one of a photo's references, and ends like another photo's."""
    texts = [list(map(clean, five)) for five in bench.coco[: len(bench.photos)]]
    references = dict(zip(map(str, bench.photos), texts, strict=True))
    variants = [
        {
            photo: " ".join(own[k].split()[:5] + texts[n - 1][k].split()[5:])
            for n, (photo, own) in enumerate(references.items())
        }
        for k in range(VARIANTS)
    ]
    return references, variants


def _stock_words(references: References, variants: list[Captions], meteor: bool) -> list[dict]:
    bleu = import_module("pycocoevalcap.bleu.bleu").Bleu(4)
    scorers = {"ROUGE-L": import_module("pycocoevalcap.rouge.rouge").Rouge()}
    if meteor:  # one Java process serves all the variants, as ours does
        scorers["METEOR"] = _stock_meteor()
    columns = []
    for captions in variants:
        texts, listed = list(captions.values()), {k: [text] for k, text in captions.items()}
        values = dict(zip(BLEU, bleu.compute_score(references, listed, verbose=0)[0], strict=True))
        for name, scorer in scorers.items():
            values[name] = np.mean(scorer.compute_score(references, listed)[1])
        values["Unique"] = len(set(texts)) / len(texts)
        values["Similes"] = np.mean([any(phrase in text for phrase in SIMILES) for text in texts])
        columns.append(values)
    return columns


def _stock_meteor() -> Any:
    """Under a path with a space its Java misses the paraphrases and dies, so it is told where."""
    module = import_module("pycocoevalcap.meteor.meteor")

    def start(command: list[str], **options: Any) -> Any:
        return Popen([java(), *command[1:], "-a", "data/paraphrase-en.gz"], **options)

    with patch.object(module.subprocess, "Popen", start):
        return module.Meteor()


def _stock_clip(clip: StockCLIP, references: References, variants: list[Captions]) -> list[dict]:
    """The photos and the references are embedded once for all the variants."""
    photos, count = clip.embed_photos(list(references)), len(references)
    theirs = clip.embed_texts([PREFIX + text for texts in references.values() for text in texts])
    columns = []
    for captions in variants:
        ours = clip.embed_texts([PREFIX + captions[photo] for photo in references])
        bare = clip.embed_texts([captions[photo] for photo in references])
        fit = WEIGHT * (ours * photos).sum(1).clip(0)
        closest = (theirs.reshape(count, -1, ours.shape[1]) * ours[:, None]).sum(2).max(1).clip(0)
        columns.append(
            {
                "CLIPScore": fit.mean(),
                "RefCLIPScore": np.mean(2 * fit * closest / np.maximum(fit + closest, 1e-12)),
                "ClipDivCos": (bare @ bare.T)[np.triu_indices(count, 1)].mean(),
            }
        )
    return columns
