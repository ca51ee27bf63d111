"""Faults that are found early: a full disk, a wrong or missing model."""

import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest
from warm import SMALL, build

from affection_lib.base.errors import AffectionError
from affection_lib.profiles import load_settings
from affection_lib.results import Run
from affection_lib.results.preflight import check_source, fetch_models


def test_a_cache_that_the_disk_cannot_hold_is_not_begun(tiny_profile, project, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=400_000))
    run = Run(tiny_profile, SMALL)
    with pytest.raises(AffectionError, match=r"A cache of photos needs .* Make room"):
        build("sat", run.settings, run.corpus).examples(run.corpus, "train", run.cache)
    assert not list(run.cache.glob("*.npy"))


@pytest.mark.parametrize(
    ("name", "problem"),
    [("resnet43.a1_in1k", "Did you mean resnet"), ("bert", "not an image model")],
)
def test_check_notices_a_name_that_is_no_encoder(name, problem, tiny_profile, tiny_models):
    name = tiny_models / name if name == "bert" else name
    (found,) = check_source(str(tiny_profile), overrides=[f"sat.encoder.name={name}"]).problems
    assert found.startswith("sat.encoder.name: ") and problem in found


@pytest.fixture
def offline(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


def test_fetch_lists_the_models_that_are_enabled(tiny_profile, tiny_models, offline):
    def fetched(*changes):
        names = fetch_models(load_settings(tiny_profile, [*SMALL, *changes]))
        return {name.rpartition("/")[2] for name in names} - {"test_resnet", "bert", "clip"}

    assert fetched("grit.features=grid", "hardware.device=cuda") == {
        "swin",
        "deformable_detr",
        "vlm",
    }
    assert fetched("grit.features=grid", "grit.ablation=false", "vlm.enabled=false") == {"swin"}
    assert fetched("grit.enabled=false", "vlm.enabled=false") == set()


@pytest.mark.parametrize(
    ("setting", "folder"),
    [
        ("classifiers.bert.name=", "bert"),
        ("clip.model=local-dir:", "clip"),
        ("grit.grid.name=", "swin"),
        ("grit.regions.name=", "detr"),
        ("vlm.name=", "vlm"),
        ("sat.encoder.pretrained=true", None),
    ],
)
def test_missing_weights_name_the_command_that_fetches_them(
    setting, folder, tiny_profile, tiny_models, tmp_path, offline, monkeypatch
):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    if folder:
        weights = shutil.ignore_patterns("*.safetensors")
        setting += str(shutil.copytree(tiny_models / folder, tmp_path / folder, ignore=weights))
    with pytest.raises(AffectionError, match="affection fetch"):
        fetch_models(load_settings(tiny_profile, [*SMALL, setting]))
