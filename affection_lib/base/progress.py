"""Long work: its batches, its cores, and its progress.

A live notebook gets bars and curves. Everything else gets plain lines, since bars flood logs.
"""

import io
import os
import sys
import time
from collections.abc import Iterable, Iterator, Sequence, Sized
from pathlib import Path
from typing import Any

from joblib import cpu_count

SECONDS_BETWEEN_LINES = 15
SECONDS_BETWEEN_PICTURES = 2


def shell() -> Any:
    """IPython's, if this process has one."""
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def is_live() -> bool:
    """Whether a person is at a notebook. Under papermill a cell may not ask for input."""
    request = getattr(shell(), "parent_header", None) or {}
    return bool(request.get("content", {}).get("allow_stdin"))


def say(message: str) -> None:
    """Jupyter shows standard error in a red box, so there it is for errors alone."""
    print(message, file=sys.stdout if is_live() else sys.stderr, flush=True)


def track[T](
    items: Iterable[T], what: str, total: int | None = None, earlier: int = 0
) -> Iterator[T]:
    """Yield the items, showing now and then how far the work has come. Quick work is silent.

    `earlier` counts those of the `total` that an interrupted run has already done.
    """
    total = len(items) if isinstance(items, Sized) else total
    return (_with_bar if is_live() else _with_lines)(items, what, total, earlier)


def _with_lines[T](items: Iterable[T], what: str, total: int | None, earlier: int) -> Iterator[T]:
    start = last = time.monotonic()
    for done, item in enumerate(items, earlier + 1):
        yield item
        now = time.monotonic()
        if total and done < total and now - last > SECONDS_BETWEEN_LINES:
            left = (now - start) * (total - done) / (done - earlier)
            say(f"{what}: {done / total:.0%}, {left:.0f} s left")
            last = now


def _with_bar[T](items: Iterable[T], what: str, total: int | None, earlier: int) -> Iterator[T]:
    from tqdm.notebook import tqdm

    with tqdm(desc=what, total=total, initial=earlier, leave=False, delay=1) as bar:
        try:
            for item in items:
                yield item
                bar.update()
        finally:
            bar.total = bar.n  # or a bar that is left early would stay behind, in red


def in_batches[T](items: Sequence[T], size: int, what: str) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in track(range(0, len(items), size), what))


class Curve:
    """A training as it goes: one picture that is redrawn, or else a line for each epoch."""

    def __init__(self, name: str, history: list[dict[str, float]]) -> None:
        self.name, self.history = name, history  # which grows
        self._under_way: list[tuple[float, float]] = []
        self._picture: Any = None
        self._drawn = -float("inf")

    @property
    def is_due(self) -> bool:
        return is_live() and time.monotonic() - self._drawn > SECONDS_BETWEEN_PICTURES

    def add(self, epochs: float, mean: float) -> None:
        """The mean so far of an epoch that is under way."""
        self._under_way.append((epochs, mean))
        self._draw()

    def end_epoch(self) -> None:
        self._under_way.clear()
        if not is_live():
            say(self._line(self.history[-1]))
        elif self.is_due:
            self._draw()

    def close(self) -> None:
        """The picture gives way to a line, since the log is there to be plotted."""
        if self._picture and self.history:
            self._picture.update({"text/plain": self._line(self.history[-1])}, raw=True)

    def _line(self, row: dict[str, float]) -> str:
        losses = f"train {row['train']:.3f}, val {row['val']:.3f}"
        return f"{self.name}, epoch {row['epoch']}: {losses} ({row['seconds']} s)"

    def _draw(self) -> None:
        from IPython.display import Image, display
        from matplotlib.figure import Figure

        figure = Figure(figsize=(6, 2.2), layout="constrained")
        axes = figure.subplots()
        for split, more in {"train": self._under_way, "val": []}.items():
            points = [(row["epoch"], row[split]) for row in self.history] + more
            axes.plot([x for x, _ in points], [y for _, y in points], ".-", label=split)
        axes.set(title=self.name, xlabel="Epoch")
        axes.legend()
        figure.savefig(file := io.BytesIO(), format="png", dpi=90)
        if self._picture:
            self._picture.update(Image(file.getvalue()))
        else:
            self._picture = display(Image(file.getvalue()), display_id=True)
        self._drawn = time.monotonic()


class Board:
    """A training's losses and learning rates in TensorBoard's format; without a folder, nothing."""

    def __init__(self, folder: Path | None, done: int) -> None:
        """What an interrupted training wrote after its `done` steps is hidden."""
        self._writer: Any = None
        if folder:
            from torch.utils.tensorboard import SummaryWriter

            self._writer = SummaryWriter(folder, purge_step=done + 1)

    def add(self, step: int, losses: dict[str, float], rates: list[float]) -> None:
        if self._writer:
            for name, loss in losses.items():
                self._writer.add_scalar(f"loss/{name}", loss, step)
            for number, rate in enumerate(rates):
                self._writer.add_scalar(f"learning_rate/{number}", rate, step)
            self._writer.flush()

    def close(self) -> None:
        if self._writer:
            self._writer.close()


def cores() -> int:
    """The cores of this job, not of the machine: by affinity, container quota and Slurm."""
    return min(cpu_count(), int(os.environ.get("SLURM_CPUS_PER_TASK") or cpu_count()))
