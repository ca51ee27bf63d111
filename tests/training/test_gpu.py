"""What a GPU needs of a step. Tests that need one skip without it; the others stand in on a CPU."""

from contextlib import contextmanager

import numpy as np
import pandas as pd
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision.transforms.functional import normalize
from warm import KINDS, SMALL, build, uneven

from affection_lib.base import hardware
from affection_lib.models.base import predicting
from affection_lib.models.batches import standardise
from affection_lib.profiles import load_settings
from affection_lib.results import StageRun
from affection_lib.results.models import search_once
from affection_lib.training import fit
from affection_lib.training.learner import Learner, Position, load_checkpoint, save_checkpoint
from affection_lib.training.loop import optimise

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
OUR_OWN = [kind for kind in KINDS if kind != "vlm"]  # transformers checks its inputs on the host
WAITS = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "bincount", "_unique2"}


@contextmanager
def computing(profile, *changes):
    settings = load_settings(profile, [*SMALL, *changes])
    with hardware.using(settings.hardware):
        yield settings


def warmed_up(kind, settings, corpus, cache):
    """A learner after its first step, which may load and allocate, and the batches to come."""
    model = build(kind, settings, corpus)
    examples = model.examples(uneven(corpus), "train", cache)
    learner = Learner(model.train(), 5)
    learner.step(next(examples.batches(8)))
    return learner, examples.batches(8, np.random.default_rng(0))


class NoOperatorWaits(TorchDispatchMode):
    """Refuses the operators whose result or shape the host would have to wait for."""

    def __torch_dispatch__(self, operator, _, arguments=(), keywords=None):
        name = operator.overloadpacket.__name__
        indices = arguments[1] if name in ("index", "index_put", "index_put_") else ()
        assert not any(index is not None and index.dtype == torch.bool for index in indices)
        assert name not in WAITS or self.on_a_cpu_only, name
        return operator(*arguments, **keywords or {})

    on_a_cpu_only = False


class NoCopiesToTheHost(TorchFunctionMode):
    def __init__(self, operators):
        super().__init__()
        self.operators = operators

    def __torch_function__(self, function, _, arguments=(), keywords=None):
        assert function.__name__ not in ("tolist", "numpy", "cpu"), function.__name__
        self.operators.on_a_cpu_only = function.__name__ == "one_hot"  # it checks its range there
        return function(*arguments, **keywords or {})


@pytest.mark.parametrize("kind", OUR_OWN)
def test_a_step_reads_nothing_back(kind, tiny_profile, tiny_corpus, tmp_path):
    with computing(tiny_profile, "hardware.device=cpu") as settings:
        learner, batches = warmed_up(kind, settings, tiny_corpus, tmp_path)
        with NoOperatorWaits() as operators, NoCopiesToTheHost(operators):
            learner.step(next(batches))


def test_standardise_is_torchvisions_normalize():
    pixels, statistics = torch.randint(256, (2, 4, 5, 3)).byte(), ([0.1, 0.2, 0.3], [0.7, 0.5, 0.9])
    expected = normalize(pixels.permute(0, 3, 1, 2) / 255, *statistics)
    found = standardise(pixels.to(hardware.device()), *statistics).cpu()
    assert torch.allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize("kind", ["image", "sat", "grit"])
def test_fp16_learns_as_fp32_does(kind, tiny_profile, tiny_corpus):
    losses = []
    for precision in ("fp32", "fp16"):
        with computing(tiny_profile, f"hardware.precision={precision}") as settings:
            model = build(kind, settings, tiny_corpus)
            examples = model.examples(tiny_corpus, "val", None)
            losses.append([row["val"] for row in optimise(model, examples, examples, seed=0)])
    assert losses[1] == pytest.approx(losses[0], rel=0.02) and losses[1] != losses[0]


@needs_gpu
@pytest.mark.parametrize("precision", ["auto", "fp16", "fp32"])
@pytest.mark.parametrize("kind", KINDS)
def test_steps_never_wait_for_the_gpu(kind, precision, tiny_profile, tiny_corpus, tmp_path):
    with computing(tiny_profile, f"hardware.precision={precision}") as settings:
        learner, batches = warmed_up(kind, settings, tiny_corpus, tmp_path)
        torch.cuda.set_sync_debug_mode("error")  # for the thread that prepares batches too
        try:
            losses = [learner.step(batch).objective for batch in batches]
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert all(loss.is_cuda and loss.isfinite() for loss in losses)


@needs_gpu
@pytest.mark.parametrize("kind", KINDS)
def test_the_gpu_computes_the_cpus_loss(kind, tiny_profile, tiny_corpus):
    losses = []
    for chosen in ("{device: cpu}", "{device: cuda}", "{device: cuda, precision: auto}"):
        with computing(tiny_profile, f"hardware={chosen}") as settings:
            model = build(kind, settings, tiny_corpus)
            batch = next(model.examples(uneven(tiny_corpus), "train", None).batches(8))
            with predicting(model):
                losses.append(model.loss(batch).objective.item())
    assert losses[1] == pytest.approx(losses[0], rel=1e-3)
    assert losses[2] == pytest.approx(losses[0], rel=3e-2)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_checkpoint_repeats_the_steps_that_followed_it(
    precision, tiny_profile, tiny_corpus, tmp_path
):
    path, losses = tmp_path / "checkpoint", []
    with computing(tiny_profile, f"hardware.precision={precision}", "sat.dropout=0.5") as settings:
        for _ in range(2):
            learner, batches = warmed_up("sat", settings, tiny_corpus, tmp_path)
            if losses:
                learner.step(next(learner.model.examples(tiny_corpus, "val", tmp_path).batches(3)))
                load_checkpoint(path, learner)
            else:
                save_checkpoint(path, learner, Position({}), {})
            losses.append([learner.step(batch).objective.item() for batch in batches])
    assert losses[1] == pytest.approx(losses[0], rel=1e-4)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_train_and_decode_as_one_does(tiny_profile, project):
    results = []
    for count in (2, 1):
        changes = [*SMALL, "sat.dropout=0", f"hardware.processes={count}", f"name=with{count}"]
        run = StageRun("00_overview", tiny_profile, changes)
        with hardware.using(run.settings.hardware):
            speaker, emotions = (
                build("sat", run.settings, run.corpus),
                pd.Series("awe", run.photos.index),
            )
            log = fit(speaker, "sat", run)
            beams = search_once(speaker, run.corpus, emotions, run.settings.decoding, run.cache)
        results.append([*log["val"], *beams.query("rank == 0")["log_speaker"]])
    assert results[0] == pytest.approx(results[1], rel=1e-2)
