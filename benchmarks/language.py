"""The language statistics beside one process of NLTK, TextBlob and VADER."""

import pandas as pd
from textblob import TextBlob

from affection_lib.analysis import language
from affection_lib.analysis.tagging import universal_tags
from affection_lib.data.text import clean
from benchmarks.bench import Bench, Rates, agree


def analysis(bench: Bench) -> Rates:
    """Ours includes starting its worker processes; the baseline's lexicons are already loaded."""
    pairs = [(str(photo), clean(text)) for photo, texts in enumerate(bench.coco) for text in texts]
    rows = pd.DataFrame(pairs, columns=["photo", "text"])
    few = rows["text"].tolist()[: bench.scaled(10_000)]
    _plainly(few[0])
    measured, ours = bench.timed(lambda: language.measure(rows))
    expected, baseline = bench.timed(lambda: pd.DataFrame(map(_plainly, few)))
    agree("The statistics", measured.captions[expected.columns][: len(few)], expected, 1e-12)
    return Rates(len(rows) / ours, len(few) / baseline, "captions/s")


def _plainly(text: str) -> dict[str, float]:
    tags = universal_tags(text.split())  # NLTK's own tagger, a sentence at a time
    return {part: tags.count(tag) for tag, part in language.PARTS.items()} | {
        "concreteness": language.concreteness(text),
        "subjectivity": TextBlob(text).sentiment.subjectivity,
        "valence": language.valence(text),  # VADER itself
    }
