"""GRIT's packed, cached computation against the equations, one caption at a time."""

import pandas as pd
import pytest
import torch
import torch.nn.functional as F
import transformers

from affection_lib.base import hardware
from affection_lib.base.errors import AffectionError
from affection_lib.base.hub import Source
from affection_lib.data.text import EOS, SOS, Vocabulary
from affection_lib.models.base import predicting
from affection_lib.models.batches import Examples
from affection_lib.models.frozen import frozen_model
from affection_lib.speakers.decoding import beam_search
from affection_lib.speakers.grit import GRIT, Regions
from affection_lib.speakers.speaker import Speaker, word_attention

pytestmark = pytest.mark.usefixtures("fp32")
TEXTS = ["the bird", "the dog looks calm next to the sky", "sky", "i think the boat looks odd"]


@pytest.fixture
def build(tiny_settings, tiny_corpus):
    def build(**changes):
        torch.manual_seed(0)
        settings = tiny_settings.grit.model_copy(update=changes)
        grit = GRIT(
            settings, tiny_settings.clip, Vocabulary.from_texts(TEXTS, 1), tiny_corpus.labels
        )
        return grit.to(hardware.device()).eval()

    return build


def photos_of(grit, corpus, count):
    return grit.encoder.read(corpus.photos["path"].head(count).tolist())


def slow_log_p(grit, photo, emotion, ids):
    """[T, vocabulary], with no cache, packing or fused attention."""

    def attention(queries, keys, values, masked):
        q, k, v = (x.unflatten(1, (2, -1)).transpose(0, 1) for x in (queries, keys, values))
        match = q @ k.mT / q.shape[2] ** 0.5
        match = match + torch.full_like(match, -torch.inf).triu(1) if masked else match
        return (match.softmax(2) @ v).transpose(0, 1).flatten(1)

    views = {k: grit.networks[k][:4](view[0]) for k, view in grit.encoder(photo[None]).items()}
    for layer in grit.networks["grid"][4:] if "grid" in views else []:
        x = views["grid"]
        x = layer.after_self(x, attention(*layer.query_key_value(x).chunk(3, 1), False))
        views["grid"] = layer.after_expansion(x, layer.expand(x).relu())
    previous = torch.tensor([SOS, *ids[:-1]], device=photo.device)
    times = torch.arange(len(ids), device=photo.device)
    x = grit._embed(previous, times, torch.full_like(times, emotion))
    for layer in grit.layers:
        x = layer.after_self(x, attention(*layer.query_key_value(x).chunk(3, 1), True))
        total = 0
        for name, part in layer.views.items():
            seen = attention(part.query(x), *part.key_value(views[name]).chunk(2, 1), False)
            a = part.residual.norm(x + part.residual.out(seen))
            total = total + part.gate(torch.cat([x, a], 1)).sigmoid() * a
        x = total / len(views) ** 0.5
        x = layer.after_expansion(x, layer.expand(x).relu())
    return grit.output(x).log_softmax(1)


@pytest.mark.parametrize("features", ["both", "grid", "regions"])
def test_the_loss_and_its_gradients_equal_the_equations(features, build, tiny_corpus):
    grit = build(features=features)
    photos, owners, emotions = photos_of(grit, tiny_corpus, 2), [0, 1, 0, 0], [3, 1, 4, 1]
    tokens = [[*grit.vocabulary.encode(text), EOS] for text in TEXTS]
    examples = Examples(tokens, pd.Series(emotions).to_numpy(), owners, lambda keys: photos[keys])
    fast = grit.loss(next(examples.batches(2))).criterion
    slow = sum(
        F.nll_loss(slow_log_p(grit, photos[owner], emotion, ids).cpu(), torch.tensor(ids))
        * len(ids)
        for owner, emotion, ids in zip(owners, emotions, tokens, strict=True)
    ) / sum(map(len, tokens))
    assert fast.item() == pytest.approx(slow.item(), abs=1e-5)
    # Every weight is used, so in particular each view has its own gate.
    gradients = [torch.autograd.grad(loss, list(grit.parameters())) for loss in (fast, slow)]
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-3)


def test_the_cache_gives_each_candidate_the_score_of_reading_it_whole(
    build, tiny_corpus, tiny_settings
):
    grit, decoding = build(), tiny_settings.decoding.model_copy(update={"temperature": 1.0})
    photos = photos_of(grit, tiny_corpus, 3)
    grit.output.bias.data[EOS] = 1  # so that hypotheses end at different times
    beams = beam_search(grit, photos, torch.arange(3, device=photos.device), decoding)
    assert len({len(caption.split()) for beam in beams for _, caption in beam}) > 2
    for emotion, (photo, beam) in enumerate(zip(photos, beams, strict=True)):
        for log_speaker, caption in beam:
            ids = [*grit.vocabulary.encode(caption), EOS]
            expected = slow_log_p(grit, photo, emotion, ids)[range(len(ids)), ids].sum()
            assert log_speaker == pytest.approx(expected.item(), abs=1e-3)


def test_attention_covers_the_grid_and_ignores_batch_mates(build, tiny_corpus):
    grit, keys = build(), tiny_corpus.photos.index[:4].tolist()
    inputs, emotions = grit.encoder.inputs(tiny_corpus, None), pd.Series(["awe"] * 4)
    together = word_attention(grit, inputs, keys, emotions, TEXTS)
    for key, text, maps in zip(keys, TEXTS, together, strict=True):
        assert maps.shape == (len(text.split()), 2, 2)
        assert maps.sum((1, 2)) == pytest.approx(1)
        assert maps == pytest.approx(
            word_attention(grit, inputs, [key], emotions[:1], [text])[0], abs=1e-4
        )
    with pytest.raises(AffectionError, match="no grid"):
        blind = build(features="regions")
        word_attention(blind, blind.encoder.inputs(tiny_corpus, None), keys, emotions, TEXTS)


def test_ablations_share_the_caches_and_a_saved_speaker_reloads(build, tiny_corpus, tmp_path):
    grit, keys = build(), tiny_corpus.photos.index[:2].tolist()
    cached = grit.encoder.inputs(tiny_corpus, tmp_path)(keys)
    torch.testing.assert_close(cached, photos_of(grit, tiny_corpus, 2), atol=2e-3, rtol=2e-3)
    for features in ("grid", "regions"):
        build(features=features).encoder.inputs(tiny_corpus, tmp_path)
    assert len(list(tmp_path.glob("*.npy"))) == 2
    grit.save(tmp_path / "saved")
    torch.testing.assert_close(Speaker.load(tmp_path / "saved").state_dict(), grit.state_dict())


@pytest.mark.parametrize("kind", ["detr", "deformable_detr"])
def test_the_faster_detector_equals_the_stock_one(kind, tiny_models, tmp_path):
    torch.manual_seed(0)
    stock = transformers.AutoModel.from_pretrained(tiny_models / kind).eval()
    for name, statistic in stock.named_buffers():
        if name.endswith(("running_mean", "running_var", "bias")):
            statistic.uniform_(0.5, 1.5)
    stock.save_pretrained(tmp_path)
    images = torch.randn(2, 3, 64, 64)
    with predicting(stock):
        ours, theirs = (
            m(images.to(stock.device))[int(kind != "detr")]
            for m in (frozen_model(Source.of(str(tmp_path))), stock)
        )
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


def test_a_wrong_encoder_names_its_setting(tiny_settings, tiny_models):
    for name, message in [("bert", "a bert model. Name one of: detr"), ("gone", "Cannot load")]:
        wrong = tiny_settings.grit.regions.model_copy(update={"name": str(tiny_models / name)})
        with pytest.raises(AffectionError, match=message) as error:
            Regions(wrong, True)
        assert "grit.regions.name" in str(error.value)


def test_clips_patches_can_be_the_grid(build, tiny_settings, tiny_corpus):
    grit = build(grid=tiny_settings.grit.grid.model_copy(update={"name": "clip"}))
    views = grit.encoder(photos_of(grit, tiny_corpus, 2))
    assert (views["grid"].shape, views["regions"].shape) == ((2, 16, 64), (2, 5, 32))
    assert grit.encoder.crops and not build().encoder.crops
