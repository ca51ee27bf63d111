"""A photo keeps its split whatever else changes, and ArtEmis keeps its authors' rule."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.model_selection import train_test_split

from affection_lib.base.fingerprints import digest
from affection_lib.data.comparison import load_artemis
from affection_lib.data.corpus import SAMPLE, read_corpus
from affection_lib.data.splits import split_artemis, split_by_name
from affection_lib.profiles import load_settings
from affection_lib.results import Run, StageRun


def write(path, numbers):
    rows = [f"{n}.jpg,the sky {n},awe" for n in numbers]
    path.write_text("\n".join(["image_name,utterance,emotion", *rows]))
    return [f"data.annotations={path}", "data.images=null", "steering.emotions=[]"]


@given(st.lists(st.integers(0, 60).map(str), min_size=1), st.integers(0, 9))
def test_no_photo_is_in_two_splits_whatever_the_order(names, seed):
    photos = pd.Series(names)
    split = split_by_name(photos, seed)
    assert (split.groupby(photos).nunique() == 1).all()
    assert split_by_name(photos[::-1], seed).sort_index().equals(split)
    assert split.nunique() == min(3, photos.nunique())


@given(st.sets(st.integers(0, 299), max_size=100), st.integers(0, 9))
def test_other_photos_come_and_go_without_moving_one(gone, seed):
    photos = pd.Series([f"{n}.jpg" for n in range(300)])
    fewer = split_by_name(photos.drop(list(gone)), seed)
    assert fewer.equals(split_by_name(photos, seed)[fewer.index])


def test_the_shares_are_the_papers():
    split = split_by_name(pd.Series([f"{n}.jpg" for n in range(20_000)]), 2021)
    shares = split.value_counts(normalize=True).to_dict()
    assert shares == pytest.approx({"train": 0.85, "test": 0.1, "val": 0.05}, abs=0.006)


def test_the_sample_keeps_its_released_split_also_when_a_photo_is_removed(tmp_path):
    whole = read_corpus(load_settings("sample").data).photos["split"]
    assert digest(sorted(whole.index[whole == "test"])) == "36770a2d6f9dbbb16532"
    rows = pd.read_csv(SAMPLE / "annotations.csv")
    rows[rows["image_name"] != rows["image_name"][0]].to_csv(tmp_path / "a.csv", index=False)
    changes = [f"data.annotations={tmp_path / 'a.csv'}", "data.images=null"]
    fewer = read_corpus(load_settings("sample", changes).data).photos["split"]
    assert len(fewer) == len(whole) - 1 and fewer.equals(whole[fewer.index])


def test_a_saved_run_keeps_a_split_that_another_rule_drew(project, monkeypatch):
    changes = write(project / "a.csv", range(100))
    with monkeypatch.context() as patch:
        patch.setattr("affection_lib.data.splits._draw", lambda name, _: int(name[:-4]) / 100)
        run = StageRun("00_overview", "sample", changes)
        run.finish()
    before = run.photos["split"]
    assert before["0.jpg"] == "test"
    write(project / "a.csv", range(1, 120))
    for _ in range(2):  # the second time as a released run, which has only its tables
        after = Run("sample", changes).photos["split"]
        assert after[before.index.drop("0.jpg")].equals(before.drop("0.jpg"))
        (run.folder / "splits-2021.parquet").unlink(missing_ok=True)


def test_artemis_is_split_as_by_its_authors():
    names = pd.Series([f"{n:05}" for n in range(8007)])
    _, held = train_test_split(names.tolist(), test_size=0.15, random_state=2021)
    val, test = train_test_split(held, test_size=801, random_state=2021)
    rows = pd.DataFrame({"dataset": "Baroque", "image_name": [*names + ".jpg", *["z.jpg"] * 41]})
    split = split_artemis(rows, 2021)
    assert [set(names[split[:8007] == name]) for name in ("val", "test")] == [set(val), set(test)]
    assert set(split[8007:]) == {"rest"}


def test_artemis_is_filtered_as_by_its_authors(tmp_path):
    lengths = np.tile([4, *[5] * 10, *[9] * 28, 30], 100)
    paintings = [f"p{n // 8}" for n in range(len(lengths) - 80)] + ["known"] * 80
    rows = pd.DataFrame({"art_style": "Baroque", "painting": paintings, "emotion": "awe"})
    rows.assign(utterance=["sky " * n for n in lengths]).to_csv(tmp_path / "a.csv", index=False)
    settings = load_settings("sample", [f"comparisons.artemis={tmp_path / 'a.csv'}"])
    kept = load_artemis(settings, None).annotations
    assert len(kept) == 3800 and set(kept["text"].str.count("sky")) == {5, 9}
    assert set(kept["split"][kept["image_name"] == "known.jpg"]) == {"rest"}
