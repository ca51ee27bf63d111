import numpy as np
import pandas as pd
import pytest

from affection_lib.models.clip import CLIP
from affection_lib.speakers.pragmatics import BEAM, listen, pragmatic_score, rerank


@pytest.fixture
def candidates():
    random = np.random.default_rng(0)
    rows = [
        (
            "sat",
            speaker,
            "test",
            f"photo {photo}",
            rank,
            score,
            -random.exponential(3) * (photo > 0),
        )
        for speaker in ("default", "grounded")
        for photo in range(9)  # photo 0 has one candidate, so its log P_L is 0
        for rank, score in enumerate(-np.sort(random.exponential(5, photo + 1)))
    ]
    columns = ["backbone", "speaker", "split", "photo", "rank", "log_speaker", "log_listener"]
    return pd.DataFrame(rows, columns=columns)


@pytest.mark.parametrize("rescale", ["photo", "corpus", "none"])
def test_beta_zero_is_the_speaker_and_beta_one_the_listener(candidates, rescale):
    assert rerank(candidates, 0, rescale)["rank"].tolist() == [0] * 18
    favourites = candidates.groupby(BEAM)["log_listener"].idxmax()
    assert rerank(candidates, 1, rescale).index.tolist() == favourites.tolist()


def test_equation_1_by_hand(candidates):
    beam = candidates[candidates["photo"] == "photo 2"].head(3)
    beam = beam.assign(log_speaker=[-2.0, -3, -7], log_listener=[-4, -1.5, -0.5])
    assert pragmatic_score(beam, 0.25).tolist() == [-3.5, -3.0, -5.5]


def test_a_photos_winner_does_not_depend_on_other_photos(candidates):
    alone = pd.concat(rerank(beam, 0.25) for _, beam in candidates.groupby(BEAM))
    assert rerank(candidates, 0.25).equals(alone)


def test_the_listener_is_a_softmax_over_one_beam(candidates, tiny_settings, tiny_corpus, fp32):
    paths = pd.Series(tiny_corpus.photos["path"][:9].tolist(), candidates["photo"].unique())
    candidates["caption"] = [f"caption {n}" for n in range(len(candidates))]
    clip = CLIP(tiny_settings.clip)
    found = listen(candidates, clip, paths, "A ")
    for (_, _, photo), beam in candidates.groupby(BEAM):
        logits = (
            100
            * clip.embed_texts(list("A " + beam["caption"]))
            @ clip.embed_photos([paths[photo]])[0]
        )
        assert np.allclose(found[beam.index], logits - np.logaddexp.reduce(logits), atol=1e-3)
