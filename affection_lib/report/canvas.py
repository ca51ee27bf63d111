"""What every figure is drawn on: a matplotlib figure that knows what its caption must say.

Figures are made without pyplot, so a notebook shows one only when a cell returns it. Colours are
Okabe and Ito's, which stay distinct under colour blindness; lines also differ in their markers.
"""

import io
from base64 import b64encode
from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any

import numpy as np
from matplotlib import rc_context, rcParams, rcParamsDefault
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.rcsetup import cycler
from matplotlib.textpath import text_to_path
from matplotlib.transforms import Bbox
from PIL import Image

from affection_lib.base.errors import AffectionError
from affection_lib.data.emotions import POLARITY
from affection_lib.report.names import corpus_line
from affection_lib.results import Run

BLUE, ORANGE, GREEN, RED, PURPLE = "#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7"
GREY = "#666666"
PAGE, COLUMN, MARGIN = 6.875, 3.25, 0.06  # inches; the first two are CVPR's
SMALL, LEADING = 6.0, 1.3
DPI = 200
MAX_PNG_BYTES = 700_000

Size = float | tuple[float, float] | None  # in inches: a width, or a width and a height

STYLE: dict[Any, Any] = {
    "font.size": 8,
    "text.hinting": "no_hinting",  # so that text is as wide as it measures, at any resolution
    "axes.prop_cycle": cycler(color=[BLUE, ORANGE, GREEN, RED, PURPLE]),
    "axes.titlesize": "medium",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.6,
    "axes.axisbelow": True,
    "grid.color": "#E6E6E6",
    "grid.linewidth": 0.6,
    "xtick.labelsize": "small",
    "ytick.labelsize": "small",
    "xtick.major.width": 0.6,
    "ytick.major.width": 0.6,
    "legend.frameon": False,
    "legend.fontsize": "small",
    "lines.linewidth": 1.3,
    "lines.markersize": 4,
}
REQUIRED: dict[Any, Any] = {
    "text.parse_math": False,  # a caption may hold dollar signs
    "text.usetex": False,
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "ps.fonttype": 42,
}


def styled[**P, T](draw: Callable[P, T]) -> Callable[P, T]:
    """Draw in our style wherever the user's `rcParams` are still matplotlib's own."""

    @wraps(draw)
    def in_style(*args: P.args, **kwargs: P.kwargs) -> T:
        unset = {key: value for key, value in STYLE.items() if _is_unset(key)}
        with rc_context(unset | REQUIRED):
            return draw(*args, **kwargs)

    return in_style


def _is_unset(key: Any) -> bool:
    return bool(rcParams[key] == rcParamsDefault[key])


def inches(size: Size) -> tuple[float, float | None]:
    """The width that is asked for, here or else in `rcParams`, and any height."""
    if size is None:
        size = PAGE if _is_unset("figure.figsize") else tuple(rcParams["figure.figsize"])
    return (size, None) if isinstance(size, int | float) else size


def fitting(size: Size, width: float) -> int:
    """How many panels of about this width fit side by side."""
    return max(1, round(inches(size)[0] / width))


class Drawing:
    """A figure with the `footer` that names its corpus, which its files carry below it."""

    def __init__(self, figure: Figure, footer: str) -> None:
        if not isinstance(figure, Figure):
            raise AffectionError(f"A figure's function gave {figure!r:.60}. Return a Figure.")
        self.figure, self.footer = figure, footer

    def png(self, dpi: int = DPI) -> bytes:
        """Lossless, unless photos make that too large: then with fewer levels of each colour."""
        unpacked = self._render("png", self.footer, dpi=dpi, pil_kwargs={"compress_level": 0})
        image = Image.open(unpacked).convert("RGB")
        for levels in (256, 64, 40, 32, 24, 16):
            step = 255 / (levels - 1)
            nearest = [round(round(value / step) * step) for value in range(256)]
            image.point(3 * nearest).save(file := io.BytesIO(), "png", dpi=(dpi, dpi))
            if file.tell() <= MAX_PNG_BYTES:
                break
        return file.getvalue()

    def pdf(self, footer: bool = True) -> bytes:
        undated = {"CreationDate": None}
        return self._render("pdf", self.footer * footer, dpi=300, metadata=undated).getvalue()

    def _ipython_display_(self) -> None:
        from IPython import display

        display.display(
            {"image/png": b64encode(self.png(130)).decode(), "text/plain": self.footer}, raw=True
        )

    @styled
    def _render(self, kind: str, footer: str, **options: Any) -> io.BytesIO:
        figure, is_ours = self.figure, isinstance(self.figure, Canvas)
        width, height = figure.get_size_inches()
        lines = wrap(footer, width - 2 * MARGIN, SMALL, most=40)
        corner, look = (MARGIN / width, -MARGIN / height), {"size": SMALL, "color": GREY}
        text = figure.text(*corner, "\n".join(lines), look, va="top")
        bottom = -(len(lines) * line_height(SMALL) + 2 * MARGIN) if lines else 0
        page = Bbox.from_extents(0, bottom, width, height) if is_ours else "tight"
        figure.savefig(file := io.BytesIO(), format=kind, bbox_inches=page, **options)
        text.remove()
        return file


class Canvas(Figure):
    """A figure that keeps the style it was drawn in. `height` serves unless `size` has one.

    Its `footer` is its `note`, and then its `source` or the corpus of the `run`.
    """

    def __init__(
        self,
        run: Run | None,
        size: Size,
        height: float,
        note: str = "",
        source: str | None = None,
        layout: Any = "constrained",
    ) -> None:
        width, asked = inches(size)
        super().__init__(figsize=(width, asked or height), layout=layout)
        self.footer = f"{note} {source or (corpus_line(run) if run else '')}".strip()
        self.style = {key: rcParams[key] for key in STYLE | REQUIRED}

    def write(
        self,
        left: float,
        top: float,
        line: str,
        size: float,
        colour: Any = None,
        bold: bool = False,
    ) -> None:
        """Put one line of text at a place given in inches from the top left corner."""
        baseline = 1 - (top + size / 72) / self.get_figheight()
        look = {"size": size, "color": colour or rcParams["text.color"]}
        look["weight"] = "bold" if bold else "normal"
        self.text(left / self.get_figwidth(), baseline, line, look)

    def savefig(self, *args: Any, **kwargs: Any) -> None:
        for axes in self.axes:  # each layout starts afresh, so that it gives the same bytes
            if place := axes.get_in_layout() and axes.get_subplotspec():
                axes.set_subplotspec(place)
        with rc_context(self.style):  # ticks and fonts are made only now
            super().savefig(*args, **kwargs)

    def _ipython_display_(self) -> None:
        Drawing(self, self.footer)._ipython_display_()


def emotion_colour(label: str) -> str:
    return {"negative": RED, "neither": GREY}.get(POLARITY.get(label, label), BLUE)


def line_height(size: float) -> float:
    return LEADING * size / 72


def text_width(text: str, size: float, bold: bool = False) -> float:
    """In inches, in the current font."""
    return _width(text, size, bold, (*rcParams["font.family"], *rcParams["font.sans-serif"]))


@lru_cache(maxsize=4096)
def _width(text: str, size: float, bold: bool, _fonts: tuple[str, ...]) -> float:
    """It is measured between two bars, so that spaces at its ends count too."""
    font = FontProperties(weight="bold" if bold else "normal", size=size)
    between, bars = (
        text_to_path.get_text_width_height_descent(measured, font, ismath=False)[0]
        for measured in (f"|{text}|", "||")
    )
    return (between - bars) / 72


def wrap(text: str, width: float, size: float, bold: bool = False, most: int = 12) -> list[str]:
    """Break text into at `most` so many lines of `width` inches; an ellipsis marks a cut."""
    rest = " ".join("".join(c if c.isprintable() else " " for c in text).split())
    lines: list[str] = []
    while rest and len(lines) < most:
        ends = np.cumsum([text_width(character, size, bold) for character in rest[:500]])
        fits = max(1, int(np.searchsorted(ends, width, side="right")))
        space = rest.rfind(" ", 0, fits + 1)
        cut = space if fits < len(rest) and space > 0 else fits
        lines.append(rest[:cut])
        rest = rest[cut:].lstrip()
    return [*lines[:-1], lines[-1][:-2] + "…"] if rest else lines
