"""`python -m benchmarks.quality`: checks of the models on real data, and what speed costs them."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pandas as pd
import torch
from typer import Argument, Option, Typer

from affection_lib.analysis.intervals import brackets
from affection_lib.base import hardware
from affection_lib.base.files import write_json
from affection_lib.base.progress import in_batches, say
from affection_lib.data.corpus import Corpus, read_corpus
from affection_lib.data.emotions import NEGATIVE, POLARITY, POSITIVE, count_votes, strong_majority
from affection_lib.data.text import Vocabulary
from affection_lib.metrics.clip import Embeddings
from affection_lib.metrics.scoring import Evidence, group_references, score
from affection_lib.models.base import predicting
from affection_lib.models.classifiers import (
    PhotoClassifier,
    TextClassifier,
)
from affection_lib.models.clip import CLIP
from affection_lib.profiles import load_settings
from affection_lib.results import Run, SavedRun
from affection_lib.results.stages import root
from affection_lib.speakers.decoding import generate, rank_emotions
from affection_lib.speakers.sat import SAT
from benchmarks.bench import in_precision, timed, train_for
from benchmarks.markdown import markdown
from benchmarks.plain_sat import PlainSAT
from benchmarks.sat import as_captions

app = Typer(add_completion=False, pretty_exceptions_enable=False)
Profile = Annotated[str, Argument(help="sample, paper or a YAML file.")]
Overrides = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE")]
CAPTIONS_PER_STEP = 128


@app.command()
def convergence(
    profile: Profile,
    photos: Annotated[int, Option(min=5, help="To train on; a fifth as many validate.")] = 300,
    epochs: Annotated[int, Option(min=1, help="Of the plain recipe; ours may take more.")] = 4,
    size: Annotated[int, Option(help="The photos' side.")] = 128,
    encoder: str = "resnet34.a1_in1k",
    cpu_time: Annotated[bool, Option(help="Time by CPU: for one core of a busy machine.")] = False,
    overrides: Overrides = None,
) -> None:
    """The time that each side takes to the plain recipe's best validation loss, from one start."""
    settings = load_settings(profile, overrides or ())
    hardware.use(settings.hardware)
    corpus = _part(read_corpus(settings.data), {"train": photos, "val": photos // 5})
    texts = corpus.rows("train")["text"]
    per_step = max(1, round(CAPTIONS_PER_STEP * corpus.photos_in("train").shape[0] / len(texts)))
    changes = [f"sat.encoder.name={encoder}", f"sat.encoder.size={size}"]
    recipe = load_settings("paper", [*changes, f"sat.training.batch_size={per_step}"]).sat

    def speaker() -> SAT:
        torch.manual_seed(settings.seed)
        vocabulary = Vocabulary.from_texts(texts, settings.data.min_word_count)
        return SAT(recipe, settings.clip, vocabulary, corpus.labels).start_from_unigrams(texts)

    def ours(epochs: int) -> tuple[list[float], float]:
        """Filling the cache of pixels is timed too."""
        with tempfile.TemporaryDirectory() as cache:
            model = speaker()
            splits = (model.examples(corpus, split, Path(cache)) for split in ("train", "val"))
            return timed(lambda: train_for(model, epochs, *splits), cpu_time)

    model, random = speaker(), np.random.default_rng(settings.seed)
    plain, losses, seconds = PlainSAT(model), list[float](), list[float]()
    examples = [model.examples(corpus, split, None) for split in ("train", "val")]
    training, validation = (as_captions(part, corpus) for part in examples)

    def plain_epoch() -> float:
        steps = examples[0].count_batches(per_step)
        for rows in np.array_split(random.permutation(len(training)), steps):
            plain.learn([training[row] for row in rows])
        return plain.validate(validation, CAPTIONS_PER_STEP)

    for epoch in range(1, epochs + 1):
        loss, spent = timed(plain_epoch, cpu_time)
        say(f"The plain recipe, epoch {epoch}: val {loss:.3f} ({spent:.0f} s)")
        losses, seconds = [*losses, loss], [*seconds, spent]
    best, (curve, _) = int(np.argmin(losses)), ours(2 * epochs)
    # A second run is timed, which stops at the first epoch that was as good, or else at the best.
    needed = 1 + next((n for n, loss in enumerate(curve) if loss <= losses[best]), np.argmin(curve))
    again, spent = ours(int(needed))
    sides = {"plain": (losses[: best + 1], sum(seconds[: best + 1])), "ours": (again, spent)}
    rows = [
        {
            "side": side,
            "epochs": len(history),
            "validation loss": f"{history[-1]:.3f}",
            "seconds": s,
        }
        for side, (history, s) in sides.items()
    ]
    ratio = sides["plain"][1] / spent if again[-1] <= losses[best] else None
    _report("convergence", rows, ratio=ratio, curves={"plain": losses, "ours": curve})
    print(f"\nOurs took {ratio:.1f} times less." if ratio else "\nOurs did not reach that loss.")


@app.command()
def precision(
    profile: Profile,
    photos: Annotated[int, Option(min=2, help="At most this many of the test split.")] = 1000,
    overrides: Overrides = None,
) -> None:
    """How far scoring in bf16, and decoding in it, move the metrics of a run's grounded SAT."""
    run = SavedRun(profile, overrides or ())
    settings, whole = run.settings, read_corpus(run.settings.data)
    corpus = _part(whole, {"test": photos})
    rows, speaker = corpus.annotations, SAT.load(run.path("04_speaker_sat", "sat_grounded"))
    predicted = run.load("02_classifiers", "photo_emotions").loc[corpus.photos.index]
    emotions = rank_emotions(predicted, settings.decoding.emotion)[0]
    exact = Evidence(
        group_references(rows, settings.metrics.reference_emotions),
        settings.metrics,
        paths=corpus.photos["path"].to_dict(),
        training=whole.rows("train")["text"].tolist(),
        majorities=strong_majority(count_votes(rows), settings.data.strong_majority).to_dict(),
        classifier=TextClassifier.load(run.path("02_classifiers", settings.metrics.classifier)),
        clip=Embeddings(CLIP(settings.clip)),
    )

    def decode() -> dict[str, str]:
        best = generate(speaker, corpus, emotions, settings.decoding).query("rank == 0")
        return dict(zip(best["photo"], best["caption"], strict=True))

    with in_precision(settings, "bf16"):
        rounded_captions = decode()
    with in_precision(settings, "fp32"):
        captions = decode()
        base = score(captions, exact)
        decoding = score(rounded_captions, exact).minus(base)
    with in_precision(settings, "bf16"):
        scoring = score(captions, replace(exact, clip=Embeddings(CLIP(settings.clip)))).minus(base)
    table = [
        {
            "metric": name,
            "fp32": f"{base.values[name]:.2f}",
            "scored in bf16": f"{scoring['value'][name]:+.3f}",
            "decoded in bf16": f"{gap:+.2f} {brackets(low, high, 2, '+') or why_not}",
        }
        for name, gap, low, high, why_not in decoding.itertuples()
    ]
    changed = sum(captions[photo] != rounded_captions[photo] for photo in captions)
    _report("precision", table, changed=changed, photos=len(captions))
    print(f"\nDecoding in bf16 changed {changed:,} of {len(captions):,} captions.")


@app.command()
def valence(
    ratings: Annotated[Path, Argument(help="A CSV with image_name, and valence from 1 to 7.")],
    images: Annotated[Path, Argument(help="The folder of its photos.")],
    profile: Annotated[str, Option(help="The run whose image classifiers to try.")] = "sample",
    overrides: Overrides = None,
) -> None:
    """Whether a run's image classifiers tell the photos that people like from those they do not."""
    run = Run(profile, overrides or ())
    hardware.use(run.settings.hardware)
    folders = {name: run.path("02_classifiers", name) for name in ("clip", "image")}
    rows = [
        {"classifier": name} | against_valence(PhotoClassifier.load(folder), ratings, images)
        for name, folder in folders.items()
    ]
    _report("valence", rows)


def against_valence(classifier: PhotoClassifier, ratings: Path, images: Path) -> dict[str, float]:
    """The % of photos under 3 and over 5 that get that polarity, and Pearson's r with valence."""
    rated = pd.read_csv(ratings)
    batches = in_batches([images / name for name in rated["image_name"]], 32, "Looking at photos")
    with predicting(classifier):
        parts = [classifier(classifier.encoder.read(batch)).softmax(1) for batch in batches]
    chances = pd.DataFrame(torch.cat(parts).cpu().numpy(), columns=classifier.labels)
    polarity = chances.idxmax(axis=1).map(POLARITY)
    balance = chances.filter(POSITIVE).sum(axis=1) - chances.filter(NEGATIVE).sum(axis=1)
    return {
        "negative": 100 * (polarity[rated["valence"] < 3] == "negative").mean(),
        "positive": 100 * (polarity[rated["valence"] > 5] == "positive").mean(),
        "correlation": balance.corr(rated["valence"]),
    }


def _part(corpus: Corpus, photos: dict[str, int]) -> Corpus:
    """A seeded draw of so many photos from each of these splits."""
    drawn = [corpus.photos_in(s).sample(frac=1, random_state=0).head(n) for s, n in photos.items()]
    kept = pd.concat(drawn).sort_index()
    rows = corpus.annotations[corpus.annotations["photo"].isin(kept.index)]
    return replace(corpus, annotations=rows, photos=kept)


def _report(name: str, rows: list[dict[str, Any]], **more: Any) -> None:
    write_json(
        root() / "runs" / f"{name}.json", {"rows": rows, "hardware": hardware.describe(), **more}
    )
    print(markdown(pd.DataFrame(rows)))


if __name__ == "__main__":
    app()
