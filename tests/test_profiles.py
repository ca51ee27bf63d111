import time
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from affection_lib.base.errors import AffectionError
from affection_lib.profiles import load_settings


def test_a_profile_overrides_the_one_it_extends(tmp_path):
    path = tmp_path / "my run.yaml"
    path.write_text(
        "extends: paper\ndata: {annotations: data/a.csv}\nsat.training.learning_rate: 1e-3\n"
    )
    settings = load_settings(path, "pragmatics.beta=1 'pragmatics.prefix=a photo'")
    assert settings.name == "my run"
    assert settings.data.annotations == tmp_path / "data/a.csv"
    assert settings.sat.training.learning_rate == 0.001
    assert settings.sat.encoder == load_settings("paper").sat.encoder
    assert (settings.pragmatics.beta, settings.pragmatics.prefix) == (1, "a photo")


def test_the_paper_profile_has_the_papers_settings():
    paper = load_settings("paper")
    assert (paper.decoding.beam, paper.decoding.temperature, paper.pragmatics.beta) == (
        20,
        0.3,
        0.25,
    )
    assert paper.classifiers.image.encoder.name.startswith("resnet101")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "pragmatics: {betta: 0.5}",
            "pragmatics.betta: unknown setting. Did you mean pragmatics.beta",
        ),
        ("decoding: {beam: '20'}", "decoding.beam: Input should be a valid integer"),
        ("decoding: {beam: true}", "decoding.beam"),
        ("pragmatics: {beta: 2}", "less than or equal to 1"),
        ("data: {images: [3]}", "data.images: expected a path"),
        ("sat: {encoder: {trained_stages: 2}}", "the clip encoder is frozen"),
        ("name: ../sample", "name"),
        ("seed: 1\nseed: 2", "duplicate key"),
        ("seed: [1", "not valid YAML"),
        ("- seed", "not a profile"),
        ("extends: mine.yaml", "extends itself"),
        ("pragmatics: {betta: }", "unknown setting"),
        ("seed: 2024-13-45", "not valid YAML"),
        ("seed: !!int ", "not valid YAML"),
        ("seed: !!python/object/apply:os.getpid []", "not valid YAML"),
    ],
)
def test_a_bad_profile_is_named_with_its_fault(text, message, tmp_path):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(AffectionError, match=r"mine\.yaml") as error:
        load_settings(tmp_path / "mine.yaml")
    assert message in str(error.value)


@pytest.mark.parametrize(
    "change",
    [
        *("data.annotations=gated.csv", "data.images=gated", "comparisons.artemis=gated.csv"),
        *("senticap.dataset=theirs.json", "senticap.pairs.corpus=[a.json]"),
    ],
)
def test_only_the_bundled_corpus_runs_under_the_name_sample(change, tmp_path):
    (tmp_path / "Sample.yaml").write_text("")
    assert load_settings("sample", [change]).name == "sample-custom"
    assert load_settings("paper", [change, "name=sample"]).name == "sample-custom"
    assert load_settings(tmp_path / "Sample.yaml", [change]).name == "sample-custom"
    assert load_settings("sample", ["seed=1"]).name == "sample"


def test_text_stays_as_it_was_written_and_labels_are_spelled_as_the_corpus_does(tmp_path):
    (tmp_path / "mine.yaml").write_text(
        "name: 007\nseed: 007\ndata:\n  images: {007: 2014, v1.0: ~x}\n"
        "figures: {word: no, photos: {figure_4: [007, 1e5, 2024-01-02]}}\n"
        "steering: {emotions: [Something-Else, 1]}\ncomparisons:\n  # coco: later\n"
    )
    read = load_settings(
        tmp_path / "mine.yaml", "figures.photos.figure_5=[0.10] decoding.emotion=AWE"
    )
    assert (read.name, read.seed, read.figures.word) == ("007", 7, "no")
    assert read.data.images == {"007": tmp_path / "2014", "v1.0": tmp_path / "~x"}
    assert read.figures.photos == {"figure_4": ["007", "1e5", "2024-01-02"], "figure_5": ["0.10"]}
    assert (read.steering.emotions, read.decoding.emotion) == (["something else", "1"], "awe")
    assert read.comparisons == load_settings("sample").comparisons


def bomb(opening, closing):
    levels = (f"k{n + 1}: &k{n + 1} {opening}{f'*k{n},' * 9}{closing}" for n in range(12))
    return "\n".join(["k0: &k0 {a: b}", *levels])


@pytest.mark.parametrize(
    "text",
    [
        bomb("[", "]"),
        bomb("{<<: [", "]}"),
        "a: &a {a: *a}",
        "[" * 5000,
        "a." * 400 + "a: 1",
        "#" * 200_000,
    ],
    ids=["aliases", "merges", "cycle", "depth", "dots", "size"],
)
def test_a_profile_past_the_limits_is_refused_quickly(text, tmp_path):
    (tmp_path / "mine.yaml").write_text(text)
    started = time.process_time()
    with pytest.raises(AffectionError, match=r"mine\.yaml is over the limit"):
        load_settings(tmp_path / "mine.yaml")
    assert time.process_time() - started < 3


KEYS = ["name", "seed", "extends", "data", "data.images", "data.images.a", "figures.photos", "."]
PIECES = [
    *"[]{}:,'?~=.-\n",
    "007",
    "null",
    "&a ",
    "*a",
    "<<",
    '"\\0"',
    '"\\ud800"',
    ": ",
    "  ",
    "x" * 300,
]
PIECES += [f"!!{tag} " for tag in ("int", "set", "binary", "bool", "omap", "timestamp", "str")]


@settings(max_examples=40)
@given(st.sampled_from(KEYS), st.lists(st.sampled_from(PIECES + KEYS), max_size=5).map("".join))
def test_any_profile_or_override_is_read_or_refused(tmp_path_factory, key, value):
    path = tmp_path_factory.getbasetemp() / "any.yaml"
    path.write_text(f"extends: paper\n{key}: {value}" if key != "extends" else f"{key}: {value}")
    for arguments in ([path], ["paper", f"{key}={value}"]):
        with suppress(AffectionError):
            assert load_settings(*arguments).name
