"""The table and the plot of runs that are compared."""

from dataclasses import dataclass
from itertools import product
from pathlib import Path

import pandas as pd
import seaborn as sns

from affection_lib.base.files import atomic
from affection_lib.report.canvas import Canvas, Drawing, Size, fitting, styled
from affection_lib.report.formats import Blocks, Cell, Table
from affection_lib.report.names import (
    VARIANTS,
    backbone_name,
    corpus_line,
    scored_line,
    variant_name,
)
from affection_lib.report.plots import panels, shared_legend
from affection_lib.report.speaker_tables import metric_digits, metric_label
from affection_lib.results import Run

COLUMNS = ["backbone", "variant", "settings", "metric", "seeds", "mean", "sd"]
TESTED = ["difference", "low", "high", "p", "note"]


@dataclass(frozen=True, eq=False)
class Comparison:
    """`scores` has those columns, and in `values` the score of each seed."""

    scores: pd.DataFrame
    run: Run  # the first, whose references and judges scored them all
    split: str

    @property
    def table(self) -> Table:
        rows = self._ordered().reindex(columns=[*COLUMNS, *TESTED])
        metrics, blocks = list(rows["metric"].unique()), Blocks()
        for (backbone, variant, label), own in rows.groupby(COLUMNS[:3], sort=False):
            cells = {row["metric"]: _cell(row) for _, row in own.iterrows()}
            block = blocks.setdefault(f"{backbone_name(backbone)}: {variant_name(variant)}", [])
            seeds = Cell(str(own["seeds"].max()))
            block.append((label, [seeds, *(cells.get(name, Cell("")) for name in metrics)]))
        notes = [
            "The mean and the standard deviation over seeds. In brackets, the difference from the "
            "block's first row and its p-value, which allows for both seeds and photos, and not "
            "for the number of comparisons.",
            *(
                f"{', '.join(noted['metric'].unique())}: {note}"
                for note, noted in rows[rows["note"] != ""].groupby("note", sort=False)
            ),
            self._source,
        ]
        header = ["Runs", "Seeds", *map(metric_label, metrics)]
        data = rows.assign(protocol="affection", split=self.split)
        return Table("The runs compared", data, header, blocks, notes)

    @styled
    def plot(self, size: Size = None) -> Canvas:
        rows = self._ordered().explode("values").dropna(subset="values")
        rows = rows.assign(variant=rows["variant"].map(variant_name)).reset_index(drop=True)
        pairs = list(product(rows["backbone"].unique(), rows["metric"].unique()))
        columns = min(len(pairs), fitting(size, 2.3))
        height = 0.6 + 0.12 * len(rows.groupby(["settings", "variant"]))
        note = "Dots are means over seeds, and lines reach one standard deviation either way."
        figure = Canvas(None, size, 0.3 + height * -(-len(pairs) // columns), note, self._source)
        variants = list(rows["variant"].unique())
        for number, axes in enumerate(panels(figure, len(pairs), columns)):
            backbone, metric = pairs[number]
            own = rows[(rows["backbone"] == backbone) & (rows["metric"] == metric)]
            look = {"dodge": 0.55 * (len(variants) > 1), "linestyle": "none", "errorbar": "sd"}
            look |= {"hue_order": variants, "markers": list("osD^vP")[: len(variants)]}
            own = own.astype({"values": float})
            sns.pointplot(own, x="values", y="settings", hue="variant", ax=axes, **look)
            axes.set(
                title=f"{backbone_name(backbone)}, {metric_label(metric)}", xlabel="", ylabel=""
            )
            axes.tick_params("y", length=0, labelleft=number % columns == 0)
            axes.grid(axis="x")
        shared_legend(figure)
        return figure

    def save(self, folder: str | Path) -> None:
        """The table as CSV, Markdown and LaTeX, and the plot as PNG and PDF."""
        figure, folder = self.plot(), Path(folder).expanduser()
        drawing = Drawing(figure, figure.footer)
        files = {name: text.encode() for name, text in self.table.files("comparison").items()}
        files |= {"comparison.png": drawing.png(), "comparison.pdf": drawing.pdf()}
        for name, content in files.items():
            with atomic(folder / name) as draft:
                draft.write_bytes(content)

    @property
    def _source(self) -> str:
        scored = scored_line(self.run, self.split)
        return f"{scored} The judges are those of {self.run.settings.name}. {corpus_line(self.run)}"

    def _ordered(self) -> pd.DataFrame:
        places = {name: place for place, name in enumerate(VARIANTS)}
        return self.scores.sort_values(
            "variant", key=lambda names: names.map(places), kind="stable"
        )

    def _repr_html_(self) -> str:
        return self.table._repr_html_()

    def __repr__(self) -> str:
        return self.table.markdown()


def _cell(row: pd.Series) -> Cell:
    if pd.isna(row["mean"]):
        return Cell("n/a")
    digits = metric_digits(row["metric"])
    spread = f" ± {row['sd']:.{digits}f}" if pd.notna(row["sd"]) else ""
    p = "< 0.001" if row["p"] < 0.001 else f"{row['p']:.3f}"
    test = f", p {p}" if pd.notna(row["p"]) else ""
    change = f"({row['difference']:+z.{digits}f}{test})" if pd.notna(row["difference"]) else ""
    return Cell(f"{row['mean']:z.{digits}f}{spread}", change)
