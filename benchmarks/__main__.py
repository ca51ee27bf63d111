"""`python -m benchmarks`, which `make bench` runs."""

import tempfile
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, BadParameter, Option

from affection_lib.profiles import load_settings
from affection_lib.results.stages import root
from benchmarks.bench import Bench
from benchmarks.random_weights import RESNETS, random_clip, random_grit_encoders
from benchmarks.rows import PRETRAINED_TOKENISERS, ROWS, as_markdown, run_rows

QUICK_SCALE = 0.25


def main(
    rows: Annotated[list[str] | None, Argument(help=f"Any of {', '.join(ROWS)}.")] = None,
    quick: Annotated[bool, Option(help="Smaller; random weights, no network, no Java.")] = False,
    scale: Annotated[float | None, Option(min=0, help="Of the work: 1, or 0.25 if quick.")] = None,
    cpu_time: Annotated[bool, Option(help="Time by CPU: for one core of a busy machine.")] = False,
    output: Path = root() / "runs" / "benchmarks.json",  # noqa: B008
    overrides: Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE")] = None,
) -> None:
    """Time each row beside its baseline, print a Markdown table and save it as JSON."""
    offered = [name for name in ROWS if not (quick and name in PRETRAINED_TOKENISERS)]
    if unknown := [name for name in rows or [] if name not in offered]:
        raise BadParameter(f"No row '{unknown[0]}'. Choose from: {', '.join(offered)}.")
    names = rows or offered
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        changes = _offline(folder, names) if quick else _like_the_sample()
        settings = load_settings("paper", [*changes, *(overrides or [])])
        bench = Bench(settings, folder, scale or (QUICK_SCALE if quick else 1), quick, cpu_time)
        print(as_markdown(run_rows(bench, names, output)))


def _offline(folder: Path, names: list[str]) -> list[str]:
    changes = list(RESNETS)
    if any(name.startswith(("clip", "table")) for name in names):
        changes += random_clip(folder / "clip")
    if any(name.startswith("grit") for name in names):
        changes += random_grit_encoders(folder)
    return changes


def _like_the_sample() -> list[str]:
    """The paper's models, but with the frozen ones that the sample has already downloaded."""
    sample = load_settings("sample")
    return [
        *RESNETS,
        "sat.encoder={name: resnet34.a1_in1k, pretrained: true}",
        f"grit.grid={sample.grit.grid.model_dump_json()}",
        f"grit.regions={sample.grit.regions.model_dump_json()}",
        f"vlm.name={sample.vlm.name}",
    ]


if __name__ == "__main__":
    typer.run(main)
