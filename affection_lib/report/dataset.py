"""Figures of the corpus itself: Figures 1 to 3, from the tables that 01_dataset saves."""

import re
from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns

from affection_lib.data.emotions import POLARITY, has_polarity, order_labels
from affection_lib.data.text import clean
from affection_lib.report.canvas import GREY, Canvas, Size, emotion_colour, fitting, styled
from affection_lib.report.cards import Card, Passage, draw_cards, shuffled
from affection_lib.report.names import corpus_name, published
from affection_lib.report.plots import panels, shared_legend
from affection_lib.report.tables import unmeasured
from affection_lib.results import Run

MAX_CARDS = 12
MAX_BARS, BAR = 30, 0.72
DASHES = {"own": "-", "coco": "--", "artemis": ":"}
POLARITY_COLOURS = {"positive": "C0", "negative": "C3", "neither": GREY}
SCORES = {  # title and axis
    "concreteness": ("(a) Concreteness", "abstract (1) to concrete (5)"),
    "subjectivity": ("(b) Subjectivity", "factual (0) to subjective (1)"),
    "valence": ("(c) Sentiment", "negative (\u22121) to positive (1)"),
}
SUMMARIES = {
    "concreteness": "Mean concreteness",
    "subjectivity": "Mean subjectivity",
    "neutral": "Neutral sentiment (%)",
}


@styled
def figure_1(annotations: pd.DataFrame, nouns: pd.DataFrame, run: Run, size: Size = None) -> Canvas:
    """One word under each emotion: figures.word, or else the first of the ranked `nouns`."""
    if len(run.photos):  # some rows' photos may have been left out
        annotations = annotations[annotations["photo"].isin(run.photos.index)]
    wanted = run.settings.figures.word
    word, note = clean(wanted or ""), ""
    rows = _mentions(annotations, word) if word else annotations.iloc[:0]
    if rows.empty:
        word = next(iter(nouns["word"]), annotations["text"].iloc[0].partition(" ")[0])
        rows = _mentions(annotations, word)
        note = f"“{wanted}” never occurs" if wanted else "No word was chosen (figures.word)"
        best = "the tangible noun seen with the most emotions"
        note += (
            f", so this is {best if len(nouns) else 'the first word: no English noun was found'}. "
        )
    rows = shuffled(run, rows)
    cards: list[Card] = []
    for emotion in order_labels(rows["emotion"].value_counts().index[:MAX_CARDS]):
        choices = rows[rows["emotion"] == emotion]
        unseen = choices[~choices["photo"].isin([card.photo for card in cards])]
        row = (choices if unseen.empty else unseen).iloc[0]
        passage = Passage(emotion.capitalize(), row["utterance"], emotion_colour(emotion))
        cards.append(Card(row["photo"], [passage]))
    seed = run.settings.figures.seed
    note = f"Explanations with “{word}”, one per emotion, drawn at random (seed {seed}). {note}"
    stress = re.compile(rf"\b({_forms(word)})\b", re.IGNORECASE)
    return draw_cards(run, size, cards, note.strip(), stress)


@styled
def figure_2(histograms: pd.DataFrame, run: Run | None = None, size: Size = None) -> Canvas:
    """The three scores' distributions, beside COCO's and, if it was named, ArtEmis's."""
    note = "Each sentence is scored by Brysbaert et al.'s ratings, TextBlob and VADER."
    columns = 3 if fitting(size, 2.3) > 1 else 1
    figure = Canvas(
        run, size, 2.3 if columns > 1 else 4.4, " ".join([note, *unmeasured(histograms)])
    )
    histograms = histograms.dropna(subset="share")
    for axes, measure in zip(panels(figure, 3, columns), SCORES, strict=True):
        for number, (corpus, dashes) in enumerate(DASHES.items()):
            bins = histograms[(histograms["corpus"] == corpus) & (histograms["measure"] == measure)]
            if len(bins):
                sns.histplot(
                    x=(bins["left"] + bins["right"]).to_numpy() / 2,
                    weights=bins["share"].to_numpy(),
                    bins=[*bins["left"], bins["right"].iloc[-1]],
                    **{"element": "step", "color": f"C{number}", "alpha": 0.25, "ls": dashes},
                    label=corpus_name(run, corpus, text_only=True),
                    ax=axes,
                )
        axes.set(title=SCORES[measure][0], xlabel=SCORES[measure][1], ylabel="Sentences (%)")
    shared_legend(figure)
    return figure


@styled
def plot_sources(sources: pd.DataFrame, run: Run | None = None, size: Size = None) -> Canvas:
    """Figure 2's scores, averaged over the explanations of each source of photos."""
    sizes = sources.query("measure == 'words'").set_index("dataset")["n"]
    sizes = sizes.sort_values(ascending=False, kind="stable")
    note = "Lines are 95% intervals; in brackets, the number of explanations."
    note = " ".join([note, *unmeasured(sources)])
    if len(sizes) > MAX_BARS:
        note += f" The {MAX_BARS} largest of {len(sizes):,} sources."
    sizes, columns = sizes.head(MAX_BARS), 3 if fitting(size, 2.3) > 1 else 1
    figure = Canvas(run, size, (0.6 + 0.17 * len(sizes)) * 3 / columns, note)
    names = [f"{name} ({count:,})" for name, count in sizes.items()]
    for axes, (measure, title) in zip(panels(figure, 3, columns), SUMMARIES.items(), strict=True):
        means = sources[sources["measure"] == measure].set_index("dataset").reindex(sizes.index)
        means = means[["value", "low", "high"]].astype(float)
        sns.stripplot(x=means["value"].to_numpy(), y=names, orient="y", jitter=0, size=4, ax=axes)
        axes.hlines(range(len(names)), means["low"].clip(lower=0), means["high"], linewidth=1)
        axes.tick_params("y", length=0, labelleft=columns == 1 or axes is figure.axes[0])
        axes.set(title=title, ylim=(len(names) - 0.4, -0.6))
        axes.locator_params(axis="x", nbins=4)
        axes.grid(axis="y")
    return figure


@styled
def figure_3(
    emotions: pd.DataFrame, polarity: pd.DataFrame, run: Run | None = None, size: Size = None
) -> Canvas:
    """The share of explanations with each emotion."""
    totals = polarity.query("corpus == 'own'").set_index("polarity")["value"]
    names = {side: f"{side.capitalize()}: {total:.1f}%" for side, total in totals.items()}
    return _share_bars(emotions.query("corpus == 'own'"), "Explanations (%)", run, size, names)


@styled
def plot_majorities(majorities: pd.DataFrame, run: Run | None = None, size: Size = None) -> Canvas:
    """The supplement's Figure 7: the share of strong majorities that each emotion wins."""
    figure = _share_bars(majorities, "Photos with a strong majority (%)", run, size, {})
    if has_polarity(labels := majorities["emotion"].tolist()):
        theirs = [float(published(f"majority.emotion.{label}")) for label in labels]
        edges = np.arange(len(labels)) + BAR / 2
        figure.axes[0].plot(edges, theirs, "k<", label="Affection, as published")
        shared_legend(figure)
    return figure


def _share_bars(
    every: pd.DataFrame, axis: str, run: Run | None, size: Size, legend: dict[Any, str]
) -> Canvas:
    """A bar for each `emotion`, coloured by its polarity. `legend` names the polarities."""
    shares = every.reset_index(drop=True).nlargest(MAX_BARS, "count").sort_index()
    note = "Lines are 95% intervals."
    if len(every) > MAX_BARS:
        note += f" The {MAX_BARS} commonest of {len(every):,} labels."
    figure, labels = Canvas(run, size, 2.4, note), shares["emotion"].tolist()
    axes = figure.subplots()
    sides = [POLARITY[label] if has_polarity(labels) else "positive" for label in labels]
    colours = {legend.get(side, side): colour for side, colour in POLARITY_COLOURS.items()}
    hues = [legend.get(side, side) for side in sides]
    look = {"palette": colours, "saturation": 1, "width": BAR, "legend": bool(legend)}
    sns.barplot(x=labels, y=shares["value"].to_numpy(), hue=hues, ax=axes, **look)
    axes.vlines(range(len(labels)), shares["low"], shares["high"], color="k", linewidth=0.8)
    tops = shares["high"].fillna(shares["value"])
    for place, (value, top) in enumerate(zip(shares["value"], tops, strict=True)):
        axes.text(
            place, top + 0.01 * tops.max(), f"{value:.1f}", ha="center", va="bottom", size="small"
        )
    if len(labels) * max(map(len, labels)) > 19 * figure.get_figwidth():
        axes.tick_params("x", labelrotation=45, labelrotation_mode="xtick")
    axes.set_ylabel(axis)
    axes.margins(y=0.12)
    if legend:
        shared_legend(figure)
    return figure


def _forms(word: str) -> str:
    return rf"{re.escape(word)}{'(?:es)?' if word.endswith(('s', 'x', 'ch', 'sh')) else 's?'}"


def _mentions(annotations: pd.DataFrame, word: str) -> pd.DataFrame:
    """The rows whose text has the word or its regular plural."""
    pattern = re.compile(rf"(?<!\S){_forms(word)}(?!\S)")
    texts = annotations["text"].tolist()
    return annotations.loc[[word in text and bool(pattern.search(text)) for text in texts]]
