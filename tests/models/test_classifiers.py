"""The emotion of a sentence and of a photo, as users ask for it."""

from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
from warm import build

from affection_lib.analysis.accuracy import evaluate, recalls
from affection_lib.analysis.reactions import majority_shares
from affection_lib.base.hub import MissingModel
from affection_lib.data.emotions import count_votes, strong_majority
from affection_lib.models.base import predicting
from affection_lib.models.classifiers import ClipClassifier
from affection_lib.results import StageRun
from affection_lib.training import fit
from affection_lib.training.loop import optimise
from benchmarks.quality import against_valence

OASIS = Path(__file__).parents[3] / "shared" / "data" / "oasis"


@pytest.mark.parametrize("kind", ["lstm", "bert"])
def test_raw_text_is_cleaned_and_one_string_is_one_text(kind, tiny_settings, tiny_corpus, fp32):
    classifier = build(kind, tiny_settings, tiny_corpus)
    cleaned = classifier.predict(["the dog looks calm", "the sky"], raw=False)
    alone = classifier.predict("The Dog, Looks Calm.")
    assert len(alone) == 1 and alone.iloc[0].tolist() == pytest.approx(cleaned.iloc[0].tolist())
    assert alone.iloc[0].tolist() != pytest.approx(cleaned.iloc[1].tolist())


def test_the_layer_on_clip_learns_vote_shares_for_any_labels(tiny_settings, tiny_corpus, fp32):
    rows = tiny_corpus.annotations
    rows = rows.assign(emotion=["nostalgia", "nostalgia", "awe", "envy"] * (len(rows) // 4))
    corpus = replace(tiny_corpus, annotations=rows, _text=None)
    changes = {"training": {"epochs": 30}, "anchor": 0}
    layer = ClipClassifier.for_corpus(corpus, profile=tiny_settings, **changes)
    examples = layer.examples(corpus, "train", None)
    assert examples.targets.mean(0).tolist() == pytest.approx([0.25, 0.25, 0.5])
    with predicting(layer):
        before = layer.loss(next(examples.batches(99))).criterion
    assert optimise(layer, examples, examples, seed=0)[-1]["val"] < before
    assert list(layer.predict(corpus.photos["path"].iloc[0])) == corpus.labels


@pytest.mark.skipif(not OASIS.exists(), reason=f"no OASIS at {OASIS}")
def test_the_samples_classifier_sees_negative_photos(project):
    run = StageRun("00_overview", "sample")
    corpus, settings = run.corpus, run.settings
    assert settings.classifiers.grounding == "clip"
    try:
        fit(layer := ClipClassifier.for_corpus(corpus), "clip", run)
    except MissingModel as error:
        pytest.skip(str(error))
    found = against_valence(layer, OASIS / "ratings.csv", OASIS / "images")
    assert found["negative"] >= 85 and found["positive"] >= 90 and found["correlation"] >= 0.8

    majority = strong_majority(count_votes(corpus.annotations)).to_frame().assign(photo="")
    seen, unseen = (
        majority[corpus.photos["split"][majority.index] == s] for s in ("train", "test")
    )
    accuracy = evaluate(layer.predict(unseen.index, corpus, run.cache), unseen, seen).accuracy
    assert accuracy["value"][0] >= accuracy["baseline"][0] + 15


def test_recalls_and_majority_shares_by_hand():
    test = pd.DataFrame({"emotion": ["awe", "awe", "awe", "fear"], "photo": list("aaab")})
    said = pd.DataFrame({"awe": [1, 0, 1, 1], "fear": [0, 1, 0, 0]})
    confusion = evaluate(said, test, test, corpus="own", model="mine").confusion
    assert recalls(confusion)["value"].tolist() == pytest.approx([200 / 3, 0])
    tied = pd.DataFrame({"emotion": ["awe", "fear", "awe"], "photo": list("ccd")})
    shares = majority_shares(pd.concat([test, tied]), "unique")
    assert shares["value"].tolist() == pytest.approx([200 / 3, 100 / 3])
