"""How soon each command answers `--help`, beside what importing torch first would cost."""

import subprocess
import sys

from typer.main import get_group

from affection_lib.cli import app
from benchmarks.bench import Bench, Rates


def startup(bench: Bench) -> Rates:
    def seconds(*arguments: str) -> float:
        command = [sys.executable, *arguments]
        return bench.timed(lambda: subprocess.run(command, check=True, capture_output=True))[1]

    commands = [[], *([name] for name in get_group(app).commands)]
    times = {
        " ".join(["affection", *words]): min(
            seconds("-m", "affection_lib", *words, "--help") for _ in range(bench.scaled(3, 1))
        )
        for words in commands[: bench.scaled(100)]
    }
    slowest = max(times, key=times.__getitem__)
    note = f"slowest: `{slowest} --help`, {times[slowest]:.2f} s"
    return Rates(1 / times[slowest], 1 / seconds("-c", "import torch"), "starts/s", note)
