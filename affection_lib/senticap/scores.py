"""SentiCap's table: how often a caption has a pair, and how close it stays to the references."""

from collections import Counter
from itertools import chain

import pandas as pd

from affection_lib.analysis.anps import marked_pairs, of_polarity, pairs_in
from affection_lib.analysis.sentiment import read_pairs
from affection_lib.metrics.measure import Measure, Scores
from affection_lib.metrics.scoring import BLEU, Evidence, group_references, score
from affection_lib.senticap.corpus import POLARITIES, SentiCapData
from affection_lib.settings import Settings

METRICS = [*BLEU, "ROUGE-L", "METEOR", "CIDEr"]
NO_PAIRS = "There is no {} pair to count. Mark some, or list some in senticap.pairs.counted."


def counted_pairs(data: SentiCapData, settings: Settings, polarity: str) -> pd.DataFrame:
    """The pairs that SEN% looks for: a given list's, or those marked in the training split."""
    if path := settings.senticap.pairs.counted:
        return of_polarity(read_pairs(path), polarity)
    marked = marked_pairs(data.released.query("split == 'train'"))
    return marked[marked["emotion"] == polarity]


def score_methods(
    captions: pd.DataFrame, data: SentiCapData, settings: Settings, split: str = "test"
) -> pd.DataFrame:
    """A row per `polarity`, `method` and `metric`, against that polarity's sentences."""
    pooled, tables = settings.metrics.model_copy(update={"meteor": "pooled"}), {}
    for polarity in POLARITIES:
        references = group_references(data.sentences(split, polarity))
        evidence = Evidence(references, pooled, settings.seed)
        pairs = counted_pairs(data, settings, polarity)
        written = captions[captions["polarity"] == polarity]
        for method, rows in written.groupby("method", sort=False):
            said = dict(zip(rows["photo"], rows["caption"], strict=True))
            scores = score(said, evidence, METRICS)
            if pairs.empty:
                scores.skip("SEN%", NO_PAIRS.format(polarity))
            else:
                _add_pairs(scores, pairs_in(map(said.__getitem__, evidence.photos), pairs))
            tables[polarity, method] = scores.table()
    return pd.concat(tables, names=["polarity", "method"]).reset_index()


def _add_pairs(scores: Scores, found: list[set[str]]) -> None:
    """A model could reach any SEN% by saying one pair everywhere, so its commonest is shown too."""
    counts = Counter(chain.from_iterable(map(sorted, found)))
    commonest = max(counts, key=counts.__getitem__, default="")
    scores.add("SEN%", Measure.mean([bool(keys) for keys in found]))
    scores.add(
        "Commonest pair", Measure.mean([commonest in keys for keys in found], note=commonest)
    )
