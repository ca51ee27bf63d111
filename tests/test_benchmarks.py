"""Every benchmark runs at toy size, which also compares its two sides' results. None is timed."""

import json

import pytest

from affection_lib.profiles import load_settings
from benchmarks import quality
from benchmarks.bench import Bench, agree
from benchmarks.rehearsal import rehearse
from benchmarks.rows import ROWS, as_markdown, run_rows


def test_every_row_runs_and_agrees_with_its_baseline(tiny_settings, tmp_path):
    recipe = tiny_settings.sat.training.model_copy(update={"batch_size": 2})
    sat = tiny_settings.sat.model_copy(update={"training": recipe})
    bench = Bench(tiny_settings.model_copy(update={"sat": sat}), tmp_path, 0.002, quick=True)
    names = [name for name in ROWS if name != "explain"]  # which needs the real models
    results = run_rows(bench, names, tmp_path / "benchmarks.json")
    assert json.loads((tmp_path / "benchmarks.json").read_text()) == results
    assert [row["name"] for row in results] == names
    assert all(row["ratio"] == row["ours"] / row["baseline"] > 0 for row in results)
    assert as_markdown(results).count("\n| ") == 1 + len(names)


def test_sides_that_disagree_stop_the_benchmark():
    with pytest.raises(AssertionError, match="BLEU"):
        agree("BLEU", [1.0, 2.0], [1.0, 2.2], 0.1)


def test_the_synthetic_release_passes_the_check_in_its_own_process():
    (result,) = rehearse(0.0005, ["check"], [])
    assert result["work"] == "263 explanations, 43 photos"
    assert result["peak GB"] > 0


def test_both_sides_of_the_convergence_check_learn(tiny_profile, project, monkeypatch, fp32):
    def untrained(profile, overrides):
        return load_settings(profile, [*overrides, "sat.encoder.pretrained=false"])

    monkeypatch.setattr(quality, "load_settings", untrained)
    quality.convergence(str(tiny_profile), photos=5, epochs=2, size=32, encoder="resnet10t")
    curves = json.loads((project / "runs" / "convergence.json").read_text())["curves"]
    assert curves["ours"][:2] == pytest.approx(curves["plain"], abs=0.05)
    assert curves["plain"][1] < curves["plain"][0]
