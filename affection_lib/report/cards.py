"""Example photos with their sentences: the user's choice or a seeded draw, never the best ones."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, islice
from typing import Literal, Self

import numpy as np
import pandas as pd
from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle
from PIL import Image, ImageOps

from affection_lib.base.errors import AffectionError, some
from affection_lib.data.corpus import SAMPLE, without_people
from affection_lib.data.images import open_photo
from affection_lib.report.canvas import (
    GREY,
    MARGIN,
    Canvas,
    Size,
    fitting,
    inches,
    line_height,
    text_width,
    wrap,
)
from affection_lib.results import Run

TEXT, CREDIT = 0.875, 0.5625  # of the font size
GAP = 0.12  # inches between cards
PIXELS_PER_INCH = 300
PAD, DARKEST = 0.012, 0.6  # of a shade: inches around its word, and an opacity that text shows on

Example = Literal["figure_4", "figure_5", "figure_6", "attention"]
MAX_NAMED = 24
DRAWN = "Test photos drawn at random (seed {}), avoiding people"


@dataclass(frozen=True)
class Passage:
    heading: str
    text: str
    colour: str
    shades: tuple[float, ...] = ()  # how much of the colour lies behind each word, from 0 to 1


class PhotoGone(AffectionError):
    """A figure needs a photo that is neither where it lay nor where the profile says."""


@dataclass(frozen=True)
class Album:
    """The photos that cards draw on, if they are not the corpus's, and a line that names them."""

    photos: pd.DataFrame
    bundled: bool
    source: str | None = None

    @classmethod
    def of(cls, run: Run) -> Self:
        return cls(run.photos, run.about["bundled"])

    def load(self, run: Run, key: str) -> Image.Image:
        if not (path := run.find_photo(self.photos.loc[key])):
            raise PhotoGone(
                f"The photo {key} has moved or changed. Name its folder in the profile, and run "
                "`affection figures` again."
            )
        return open_photo(path, thumbnail=1200)

    def credit(self, key: str) -> str:
        """Author and licence of a bundled photo; for any other, its name."""
        if not self.bundled:
            return key
        name = str(self.photos.at[key, "image_name"])
        return f"{name}: {_credits()[name]}"


@dataclass(frozen=True)
class Card:
    photo: str  # the corpus's key
    passages: list[Passage]


@dataclass(frozen=True)
class _Line:
    text: str
    size: float
    colour: str | None = None
    bold: bool = False
    shades: tuple[tuple[str, float], ...] = ()  # a colour and its strength, for each word


def draw_cards(
    run: Run,
    size: Size,
    cards: Sequence[Card],
    note: str,
    stress: re.Pattern | None = None,
    album: Album | None = None,
) -> Canvas:
    """Cards row by row. Words that match `stress` are bold; the pattern has one group.

    The height follows from the sentences, so only the width of `size` counts.
    """
    page = inches(size)[0]
    columns = fitting(size, 1.4 if len(cards) in (5, 9, 10) else 1.7)
    width = (page - 2 * MARGIN - (columns - 1) * GAP) / columns
    album = album or Album.of(run)
    has_photos = (album.photos["path"] != "").any()
    photo_height = 0.7 * width if has_photos else 0
    rows = [cards[start : start + columns] for start in range(0, len(cards), columns)]
    texts = [_align([_blocks(album, card, width, stress) for card in row]) for row in rows]
    heights = [photo_height + sum(line_height(line.size) for line in row[0]) + GAP for row in texts]
    figure = Canvas(run, page, sum(heights), note, album.source, layout="none")
    for row, row_texts, top in zip(rows, texts, accumulate(heights, initial=MARGIN), strict=False):
        for column, (card, lines) in enumerate(zip(row, row_texts, strict=True)):
            left = MARGIN + column * (width + GAP)
            if has_photos:
                pixels = (round(PIXELS_PER_INCH * width), round(PIXELS_PER_INCH * photo_height))
                photo = ImageOps.fit(album.load(run, card.photo), pixels, centering=(0.5, 0.35))
                frame(figure, left, top, width, photo_height).imshow(photo, aspect="auto")
            y = top + photo_height + 0.02
            for line in lines:
                _write(figure, left, y, line, stress)
                y += line_height(line.size)
    return figure


def frame(figure: Canvas, left: float, top: float, width: float, height: float) -> Axes:
    """Bare axes at a place given in inches from the top left corner."""
    across, down = figure.get_size_inches()
    axes = figure.add_axes(
        (left / across, 1 - (top + height) / down, width / across, height / down)
    )
    axes.set_axis_off()
    return axes


def points(share: float) -> float:
    return share * rcParams["font.size"]


def credit(run: Run, key: str) -> str:
    return Album.of(run).credit(key)


@cache
def _credits() -> dict[str, str]:
    table = pd.read_csv(SAMPLE / "credits.csv", index_col="image_name", keep_default_na=False)
    authors = table["author"].str.replace(r" \(\S+/\S+\)", "", regex=True)  # drop profile links
    return (authors + ", " + table["licence"]).to_dict()


def _blocks(album: Album, card: Card, width: float, stress: re.Pattern | None) -> list[list[_Line]]:
    text, small = points(TEXT), points(CREDIT)
    credits = wrap(album.credit(card.photo), width, small, most=4)
    blocks = [[_Line(line, small, GREY) for line in credits]]
    for passage in card.passages:
        heading = wrap(passage.heading, width, text, bold=True, most=2)
        body = wrap(passage.text, width - (0.08 if stress else 0), text)  # bold is wider
        shades = ((passage.colour, shade) for shade in passage.shades)
        blocks.append(
            [_Line("", 2), *(_Line(line, text, passage.colour, bold=True) for line in heading)]
            + [_Line(line, text, shades=tuple(islice(shades, len(line.split())))) for line in body]
        )
    return blocks


def _align(cards: list[list[list[_Line]]]) -> list[list[_Line]]:
    """Each card's lines, padded so that the passages of one row start level with each other."""
    aligned: list[list[_Line]] = [[] for _ in cards]
    for place in range(max(map(len, cards))):
        blocks = [card[place] if place < len(card) else [] for card in cards]
        longest = max(blocks, key=len)
        for lines, block in zip(aligned, blocks, strict=True):
            lines += block + [_Line("", line.size) for line in longest[len(block) :]]
    return aligned


def _write(figure: Canvas, left: float, top: float, line: _Line, stress: re.Pattern | None) -> None:
    for word, (colour, shade) in zip(re.finditer(r"\S+", line.text), line.shades, strict=False):
        start, end = (left + text_width(line.text[:at], line.size) for at in word.span())
        across, down = figure.get_size_inches()  # shares of these move with the footer; inches stay
        corner = (start - PAD) / across, 1 - (top + 0.02) / down
        size = (end - start + 2 * PAD) / across, -line.size / 66 / down
        patch = Rectangle(corner, *size, color=colour, alpha=DARKEST * shade, linewidth=0)
        figure.add_artist(patch)
    is_body = line.colour is None
    for number, piece in enumerate(stress.split(line.text) if stress and is_body else [line.text]):
        bold = line.bold or number % 2 == 1
        if piece:
            figure.write(left, top, piece, line.size, line.colour, bold)
        left += text_width(piece, line.size, bold)


def shuffled(run: Run, rows: pd.DataFrame, photos: pd.DataFrame | None = None) -> pd.DataFrame:
    """The rows without people, in an order that depends only on their index and on figures.seed."""
    rows = without_people(rows, run.photos if photos is None else photos)
    order = np.random.default_rng(run.settings.figures.seed).permutation(len(rows))
    return rows.sort_index().iloc[order]


def in_turn(rows: pd.DataFrame, column: str) -> pd.DataFrame:
    """The first row of each value of a column, then the second of each, and so on."""
    return rows.iloc[np.argsort(rows.groupby(column).cumcount().to_numpy(), kind="stable")]


def choose(
    run: Run, figure: Example, drawn: pd.Index, valid: pd.Index, rule: str
) -> tuple[list[str], str]:
    """The photos to show and the sentence that says how they were picked."""
    names = run.settings.figures.photos.get(figure)
    if not names:
        return list(drawn), f"{DRAWN.format(run.settings.figures.seed)}{rule}."
    setting = f"figures.photos.{figure}"
    if len(names) > MAX_NAMED:
        raise AffectionError(f"{setting} names {len(names)} photos. Keep at most {MAX_NAMED}.")
    image_names = run.photos.loc[valid, "image_name"]
    keys = []
    for name in names:
        matches = [name] if name in valid else list(image_names.index[image_names == name])
        if not matches:
            raise AffectionError(
                f"{setting}: '{name}' is not a test photo. Choose from "
                f"{some(sorted(image_names), limit=50)}."
            )
        if len(matches) > 1:
            raise AffectionError(f"{setting}: '{name}' is ambiguous. Write one of {some(matches)}.")
        keys += matches
    return keys, "Test photos chosen by the user."
