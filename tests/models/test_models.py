"""Each model against a slow, obvious version, alone and in a batch, saved and loaded."""

import itertools

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from affection_lib.analysis.accuracy import chance_of_finding, evaluate
from affection_lib.base import hardware
from affection_lib.base.errors import AffectionError
from affection_lib.data.emotions import EMOTIONS
from affection_lib.data.text import PAD, SOS, Vocabulary
from affection_lib.models.classifiers import (
    BertClassifier,
    ImageClassifier,
    LSTMClassifier,
    TextClassifier,
)
from affection_lib.models.clip import CLIP
from affection_lib.models.encoders import grid_encoder
from affection_lib.models.listener import Listener, contrastive_loss
from affection_lib.profiles import load_settings
from affection_lib.speakers.decoding import generate, rank_emotions
from affection_lib.speakers.sat import SAT
from affection_lib.speakers.speaker import attention_maps

pytestmark = pytest.mark.usefixtures("fp32")
TEXTS = ["the dog", "", "the sky looks dark next to the boat i think", "unheard of words"]


@pytest.fixture
def vocabulary(tiny_corpus):
    torch.manual_seed(0)
    return Vocabulary.from_texts(tiny_corpus.rows("train")["text"], 1)


@pytest.fixture
def speaker(tiny_settings, tiny_corpus, vocabulary):
    sat = SAT(tiny_settings.sat, tiny_settings.clip, vocabulary, tiny_corpus.labels)
    return sat.to(hardware.device()).eval()


@pytest.mark.parametrize("kind", ["lstm", "bert"])
def test_text_classifiers_ignore_batch_mates_and_reload(kind, tiny_settings, vocabulary, tmp_path):
    chosen, labels = tiny_settings.classifiers, list(EMOTIONS)
    if kind == "lstm":
        model = LSTMClassifier(chosen.lstm, vocabulary, labels)
    else:
        model = BertClassifier(chosen.bert, labels)
    together = model.predict(TEXTS)
    assert np.allclose(together, pd.concat(model.predict([text]) for text in TEXTS), atol=1e-6)
    model.save(tmp_path)
    assert TextClassifier.load(tmp_path).predict(TEXTS).equals(together)


@pytest.mark.parametrize("kind", ["lstm", "transformer"])
def test_the_listener_ignores_batch_mates_and_reloads(kind, tiny_settings, vocabulary, tmp_path):
    chosen = tiny_settings.listener.model_copy(update={"text_encoder": kind})
    listener = Listener(chosen, tiny_settings.clip, vocabulary)
    listener.save(tmp_path)
    loaded = Listener.load(tmp_path)
    alone = np.concatenate([loaded.embed_texts([text]) for text in TEXTS])
    assert np.allclose(listener.embed_texts(TEXTS), alone, atol=1e-5)


def test_captions_of_one_photo_are_not_each_others_negatives():
    logits, owner = torch.randn(6, 3), [0, 0, 0, 1, 2, 2]
    losses = []
    for caption, photo in enumerate(owner):
        rivals = [caption, *(other for other in range(6) if owner[other] != photo)]
        losses += [-logits[caption].log_softmax(0)[photo], -logits[rivals, photo].log_softmax(0)[0]]
    assert contrastive_loss(logits, torch.tensor(owner)) == pytest.approx(np.mean(losses), abs=1e-6)


def test_the_chance_of_finding_is_the_mean_over_every_draw():
    random = np.random.default_rng(0)
    texts, photos = random.normal(size=(9, 4)), random.normal(size=(6, 4))
    photos[5], targets = photos[0], random.integers(6, size=9)  # a tie
    chances = chance_of_finding(texts, photos, targets)
    assert list(chances) == [1, 2, 3, 4, 5]
    for (row, target), n in itertools.product(enumerate(targets), chances):
        scores = (texts @ photos.T)[row]
        draws = itertools.combinations(np.delete(scores, target), n)
        assert chances[n][row] == pytest.approx(np.mean([max(d) < scores[target] for d in draws]))


def test_binary_accuracy_drops_the_label_something_else_but_not_the_prediction():
    test = pd.DataFrame({"emotion": ["awe", "awe", "fear", "something else"], "photo": ""})
    predicted = ["awe", "excitement", "something else", "something else"]
    probabilities = pd.get_dummies(predicted).reindex(columns=EMOTIONS, fill_value=False)
    result = evaluate(probabilities, test, pd.DataFrame({"emotion": ["fear", "fear", "awe"]}))
    table = result.accuracy.set_index("measure")
    assert table["value"].tolist() == pytest.approx([50, 75, 200 / 3])
    assert table["baseline"].tolist() == pytest.approx([25, 25, 100 / 3])
    assert result.confusion.set_index(["emotion", "predicted"])["count"]["awe", "excitement"] == 1


def test_clip_equals_stock_open_clip(tiny_settings, tiny_corpus, tmp_path):
    import open_clip

    stock, _, preprocess = open_clip.create_model_and_transforms(tiny_settings.clip.model)
    texts, paths = [*TEXTS, "word " * 200, TEXTS[0]], tiny_corpus.photos["path"].tolist()[:35]
    with torch.no_grad():
        read = stock.eval().encode_text(open_clip.tokenize([f"A {text}" for text in texts]), True)
        seen = stock.encode_image(torch.stack([preprocess(Image.open(p)) for p in paths]), True)
    for cache in (None, tmp_path):
        clip = CLIP(tiny_settings.clip, cache)
        assert np.allclose(clip.embed_texts(texts, "A "), read, atol=1e-5)
        assert np.allclose(clip.embed_photos(paths), seen, atol=1e-5)
    clip.loaded = {}  # cached embeddings need no model
    assert np.allclose(clip.embed_texts(texts, "A "), read, atol=1e-5)
    assert np.allclose(clip.embed_photos(paths), seen, atol=1e-5) and not clip.loaded


@pytest.mark.parametrize(
    "changes", [{}, {"trained_stages": 0}, {"name": "clip", "trained_stages": 0}]
)
def test_the_cache_changes_no_feature(changes, tiny_settings, tiny_corpus, tmp_path):
    encoder = grid_encoder(tiny_settings.sat.encoder.model_copy(update=changes), tiny_settings.clip)
    keys = tiny_corpus.photos.index[[37, 2, 11]]
    alone = np.concatenate([encoder.pooled([key], tiny_corpus) for key in keys])
    assert np.allclose(encoder.pooled(keys, tiny_corpus, tmp_path), alone, rtol=2e-3, atol=2e-3)
    assert len(list(tmp_path.iterdir())) == 1


def test_sat_loss_equals_the_equations_caption_by_caption(speaker, tiny_corpus):
    examples = speaker.examples(tiny_corpus, "val", None)
    examples = type(
        examples
    )(  # of unequal lengths, and unequally many to a photo
        [tokens[row % 7 :] for row, tokens in enumerate(examples.tokens[2:])],
        examples.targets[2:],
        examples.photos[2:],
        examples.inputs,
    )
    (batch,) = examples.batches(100)
    losses, penalties = [], []
    for tokens, emotion, photo in zip(batch.tokens, batch.targets, batch.rows.photo, strict=True):
        grid = speaker.encoder(batch.photos[photo][None])[0]
        hidden, cell = speaker.initial(grid.mean(0)).chunk(2)
        feeling = speaker.emotion(F.one_hot(emotion, len(speaker.labels)).float()).relu()
        previous, alphas = SOS, []
        for word in tokens[tokens != PAD]:
            alpha = speaker.energy((speaker.key(grid) + speaker.query(hidden)).relu()).softmax(0)
            context = speaker.gate(hidden).sigmoid() * (alpha * grid).sum(0)
            inputs = torch.cat([speaker.embed.weight[previous], context, feeling])
            hidden, cell = speaker.lstm(inputs, (hidden, cell))
            losses.append(-speaker.output(hidden).log_softmax(0)[word])
            previous, alphas = word, [*alphas, alpha]
        penalties.append((len(alphas) / len(grid) - sum(alphas)).square().mean())
    slow = torch.stack(losses).mean() + torch.stack(penalties).mean()
    fast = speaker.loss(batch).objective
    assert fast.item() == pytest.approx(slow.item(), abs=1e-5)
    weights = [parameter for parameter in speaker.parameters() if parameter.requires_grad]
    gradients = [torch.autograd.grad(loss, weights) for loss in (fast, slow)]
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-3)


def test_a_photos_sentences_and_attention_ignore_batch_mates(speaker, tiny_settings, tiny_corpus):
    emotions = pd.Series(EMOTIONS[:5], tiny_corpus.photos_in("test").index)
    together = generate(speaker, tiny_corpus, emotions, tiny_settings.decoding)
    singly = tiny_settings.decoding.model_copy(update={"batch_size": 1})
    pd.testing.assert_frame_equal(
        together, generate(speaker, tiny_corpus, emotions, singly), atol=1e-3
    )
    assert not together["caption"].str.contains("<").any()

    best = together[together["rank"] == 0].assign(caption=[TEXTS[0], TEXTS[2], "sky", "a b c", "i"])
    for row, weights in enumerate(attention_maps(speaker, tiny_corpus, best)["weights"]):
        alone = attention_maps(speaker, tiny_corpus, best.iloc[[row]])["weights"].item()
        assert np.allclose(weights, alone, atol=1e-5)
        assert weights.sum() == pytest.approx(len(best["caption"].iloc[row].split()))


def test_a_grounded_speaker_refuses_an_unknown_emotion(speaker, tiny_settings, tiny_corpus):
    emotions = pd.Series("glee", tiny_corpus.photos.index[:1])
    with pytest.raises(AffectionError, match=r"'glee'.*amusement, awe"):
        generate(speaker, tiny_corpus, emotions, tiny_settings.decoding)


def test_an_asked_emotion_outranks_the_predicted_one():
    probabilities = pd.DataFrame({"awe": [0.2], "fear": [0.7], "anger": [0.1]})
    assert rank_emotions(probabilities).iloc[0].tolist() == ["fear", "awe", "anger"]
    assert rank_emotions(probabilities, "anger").iloc[0].tolist() == ["anger", "fear", "awe"]


def test_the_paper_profiles_models_take_a_step(tiny_corpus, vocabulary):
    encoders = ("classifiers.image", "listener", "sat")
    paper = load_settings("paper", [f"{model}.encoder.pretrained=false" for model in encoders])
    labels, rule = tiny_corpus.labels, paper.data.strong_majority
    for model in (
        ImageClassifier(paper.classifiers.image, paper.clip, labels, rule),
        Listener(paper.listener, paper.clip, vocabulary),
        SAT(paper.sat, paper.clip, vocabulary, labels),
    ):
        model.to(hardware.device()).train()
        model.loss(next(model.examples(tiny_corpus, "val", None).batches(2))).objective.backward()
        resnet = model.encoder.resnet
        assert resnet.layer4[0].conv1.weight.grad is not None
        assert resnet.layer1[0].conv1.weight.grad is None
        assert resnet.bn1.num_batches_tracked == 0, "batch-norm statistics stay frozen"
