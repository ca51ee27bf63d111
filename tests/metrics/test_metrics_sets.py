"""Diversity, affect, CLIP's metrics, SPICE-lite and the yardsticks."""

from dataclasses import replace
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocoevalcap.rouge.rouge import my_lcs

from affection_lib.base.errors import AffectionError
from affection_lib.metrics import yardsticks
from affection_lib.metrics.affect import SIMILES, has_simile
from affection_lib.metrics.clip import PREFIX, Embeddings
from affection_lib.metrics.diversity import TrainingSample, max_lcs
from affection_lib.metrics.scorer import score_files
from affection_lib.metrics.scoring import Evidence, score
from affection_lib.metrics.spice_lite import base_form, read_tuples
from affection_lib.results import Run
from affection_lib.settings import ClipSettings

VECTORS = Path(__file__).parents[3] / "shared" / "data" / "metric_vectors" / "clipscore"
CAPTIONS = {"a": "a dog runs", "b": "it looks like rain", "c": "a dog runs", "d": "so sad"}
REFERENCES = {
    "a": ["a dog runs fast", "the dog"],
    "b": ["rain is coming"],
    "c": ["a cat runs", "a cat sits", "cats"],
    "d": ["i am so sad"],
}
texts = st.lists(st.sampled_from("abcdef"), max_size=70).map(" ".join)


class RandomCLIP:
    """A fixed unit vector for each input, and a record of what was asked."""

    settings = ClipSettings(model="random", weights=None)

    def __init__(self):
        self.asked = []

    def vector(self, item):
        vector = np.random.default_rng(list(item.encode())).normal(size=4)
        return vector / np.linalg.norm(vector)

    def embed_texts(self, items):
        self.asked += items
        return np.array([self.vector(item) for item in items])

    embed_photos = embed_texts


class SadOrNot:
    def predict(self, texts):
        sad = np.array(["sad" in text for text in texts], dtype=float)
        return pd.DataFrame({"awe": 1 - sad, "sadness": sad})


def with_settings(evidence, **changes):
    return replace(evidence, settings=evidence.settings.model_copy(update=changes))


@given(
    st.lists(texts, min_size=1, max_size=4), st.lists(texts.filter(bool), min_size=1, max_size=4)
)
def test_max_lcs_equals_the_plain_loop(captions, training):
    sample = TrainingSample(training, 10, seed=0)
    divisors = {
        "generation": lambda ours, theirs: max(len(ours), 1) / 100,
        "longer": lambda ours, theirs: max(len(ours), len(theirs)) / 100,
        "none": lambda ours, theirs: 1,
    }
    for name, divisor in divisors.items():
        expected = [
            max(my_lcs(ours, theirs) / divisor(ours, theirs) for theirs in map(str.split, training))
            for ours in map(str.split, captions)
        ]
        assert max_lcs(captions, sample, name).per_photo == pytest.approx(expected)


def test_the_training_sample_depends_on_the_seed_and_not_on_the_order():
    training = [f"text {n}" for n in range(50)]
    drawn = TrainingSample(training, 5, seed=1).texts
    assert len(drawn) == 5
    assert drawn == TrainingSample(training[::-1] * 2, 5, seed=1).texts
    assert drawn != TrainingSample(training, 5, seed=2).texts


def test_similes_are_substrings_as_in_artemis():
    found = has_simile(["It Looks Like rain", "this likely hurts", "it reminded me", ""])
    assert found.tolist() == [True, True, False, False]
    assert len(set(SIMILES)) == 13
    evidence = with_settings(Evidence(REFERENCES), similes=["Dog"])
    assert score(CAPTIONS, evidence, "Similes").values == {"Similes": 50}


def test_alignment_counts_only_photos_with_a_majority():
    majorities = {"a": "awe", "b": "sadness", "d": "sadness"}
    evidence = Evidence(REFERENCES, majorities=majorities, classifier=SadOrNot())
    row = score(CAPTIONS, evidence, "Emo-Alignment").table().iloc[0]
    assert (row["value"], row["n"]) == (pytest.approx(200 / 3), 3)
    for others, reason in [({}, "strong majority"), ({"a": "humorous"}, "other labels")]:
        scores = score(CAPTIONS, replace(evidence, majorities=others), "Emo-Alignment")
        assert reason in scores.unavailable["Emo-Alignment"]


def test_clip_metrics_equal_their_definitions_and_embed_nothing_twice():
    clip = RandomCLIP()
    evidence = Evidence(REFERENCES, paths={p: f"{p}.jpg" for p in CAPTIONS}, clip=Embeddings(clip))
    for _ in range(2):
        scores = score(CAPTIONS, evidence, "CLIPScore,RefCLIPScore,ClipDivCos")
    assert len(clip.asked) == len(set(clip.asked))

    for photo, caption in CAPTIONS.items():
        ours = clip.vector(PREFIX + caption)
        fit = 2.5 * max(ours @ clip.vector(f"{photo}.jpg"), 0)
        closest = max(0, *(ours @ clip.vector(PREFIX + text) for text in REFERENCES[photo]))
        harmonic = 2 / (1 / fit + 1 / closest) if fit and closest else 0
        assert scores.per_photo.loc[photo].tolist() == pytest.approx([100 * fit, 100 * harmonic])
    assert scores.values["RefCLIPScore"] > 0
    pairs = [a @ b for a, b in combinations(map(clip.vector, CAPTIONS.values()), 2)]
    assert scores.values["ClipDivCos"] == pytest.approx(100 * np.mean(pairs))
    score(CAPTIONS, with_settings(evidence, diversity_prefix="See: "), "ClipDivCos")
    assert "See: so sad" in clip.asked


@pytest.mark.skipif(not VECTORS.exists(), reason=f"no published vectors at {VECTORS}")
def test_clip_scores_match_the_reference_values():
    files = [VECTORS / "good_captions.json", VECTORS / "bad_captions.json"]
    metrics = "CLIPScore,RefCLIPScore"
    card = score_files(files, VECTORS / "refs.json", images=VECTORS / "images", metrics=metrics)
    good, bad = card.files.values()
    if good.unavailable:
        pytest.skip(good.unavailable["CLIPScore"])
    assert [s.values["CLIPScore"] for s in (good, bad)] == pytest.approx([86.15, 72.05], abs=0.1)
    assert [s.values["RefCLIPScore"] for s in (good, bad)] == pytest.approx([84.5, 72.53], abs=0.6)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("two men are riding brown horses", "man, man two, horse, horse brown, man ride horse"),
        ("a girl standing on top of a hill", "girl, hill, girl stand_on_top_of hill"),
        ("the rabbit 's long ears", "ear, ear long, rabbit, rabbit have ear"),
        ("the water is very calm", "water, water calm"),
        ("a cat and a dog on a bed", "cat, dog, bed, cat on bed, dog on bed"),
        ("a woman with a baby who is crying", "woman, baby, woman with baby, baby cry"),
    ],
)
def test_the_light_parser(text, expected):
    tuples = [tuple(w.replace("_", " ") for w in item.split()) for item in expected.split(",")]
    assert set(read_tuples([text])[0]) == set(tuples)


def test_base_forms():
    nouns = {"men": "man", "leaves": "leaf", "skies": "sky", "ground": "ground", "bus": "bus"}
    verbs = {"lying": "lie", "riding": "ride", "sat": "sit", "goes": "go", "looked": "look"}
    assert {word: base_form(word, "NOUN") for word in nouns} == nouns
    assert {word: base_form(word, "VERB") for word in verbs} == verbs


def test_spice_lite_matches_and_merges_synonyms():
    references = {"a": ["a big sofa", "a large couch on a rug"]}  # sofa, big sofa, rug, sofa on rug
    scores = score({"a": "a large couch"}, Evidence(references), "SPICE-lite")
    assert scores.values == {"SPICE-lite": pytest.approx(200 * 2 / (2 + 4))}


@given(st.lists(st.sampled_from(["a", "dog", "'s", "and", "is", "on", "red", "who", "runs", "it"])))
def test_spice_lite_of_a_text_against_itself_is_all_or_nothing(words):
    text = " ".join(words)
    value = score({"a": text}, Evidence({"a": [text]}), "SPICE-lite").values["SPICE-lite"]
    assert value == (100 if read_tuples([text])[0] else 0)


def test_a_photo_without_references_is_left_out_of_their_metrics_and_counted():
    table = score(CAPTIONS, Evidence(REFERENCES | {"b": []}), "BLEU-1,Unique").table()
    rest = {photo: CAPTIONS[photo] for photo in "acd"}
    expected = score(rest, Evidence({photo: REFERENCES[photo] for photo in rest}), "BLEU-1").values
    assert table["value"].to_dict() == expected | {"Unique": 75}
    assert table["n"].tolist() == [3, 4]
    assert "1 of 4 photos" in table["note"]["BLEU-1"]


def test_an_absent_input_gives_a_reason_and_never_a_zero():
    names = ["BLEU-1", "CLIPScore", "RefCLIPScore", "Max-LCS", "ClipDivCos", "Emo-Alignment"]
    scores = score({"a": "a dog"}, Evidence({"a": []}), names)
    assert list(scores.unavailable) == names
    assert scores.table()["value"].isna().all()
    with pytest.raises(AffectionError, match="No caption for b, c, d"):
        score({"a": "a dog"}, Evidence(REFERENCES), "BLEU")


def test_evidence_from_a_run_keeps_the_chosen_labels(tiny_profile, project):
    run = Run(tiny_profile, "metrics.reference_emotions=[awe]")
    evidence, rows = Evidence.of(run.corpus, "train", run.settings), run.corpus.rows("train")
    assert evidence.photos == sorted(set(rows["photo"])) == sorted(evidence.majorities)
    kept = [text for texts in evidence.references.values() for text in texts]
    assert sorted(kept) == sorted(rows["text"][rows["emotion"] == "awe"])


@given(st.dictionaries(st.text(max_size=2), st.lists(st.sampled_from("abc"))), st.integers(0, 9))
def test_a_held_out_explanation_is_not_among_its_references(references, seed):
    chosen, others = yardsticks.hold_out(references, seed)
    assert set(chosen) == set(others) == {photo for photo in references if references[photo]}
    for photo, text in chosen.items():
        assert text not in others[photo]
        assert {text, *others[photo]} == set(references[photo])


def test_the_nearest_neighbour_is_never_a_copy_of_the_photo(monkeypatch):
    monkeypatch.setattr(yardsticks, "PHOTOS_AT_ONCE", 3)
    training, features = 5 * np.random.default_rng(0).normal(size=(2, 10, 6))
    features[4] = training[7] + 0.01
    order = np.linalg.norm(features[:, None] - training, axis=2).argsort(1)
    expected = [ranks[1 if row == 4 else 0] for row, ranks in enumerate(order)]
    assert yardsticks.nearest_neighbours(features, training).tolist() == expected

    table = pd.DataFrame([[0], [2], [4], [9]], ["test", "silent", "near", "far"])
    known = {"silent": [], "near": ["mine"], "far": ["not mine"]}
    assert yardsticks.copy_from_neighbours(table, ["test"], known, seed=0) == {"test": "mine"}
