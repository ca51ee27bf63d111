"""One table in four forms: CSV for programs, and Markdown, LaTeX and HTML for readers.

Labels and names come from users' files, so each form escapes what it would otherwise act on.
"""

import re
import textwrap
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from html import escape
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd

from affection_lib.analysis.intervals import brackets, split_note
from affection_lib.data.tables import to_csv
from affection_lib.report.names import CORPORA, corpus_line, published, published_claims
from affection_lib.results import Run

ROWS_PER_PAGE = 48
ROWS_IN_SIGHT = 10  # in HTML, a block that follows so many gets the header again
_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[]*"}  # after \\ they would be options
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
    | {"↑": r"$\uparrow$", "↓": r"$\downarrow$", "β": r"$\beta$", "—": "---"}
    | {"`": r"\textasciigrave{}", '"': r'\texttt{"}'}
)
# What pdfLaTeX's default fonts lack. It would stop there, so it gets the character's number.
_FOREIGN = re.compile(r"[^ -~¡£§©°±¿À-ÏÑ-Ýß-ïñ-ýÿĆćČčĚěĞğİıŁłŃńŇňŐőŒœŘřŚśŞşŠšŮůŰűŹ-ž–‘’“”…]")  # noqa: RUF001

NUMBERED = re.compile(r"^(Table|Figure) \d\. ")
COMMAND = re.compile(r"\b(affection (run|fetch|figures|check|score|study)|pip install)\b")

PUBLISHED = "Published, not measured here"
INTERVALS = "Brackets hold 95% intervals."
NUMBERS = ["value", "low", "high", "n"]


@dataclass(frozen=True)
class Cell:
    value: str
    interval: str = ""  # in smaller print
    best: bool = False


Blocks = dict[str, list[tuple[str, list[Cell]]]]  # under each heading, rows of label and cells


@dataclass(frozen=True, eq=False)
class Table:
    title: str
    data: pd.DataFrame  # for the CSV: a row per number
    header: list[str]
    blocks: Blocks
    notes: list[str]
    apart: bool = False  # whether each block stands alone, with only the columns that it fills

    def files(self, name: str) -> dict[str, str]:
        forms = {"csv": self.csv(), "md": self.markdown(), "tex": self.latex(name)}
        return {f"{name}.{suffix}": text for suffix, text in forms.items()}

    def csv(self) -> str:
        return to_csv(self.data)

    def markdown(self) -> str:
        def row(cells: list[str]) -> str:
            return f"| {' | '.join(cells)} |"

        paragraphs = [f"**{markdown_text(self.title)}**"]
        for header, blocks in self._parts():
            columns = len(header) - 1
            lines = [row([*map(markdown_text, header)]), row([":--", *["--:"] * columns])]
            for heading, rows in blocks.items():
                lines.append(row([f"**{markdown_text(heading)}**", *[""] * columns]))
                for label, cells in rows:
                    texts = [f"{markdown_text(c.value)} {c.interval}".strip() for c in cells]
                    lines.append(row([markdown_text(label), *texts]))
            paragraphs.append("\n".join(lines))
        return "\n\n".join([*paragraphs, *map(markdown_text, self.notes)]) + "\n"

    def latex(self, name: str = "table") -> str:
        """A float, or one per part or page of blocks, that needs only the booktabs package."""

        def row(cells: list[str]) -> str:
            return " & ".join(cells) + r" \\"

        def heading_cell(text: str) -> str:
            lines = map(_latex, textwrap.wrap(text, 13, break_long_words=False))
            return r"\shortstack[r]{" + r"\\".join(lines) + "}"

        def body_cell(cell: Cell) -> str:
            value = rf"\textbf{{{_latex(cell.value)}}}" if cell.best else _latex(cell.value)
            return value + (
                rf" {{\tiny {cell.interval.replace('<', '$<$')}}}" if cell.interval else ""
            )

        floats: list[tuple[list[str], list[str]]] = []
        for header, blocks in self._parts():
            for place, (heading, rows) in enumerate(blocks.items()):
                if not place or len(floats[-1][1]) + len(rows) > ROWS_PER_PAGE:
                    floats.append((header, []))
                span = rf"\multicolumn{{{len(header)}}}{{l}}{{\textit{{{_latex(heading)}}}}}"
                floats[-1][1].extend([r"\midrule", row([span])])
                floats[-1][1].extend(row([_latex(k), *map(body_cell, cells)]) for k, cells in rows)
        lines = [r"% Needs \usepackage{booktabs}"]
        for number, ((first, *others), body) in enumerate(floats, 1):
            # Either fits CVPR's page.
            size, gap = ("scriptsize", 2) if len(others) > 5 else ("footnotesize", 3)
            texts = [self.title, *self.notes] if number == 1 else [f"{self.title}, continued"]
            lines += [
                r"\begin{table*}",
                rf"\centering\{size}\setlength{{\tabcolsep}}{{{gap}pt}}",
                rf"\begin{{tabular}}{{l{'r' * len(others)}}}",
                r"\toprule",
                row([_latex(first), *map(heading_cell, others)]),
                *body,
                r"\bottomrule",
                r"\end{tabular}",
                _caption(texts, f"tab:{name}" + f":{number}" * (number > 1)),
                r"\end{table*}",
            ]
        return "\n".join(lines) + "\n"

    def html(self) -> str:
        def body_cell(cell: Cell) -> str:
            value = f"<b>{escape(cell.value)}</b>" if cell.best else escape(cell.value)
            return f"<td>{value} <small>{escape(cell.interval)}</small></td>"

        lines, left = [], 'style="text-align: left"'
        for names, blocks in self._parts():
            header, below_header = "".join(f"<th>{escape(text)}</th>" for text in names), 0
            lines += ['<div class="wide"><table>', f"<thead><tr>{header}</tr></thead>"]
            for heading, rows in blocks.items():
                if below_header >= ROWS_IN_SIGHT:
                    lines.append(f'<tbody><tr class="again">{header}</tr></tbody>')
                    below_header = 0
                below_header += len(rows)
                title = f'<th colspan="{len(names)}" {left}><span>{escape(heading)}</span></th>'
                lines.append(f'<tbody><tr class="block">{title}</tr>')
                for label, cells in rows:
                    body = "".join(map(body_cell, cells))
                    lines.append(f"<tr><td {left}>{escape(label)}</td>{body}</tr>")
                lines.append("</tbody>")
            lines.append("</table></div>")
        return "\n".join([*lines, *(f'<p class="note">{escape(note)}</p>' for note in self.notes)])

    def _parts(self) -> Iterator[tuple[list[str], Blocks]]:
        """Each header with the blocks under it."""
        if not self.apart:
            yield self.header, self.blocks
        for heading, rows in self.blocks.items() if self.apart else ():
            filled = [
                any(c.value for c in column) for column in zip(*dict(rows).values(), strict=True)
            ]
            kept = [(label, list(compress(cells, filled))) for label, cells in rows]
            yield list(compress(self.header, [True, *filled])), {heading: kept}

    def _repr_html_(self) -> str:
        return f'<div class="tex2jax_ignore mathjax_ignore">{self.html()}</div>'

    def __repr__(self) -> str:
        return self.markdown()


def latex_figure(name: str, title: str, footer: str, wide: bool) -> str:
    """A float for NAME.pdf, across the page or in one column."""
    kind = "figure*" if wide else "figure"
    lines = [
        r"% Needs \usepackage{graphicx}",
        rf"\begin{{{kind}}}",
        r"\centering",
        rf"\includegraphics[width=\linewidth,height=0.75\textheight,keepaspectratio]{{{name}}}",
        _caption([title, footer], f"fig:{name}"),
        rf"\end{{{kind}}}",
    ]
    return "\n".join(lines) + "\n"


def _caption(texts: list[str], label: str) -> str:
    """LaTeX numbers its floats itself, and a paper's reader has no use for a shell command."""
    whole = " ".join(f"{text.removesuffix('.')}." for text in texts if text)
    sentences = re.split(r"(?<=\.) ", NUMBERED.sub("", whole))
    caption = " ".join(sentence for sentence in sentences if not COMMAND.search(sentence))
    return rf"\caption{{{_latex(caption)}}}\label{{{label}}}"


def markdown_text(text: str) -> str:
    marks = r"[\\`*\[\]<>|$~&#]|(?<![^\W_])_|_(?![^\W_])"  # an underscore within a word is plain
    return re.sub(marks, r"\\\g<0>", " ".join(text.split()))


def _latex(text: str) -> str:
    def foreign(found: re.Match) -> str:
        number = f"U+{ord(found[0]):04X}"
        either = rf"{{\ifdefined\Umathchar {found[0]}\else({number})\fi}}"
        return either if found[0].isprintable() else f"({number})"

    text = " ".join(unicodedata.normalize("NFC", text).split())
    pieces = (piece.translate(_LATEX) for piece in re.split(r"(?<=-)(?=-)", text))  # no dashes
    return _FOREIGN.sub(foreign, "{}".join(pieces))


def published_rows(candidates: list[dict[str, object]]) -> pd.DataFrame:
    """Those of the candidate rows whose `id` the paper has a number for."""
    rows = pd.DataFrame(candidates)
    rows = rows.assign(text=rows["id"].map(published), corpus=rows["corpus"].map(CORPORA))
    rows = rows[rows["text"] != ""]
    rows = rows.assign(note=rows["id"].map(published_claims()["where"]))
    block = rows.get("block", PUBLISHED)
    return rows.assign(value=rows["text"].astype(float), block=block, kind="published")


def with_best(rows: pd.DataFrame, among: list[str], sign: Any = 1) -> pd.DataFrame:
    """Mark the `best` value of each group. `sign` is -1 if less is better, or 0 for no rival."""
    rows = rows.reset_index(drop=True)
    merit = (rows["value"].astype(float) * np.asarray(sign)).where(
        np.asarray(sign) != np.zeros(len(rows))
    )
    rivals = merit.groupby([rows[column] for column in among])
    highest = rivals.transform("max")
    return rows.assign(best=(merit == highest) & (rivals.transform("min") < highest))


def lay_out(
    run: Run | None,
    title: str,
    corner: str,
    ours: pd.DataFrame,
    keys: list[str],
    paper: pd.DataFrame | None = None,
    notes: list[str] | None = None,
    digits: int = 1,
    source: str | None = None,
    columns: list[str] | None = None,
) -> Table:
    """Lay out numbers by their `block`, `row` and `column`; `keys` identify them in the CSV.

    Rows that are `repeated` stay out of the CSV. `columns` gives their order, and sets the blocks
    apart. The last note says where they come from: `source`, or else the run's corpus.
    """
    ours = ours.assign(kind="measured", block=ours.get("block", "Measured in this run"))
    rows = pd.concat([ours, paper], ignore_index=True)
    apart, columns = bool(columns), list(dict.fromkeys([*(columns or []), *rows["column"]]))
    blocks: Blocks = {}
    for (block, label), numbers in rows.groupby(["block", "row"], sort=False):
        cells = {row["column"]: _cell(row, digits) for row in numbers.to_dict("records")}
        blocks.setdefault(block, []).append((label, [cells.get(c, Cell("")) for c in columns]))
    rows = rows[rows["repeated"].ne(True)].reset_index(drop=True) if "repeated" in rows else rows
    data = rows.reindex(columns=["kind", "corpus", *keys, *NUMBERS, "note"]).astype({"n": "Int64"})
    if source is None:
        source = corpus_line(run) if run else ""
    last = f"{INTERVALS * bool(data['low'].notna().any())} {source}".strip()
    reasons = dict.fromkeys(split_note(note)[1] for note in data["note"].dropna())
    notes = [*(notes or []), *filter(None, [*reasons, last])]
    return Table(title, data, [corner, *columns], blocks, notes, apart)


def _cell(row: Mapping, digits: int) -> Cell:
    if row["kind"] == "published":
        return Cell(row["text"])
    if pd.isna(row["value"]):
        return Cell("n/a")
    if pd.notna(row.get("digits")):
        digits = int(row["digits"])
    interval = brackets(row["low"], row["high"], digits)
    return Cell(f"{row['value']:z.{digits}f}", interval, row.get("best") is True)
