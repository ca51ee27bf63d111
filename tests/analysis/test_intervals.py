"""Intervals hold the truth about 95 times in 100, or are withheld with a reason."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from affection_lib.analysis.intervals import (
    TOO_ALIKE,
    TOO_FEW,
    brackets,
    mean_interval,
    student_quantile,
)
from affection_lib.base.errors import AffectionError
from affection_lib.base.formats import without_empty_intervals
from affection_lib.data.annotations import read_annotations
from affection_lib.data.corpus import SAMPLE
from affection_lib.metrics.affect import steering_scores
from affection_lib.metrics.diversity import unique
from affection_lib.metrics.measure import FEW_CHANGES, FEW_MATCHES, Measure
from affection_lib.metrics.scoring import Evidence, score
from affection_lib.report.formats import lay_out
from benchmarks.coverage import Case, corpus_cases, coverage, score_cases
from benchmarks.false_alarms import alarms


@pytest.fixture(scope="module")
def rows():
    return read_annotations(SAMPLE / "annotations.csv")


def first_photos(rows, count):
    """Each photo's first text as its caption, and the rest as the evidence."""
    texts = rows.groupby("photo")["text"].agg(list).head(count)
    return texts.str[0].to_dict(), Evidence(texts.str[1:].to_dict())


def test_intervals_cover_the_truth_on_test_sets_of_the_samples_size(rows):
    random = np.random.default_rng(0)
    cases = [*score_cases(rows, random, "BLEU-2,CIDEr,Similes"), *corpus_cases(rows)]
    test_sets = random.integers(rows["photo"].nunique(), size=(250, 35))
    found = {(case.group, case.name): coverage(case, test_sets) for case in cases}
    found = pd.DataFrame(found, index=["held", "given"]).T
    assert found["held"].min() >= 0.89, found["held"].idxmin()
    assert 0.94 <= found["held"].drop("human - edited").median() <= 0.98
    assert found["given"].drop("human - edited").min() >= 0.99


def test_the_interval_of_unique_covers_its_expectation():
    def trial(said):
        measure = unique(said.tolist())
        return measure.value, *measure.interval()[:2]

    spoken = np.random.default_rng(0).zipf(1.2, size=(600, 200))
    held, given = coverage(Case("", "", trial, None), spoken)
    assert 0.92 <= held <= 0.98 and given == 1


@pytest.mark.parametrize("count", [1, 3, 10, 19])
def test_few_photos_give_values_and_a_reason(rows, count):
    scores = score(*first_photos(rows, count), "BLEU-1,ROUGE-L,Similes,Unique")
    assert scores.intervals == {}
    for table in (scores.table(), scores.minus(scores)):
        assert table["value"].notna().all() and table[["low", "high"]].isna().all(axis=None)
        assert set(table["note"]) == {TOO_FEW}
    assert mean_interval(range(6 * count), np.arange(count).repeat(6))["note"] == TOO_FEW


@pytest.mark.parametrize(
    ("hits", "expected"), [(0, [0, 12.30]), (7, [9.20, 36.95]), (35, [87.70, 100])]
)
def test_a_share_has_width_even_at_its_bounds(hits, expected):
    flags = np.arange(35) < hits
    assert Measure.mean(flags).interval()[:2] == pytest.approx(expected, abs=0.05)
    found = mean_interval(100 * flags, share=True)
    assert [found["low"], found["high"]] == pytest.approx(expected, abs=0.05)


def test_a_symmetric_mean_has_students_interval_and_a_skewed_one_reaches_further():
    for values, further in ((np.arange(30.0), 0), (np.arange(30.0) ** 4, 1)):
        low, high = stats.ttest_1samp(values, 0).confidence_interval()
        found = mean_interval(values)
        assert found["low"] == pytest.approx(low, rel=1e-4)
        assert np.sign(round(found["high"] / high - 1, 4)) == further


def test_students_quantile():
    freedoms = [1, 2, 3, 4, 9, 19, 34, 8499]
    expected = stats.t.ppf(0.975, freedoms)
    assert list(map(student_quantile, freedoms)) == pytest.approx(expected, rel=2e-3)


def test_the_rows_of_one_photo_count_once():
    values = np.random.default_rng(0).normal(size=300)
    repeated = mean_interval(values.repeat(6), np.arange(300).repeat(6))
    assert repeated == pytest.approx(mean_interval(values) | {"n": 1800})


@given(st.lists(st.sampled_from([0, 0, 0, 0.001, 0.5, 1, 1]), min_size=20), st.booleans())
def test_an_interval_has_width_and_holds_its_value_within_the_range(values, share):
    measure, zero = (
        Measure.mean(values, share=share),
        Measure.mean(0 * np.array(values), share=share),
    )
    for lowest, (low, high, note) in (
        (0, measure.interval()),
        (-100, measure.interval_minus(zero)),
    ):
        if note:
            assert np.isnan([low, high]).all() and not share
        else:
            assert lowest <= low <= measure.value <= high <= 100 and low < high


def test_a_score_at_its_ceiling_or_without_matches_has_no_interval(rows):
    assert Measure.mean([1.0] * 33 + [0.5, 0.7]).interval().note == TOO_ALIKE
    captions, evidence = first_photos(rows, 35)
    shuffled = {photo: " ".join(sorted(text.split())) for photo, text in captions.items()}
    scores = score(shuffled, evidence, "BLEU-1,BLEU-4")
    assert scores.table()["note"].tolist() == ["", FEW_MATCHES]
    assert list(scores.intervals) == ["BLEU-1"]


def test_differences_are_paired(rows):
    captions, evidence = first_photos(rows, 35)
    first = score(captions, evidence, "ROUGE-L,Similes")

    def silent_on(count):
        silence = dict.fromkeys(evidence.photos[:count], "")
        return score(captions | silence, evidence, "ROUGE-L,Similes").minus(first)

    assert silent_on(0)["note"].tolist() == silent_on(2)["note"].tolist() == [FEW_CHANGES, ""]
    assert silent_on(0).loc["Similes", "high"] == pytest.approx(7.77, abs=0.01)
    assert silent_on(12).loc["ROUGE-L", "high"] < 0
    values = np.linspace(0, 0.9, 35)
    low, high, _ = Measure.mean(values + 0.01 * values).interval_minus(Measure.mean(values))
    assert 0.3 < low < 0.45 < high < 0.6
    with pytest.raises(AffectionError, match="same evidence"):
        first.minus(score(*first_photos(rows, 34), "ROUGE-L"))


def test_steering_keeps_its_ending_beside_the_reason():
    class Glad:
        def predict(self, texts):
            return pd.DataFrame({"joy": [1.0] * len(texts)})

    captions = [f"{n} makes me glad" for n in range(30)]
    table = steering_scores(captions, "joy", Glad())
    assert table["note"].tolist() == ["", "", "makes me glad"] and (table["low"] < 90).all()
    shared = steering_scores(captions, "joy", Glad(), np.arange(30) // 3)
    assert shared.at["Commonest ending", "note"] == f"makes me glad {TOO_FEW}"


def test_a_table_says_why_an_interval_is_missing_and_prints_none_without_width():
    saved = pd.DataFrame(
        [
            ("old share", 0, 0, 0, ""),
            ("old BLEU", 4e-4, 3e-4, 6e-4, ""),
            ("few", 50, np.nan, np.nan, f"Among 2 distractors. {TOO_FEW}"),
            ("narrow", 0.2, 0.19, 0.21, ""),
        ],
        columns=["row", "value", "low", "high", "note"],
    )
    table = lay_out(None, "", "", without_empty_intervals(saved).assign(column="a"), [])
    (lines,) = table.blocks.values()
    assert [cells[0].interval for _, cells in lines] == ["", "", "", "[0.19, 0.21]"]
    assert table.notes[:2] == ["No interval: the saved one has no width.", TOO_FEW]
    assert brackets(-0.04, 1.26, sign="+") == "[+0.0, +1.3]"


def test_the_test_over_seeds_and_photos_seldom_cries_wolf_and_finds_a_real_gap():
    random = np.random.default_rng(0)
    luck = [(0, 1), (1, 0.5), (4, 1)]  # of seeds, and of what a recipe does to single photos
    assert max(alarms(random, 3, *sizes, trials=300)[0] for sizes in luck) <= 0.08
    ours, photos_alone = alarms(random, 3, 4, 1, trials=100)
    assert photos_alone > 0.3 > ours and alarms(random, 3, 1, 1, gap=1.2, trials=50)[0] > 0.9
