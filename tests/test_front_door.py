"""`import affection_lib as af`, with no run. The last test runs the examples of docs/python.md."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from warm import SMALL, uneven

import affection_lib as af
from affection_lib.base import hardware
from affection_lib.base.hub import MissingModel
from affection_lib.data.corpus import SAMPLE, limit_training_photos
from affection_lib.profiles import load_settings
from affection_lib.speakers.decoding import beam_search

pytestmark = pytest.mark.usefixtures("fp32")
SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "patch_size": 16}
SIZES |= {"num_hidden_layers": 4, "image_size": 48}
ENCODERS = {
    "dinov2": lambda: hf.Dinov2WithRegistersConfig(**SIZES),
    "vit": lambda: hf.ViTConfig(**SIZES),
    "siglip": lambda: hf.SiglipConfig(vision_config=SIZES, text_config=SIZES | {"vocab_size": 9}),
    "convnext": lambda: hf.ConvNextConfig(hidden_sizes=[8] * 4, depths=[1] * 4),
}


@pytest.fixture(scope="module")
def small(tiny_profile):
    return load_settings(tiny_profile, SMALL)


@pytest.fixture
def photos(tiny_corpus):
    return tiny_corpus.photos["path"].tolist()[:3]


def test_importing_it_loads_nothing_and_every_name_is_there():
    code = "import sys, affection_lib; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"numpy", "pandas", "pydantic", "torch"} & set(loaded)
    assert all(getattr(af, name).__name__ == name for name in dir(af))


@pytest.mark.parametrize("turned", [False, True])
def test_a_table_with_its_own_headers_is_a_corpus(turned, release, tiny_corpus, tmp_path):
    rows = tiny_corpus.annotations.query("dataset == 'flickr30k_affective'")
    columns = {"Why?": "utterance", "file.name": "image_name", "Label": "emotion"}
    table = pd.DataFrame({own: rows[ours] for own, ours in columns.items()}).assign(emotion="no")
    table.to_csv(tmp_path / "mine.csv", sep=";")
    columns = {ours: own for own, ours in columns.items()} if turned else columns
    for source in (table, tmp_path / "mine.csv"):
        corpus = af.load_corpus(source, images=release / "flickr30k_affective", columns=columns)
        for column in ("text", "emotion", "image_name"):
            assert corpus.annotations[column].tolist() == rows[column].tolist()
        assert len(corpus.photos) == 8 and corpus.has_photos
    with pytest.raises(af.AffectionError, match="no header row with the columns 'reason'"):
        af.load_corpus(table, columns={"reason": "utterance"})


@pytest.mark.parametrize(
    "name", [*ENCODERS, "test_vit", "test_convnext", "swin_tiny_patch4_window7_224"]
)
@pytest.mark.parametrize("trained_stages", [0, 1])
def test_any_image_model_gives_a_grid(name, trained_stages, small, tiny_corpus, photos, tmp_path):
    if name in ENCODERS:
        hf.AutoModel.from_config(ENCODERS[name]()).save_pretrained(tmp_path / name)
    chosen = {"name": str(tmp_path / name) if name in ENCODERS else name, "size": 64}
    chosen |= {"pretrained": name in ENCODERS, "trained_stages": trained_stages}
    speaker = af.SAT.for_corpus(tiny_corpus, profile=small, encoder=chosen).to(hardware.device())
    encoder = speaker.encoder
    cells = 4 if "convnext" in name or "swin" in name else 16
    assert encoder(encoder.read(photos)).shape == (3, cells, encoder.width)
    speaker.loss(next(speaker.examples(tiny_corpus, "val", None).batches(2))).objective.backward()
    learning = [weights.grad is not None for weights in encoder.parameters()]
    assert any(learning) == bool(trained_stages) and not learning[0]


@pytest.mark.parametrize("kind", [af.SAT, af.GRIT])
def test_a_subclass_trains_saves_loads_and_explains(
    kind, small, tiny_profile, tiny_corpus, photos, tmp_path
):
    class Smooth(kind):
        def loss(self, batch):
            return F.cross_entropy(self(batch), batch.words, label_smoothing=0.1)

    hf.AutoModel.from_config(ENCODERS["dinov2"]()).save_pretrained(tmp_path / "dino")
    speaker = Smooth.for_corpus(
        tiny_corpus, grounded=True, profile=small, encoder=tmp_path / "dino"
    )
    log = af.train(speaker, tiny_corpus, epochs=3, learning_rate=0.01)
    assert len(log) == 3 and log["val"].iloc[-1] < log["val"].iloc[0]
    speaker.save(str(tmp_path / "kept"))
    assert type(Smooth.load(str(tmp_path / "kept"))) is Smooth and speaker.backbone == kind.backbone
    live, saved = (
        af.Explainer(one, tiny_profile).explain(photos) for one in (speaker, tmp_path / "kept")
    )
    assert live == saved and all(said.emotion in tiny_corpus.labels for said in live)


def test_a_speaker_whose_search_was_changed_does_not_load_without_that_code(
    small, tiny_corpus, tmp_path, monkeypatch
):
    step = af.SAT.step
    with monkeypatch.context() as patched:
        patched.setattr(af.SAT, "step", lambda *arguments: step(*arguments))
        af.SAT.for_corpus(tiny_corpus, profile=small).save(tmp_path)
        assert af.SAT.load(tmp_path).changes() == ["step"]
    with pytest.raises(af.AffectionError, match="with its own step, and not that code"):
        af.SAT.load(tmp_path)
    with pytest.raises(af.AffectionError, match="holds a SAT, not a GRIT"):
        af.GRIT.load(tmp_path)


@pytest.mark.parametrize("kind", [af.SAT, af.GRIT])
def test_teacher_forcing_and_its_gradient_are_those_of_stepping(kind, small, tiny_corpus):
    speaker = kind.for_corpus(tiny_corpus, profile=small).to(hardware.device()).eval()
    batch = next(speaker.examples(uneven(tiny_corpus), "val", None).batches(3))
    both = speaker(batch), af.Speaker.forward(speaker, batch)
    torch.testing.assert_close(*both, atol=1e-4, rtol=1e-4)
    gradients = [
        torch.autograd.grad(logits.square().mean(), speaker.output.weight) for logits in both
    ]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("kind", [af.SAT, af.GRIT])
def test_a_sentences_log_probability_is_its_score_in_a_plain_search(
    kind, small, tiny_corpus, photos
):
    speaker = kind.for_corpus(tiny_corpus, profile=small)
    plain = small.decoding.model_copy(update={"temperature": 1.0, "beam": 5})
    awe = torch.tensor([speaker.labels.index("awe")], device=hardware.device())
    (beam,) = beam_search(speaker, speaker.encoder.read(photos[1:2]), awe, plain)
    scores, captions = zip(*beam, strict=True)
    found = speaker.log_probability([f"{text.upper()}!" for text in captions], photos, "Awe")
    assert found[photos[1]].tolist() == pytest.approx(scores, abs=1e-3)
    assert speaker.log_probability(captions[0], photos[1], "awe").shape == (1, 1)


def test_equation_1_over_ones_own_candidates(small, tiny_profile, tiny_corpus, photos):
    explainer = af.Explainer(af.SAT.for_corpus(tiny_corpus, False, profile=small), tiny_profile)
    captions = ["The dog looks calm.", "A boat!", "the sky looks dark next to the road"]
    for beta, column in [(0, "log_speaker"), (1, "log_listener")]:
        ranked = explainer.rank(photos[0], captions, beta=beta)
        assert ranked[column].is_monotonic_decreasing and np.exp(
            ranked["log_listener"]
        ).sum() == pytest.approx(1)
        assert af.rerank(ranked, beta)["caption"].item() == ranked["caption"].iloc[0]
    assert explainer.explain(photos[0])[0].emotion == ""
    with pytest.raises(af.AffectionError, match="not grounded"):
        explainer.explain(photos[0], "awe")


def test_listeners_and_image_classifiers_take_paths(small, tiny_corpus, photos):
    for listener in (af.CLIP(small.clip), af.Listener.for_corpus(tiny_corpus, profile=small)):
        one, many = listener.choose("A Dog!", photos), listener.choose(["a sky", "A Dog!"], photos)
        assert list(one) == photos and one.iloc[0].sum() == pytest.approx(1)
        assert one.iloc[0].tolist() == pytest.approx(many.iloc[1].tolist(), abs=1e-4)
    classifier = af.ImageClassifier.for_corpus(tiny_corpus, profile=small)
    by_key = classifier.predict(tiny_corpus.photos.index[:3], tiny_corpus)
    assert (
        np.allclose(classifier.predict(photos), by_key) and len(classifier.predict(photos[0])) == 1
    )


def test_a_metric_is_a_function_and_table_1_takes_raw_text():
    def length(caption, references):
        return len(caption.split()) / len(references[0].split())

    table = af.score({"1": "A dog!"}, {"1": ["a dog runs"]}, metrics=["BLEU", length])
    assert table.loc["length", ["value", "n"]].tolist() == pytest.approx([2 / 3, 1])
    assert table.at["BLEU-1", "value"] == pytest.approx(100 * np.exp(1 - 3 / 2))
    with pytest.raises(af.AffectionError, match=r"gave None for 1\. Return a number"):
        af.score({"1": "a"}, {"1": ["a"]}, metrics=lambda *_: None)
    counts = af.table_1(["The calm lake.", "I love this old dog!"])["value"]
    assert counts[["words", "nouns", "pronouns"]].tolist() == [4, 1, pytest.approx(0.5, abs=0.5)]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (
            lambda corpus, small: af.SAT.for_corpus(corpus, profile=small, dropuot=0.1),
            "sat.dropout",
        ),
        (
            lambda corpus, small: af.SAT.for_corpus(corpus, profile=small, encoder="dino"),
            "No encoder",
        ),
        (lambda c, small: af.train(af.SAT.for_corpus(c, profile=small), c, epoch=1), "has epochs"),
        (
            lambda c, small: af.train(af.SAT.for_corpus(c, profile=small), c.text),
            "needs the photos",
        ),
    ],
)
def test_a_mistake_names_its_remedy(mistake, message, small, tiny_corpus):
    with pytest.raises(af.AffectionError, match=message):
        mistake(tiny_corpus, small)


def test_the_manuals_examples_run_in_an_empty_folder(project, monkeypatch, tiny_settings):
    page = (Path(__file__).parent.parent / "docs/python.md").read_text()
    monkeypatch.chdir(project)
    few = limit_training_photos(af.load_corpus(), 40, 0)  # the encoder is slow on one core
    monkeypatch.setattr("affection_lib.data.corpus.load_corpus", lambda: few)
    for name, photo in {"beach": "river_weir", "dog": "old_dog_looking_up"}.items():
        shutil.copy(SAMPLE / f"images/{photo}.jpg", f"{name}.jpg")
    examples = re.findall(r"```python\n(.*?)```", page.partition("## In a run")[0], re.DOTALL)
    names, auto = (
        {"__name__": "__main__"},
        tiny_settings.hardware.model_copy(update={"precision": "auto"}),
    )
    try:
        with hardware.using(auto):
            exec("\n".join(examples), names)
    except MissingModel as error:
        pytest.skip(str(error))
    assert len(examples) >= 4 and names["log"]["val"].iloc[-1] < np.log(
        len(names["speaker"].vocabulary)
    )
