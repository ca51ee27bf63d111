"""Blocked ranking, batches in parts and shared prefixes against the obvious versions."""

import numpy as np
import open_clip
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from affection_lib.base import hardware
from affection_lib.data.text import SPECIALS, Vocabulary
from affection_lib.models import encoders
from affection_lib.models.clip import CLIP, NODES, share_prefixes
from affection_lib.speakers import decoding
from affection_lib.speakers.sat import SAT
from benchmarks.plain_sat import PlainSAT

pytestmark = pytest.mark.usefixtures("fp32")
AWKWARD = [
    "A dog.",
    "a  DOG's day!",
    "",
    "caf\u00e9 &amp; t\u00c3\u00a9",
    "a\tb\x0b\x1b[31mc",
    "1,000",
]


@pytest.mark.parametrize("words", [3, 124, 125, 700])
def test_beam_search_equals_the_plain_one(words, tiny_settings, tiny_corpus, monkeypatch):
    monkeypatch.setattr(decoding, "ROWS_ON_A_CPU", 10)
    torch.manual_seed(words)
    vocabulary = Vocabulary([*SPECIALS, "and", *map(str, range(words - 1))])
    speaker = SAT(tiny_settings.sat, tiny_settings.clip, vocabulary, tiny_corpus.labels)
    speaker.output.bias.data[[vocabulary.end, -1]] += 0.3
    speaker.output.weight.data *= 5
    settings = tiny_settings.decoding.model_copy(update={"beam": 4, "max_words": 5})
    paths, plain = tiny_corpus.photos["path"].tolist()[:3], PlainSAT(speaker)
    emotions = torch.arange(3, device=hardware.device())
    beams = decoding.beam_search(speaker, speaker.encoder.read(paths), emotions, settings)
    for emotion, (path, beam) in enumerate(zip(paths, beams, strict=True)):
        found = {caption: score for score, caption in beam}
        assert found == pytest.approx(plain.search(path, emotion, settings), abs=1e-3)


@pytest.mark.parametrize("trained_stages", [0, 2, 4])
def test_a_large_batch_in_parts_equals_it_whole(trained_stages, tiny_settings, monkeypatch):
    changes = {"trained_stages": trained_stages, "size": 32}
    settings = tiny_settings.sat.encoder.model_copy(update=changes)
    torch.manual_seed(0)
    encoder = encoders.grid_encoder(settings, tiny_settings.clip).to(hardware.device()).eval()
    pixels = torch.randint(256, (34, 32, 32, 3), device=hardware.device())
    trained, results = [p for p in encoder.parameters() if p.requires_grad], []
    for many in (32, 34):
        monkeypatch.setattr(encoders, "MANY_PHOTOS", many)
        features = encoder(pixels.byte())
        results.append([features, *(trained and torch.autograd.grad(features.mean(), trained))])
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-3)


@given(st.lists(st.lists(st.integers(1, 2), min_size=1, max_size=40), min_size=1, max_size=20))
def test_each_sequence_sees_just_itself_in_the_forest(sequences):
    forest = share_prefixes(sequences)
    for sequence, end in zip(sequences, forest.ends, strict=True):
        tree, last = divmod(end, NODES)
        path = np.flatnonzero(forest.sees[tree, last])
        assert forest.tokens[tree, path].tolist() == sequence
        for depth, node in enumerate(path):
            assert forest.depths[tree, node] == depth
            assert np.flatnonzero(forest.sees[tree, node]).tolist() == path[: depth + 1].tolist()


@pytest.fixture(scope="module")
def clip(tiny_settings):
    return CLIP(tiny_settings.clip)


def test_clips_tokens_are_the_stock_tokenizers(clip):
    @given(st.text(st.characters(max_codepoint=130)) | st.sampled_from([*AWKWARD, "so " * 99]))
    def check(text):
        (stock,) = open_clip.tokenize([text])
        assert clip.tokenise(text) == stock[: stock.argmax() + 1].tolist()

    check()


def test_clip_reads_shared_openings_as_stock_does_in_either_precision(clip, tiny_settings):
    texts = [*AWKWARD, "a <end_of_text> b", *(f"a dog {'and ' * n}{n}" for n in range(0, 90, 3))]
    with torch.no_grad():
        stock = open_clip.create_model(tiny_settings.clip.model).eval()
        expected = stock.encode_text(open_clip.tokenize(texts), normalize=True)
    with hardware.using(tiny_settings.hardware.model_copy(update={"precision": "bf16"})):
        assert np.allclose(clip.embed_texts(texts), expected, atol=0.03)
    assert np.allclose(clip.embed_texts(texts), expected, atol=1e-5)
