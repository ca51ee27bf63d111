import json

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from affection_lib.base.errors import AffectionError
from affection_lib.data import comparison
from affection_lib.settings import ComparisonSettings

COCO = {
    "images": [{"id": 7, "file_name": "a.jpg"}, {"id": 9, "file_name": "b.jpg"}],
    "annotations": [
        {"image_id": 9, "caption": "A café's door.\n"},
        {"image_id": 7, "caption": "It's a dog."},
    ],
}
REFEXP = {
    "refexps": [{"refexp_id": n, "raw": raw} for n, raw in enumerate(["left", "right", "unused"])],
    "annotations": [{"image_id": 5, "refexp_ids": [1]}, {"image_id": 5, "refexp_ids": [0]}],
}


def write(path, content, encoding="utf-8"):
    text = content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(text.encode(encoding))
    return path


def pairs(captions):
    return list(zip(captions["photo"], captions["utterance"], strict=True))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_official_coco(tmp_path, encoding):
    captions = comparison.read_coco(write(tmp_path / "c.json", COCO, encoding))
    assert pairs(captions) == [("b.jpg", "A café's door."), ("a.jpg", "It's a dog.")]
    assert captions["image_name"].tolist() == ["b.jpg", "a.jpg"]


def test_karpathy_coco_joins_other_files_and_a_repeated_file_counts_once(tmp_path):
    sentences = [{"raw": "A cat.", "tokens": ["a", "cat"]}, {"tokens": ["two", "cats"]}]
    path = write(tmp_path / "k.json", {"images": [{"filename": "c.jpg", "sentences": sentences}]})
    captions = comparison.read_coco([path, write(tmp_path / "c.json", COCO), path])
    assert pairs(captions)[:2] == [("c.jpg", "A cat."), ("c.jpg", "two cats")]
    assert len(captions) == 4


def test_refexp_has_a_row_for_each_expression_that_is_referred_to(tmp_path):
    captions = comparison.read_google_refexp(write(tmp_path / "r.json", REFEXP))
    assert pairs(captions) == [("5", "right"), ("5", "left")]


def test_flickr30k_loses_its_markup_and_blank_lines(tmp_path):
    text = "[/EN#1/people/other Two men] in [/EN#2/clothing red hats] .\r\n\r\nNobody .\r\n"
    write(tmp_path / "Sentences" / "12.txt", text)
    write(tmp_path / "Sentences" / "._12.txt", "what macOS leaves in archives")
    expected = [("12", "Two men in red hats ."), ("12", "Nobody .")]
    assert pairs(comparison.read_flickr30k(tmp_path)) == expected
    assert pairs(comparison.read_flickr30k(tmp_path / "Sentences")) == expected


@settings(derandomize=True, max_examples=40, deadline=None)
@given(
    captions=st.lists(st.text("ab\"',\\ \u2028é", max_size=8).map("x{}x".format), min_size=1),
    ending=st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    header=st.sampled_from([[], ["caption\turl"]]),
)
def test_conceptual_captions_keep_their_text(tmp_path_factory, captions, ending, header):
    expected = [(f"photo{number}", caption) for number, caption in enumerate(captions)]
    lines = header + [f"{caption}\t{photo}" for photo, caption in expected]
    path = write(tmp_path_factory.mktemp("cc") / "c.tsv", ending.join(lines))
    assert pairs(comparison.read_conceptual_captions(path)) == expected


@pytest.mark.parametrize("line", ["http://p\ta dog", "a dog\thttp://p\tnote", "a\tdog\t\thttp://p"])
def test_conceptual_captions_find_the_address_in_any_column(tmp_path, line):
    captions = comparison.read_conceptual_captions(write(tmp_path / "c.tsv", line))
    assert pairs(captions) == [("http://p", "a dog")]


@pytest.mark.parametrize(
    ("read", "content", "message"),
    [
        (comparison.read_coco, [{"image_id": 1, "caption": "a"}], "another layout"),
        (comparison.read_coco, COCO | {"images": []}, "9 is missing"),
        (comparison.read_coco, COCO | {"annotations": [{"image_id": 7}]}, "'caption' is missing"),
        (comparison.read_coco, COCO | {"annotations": []}, "no captions"),
        (comparison.read_coco, "{", "line 1"),
        (comparison.read_google_refexp, COCO, "'refexps' is missing"),
        (comparison.read_conceptual_captions, "a dog\tphoto\nno tab here\n", "line 2"),
        (comparison.read_flickr30k, "", "Sentences folder"),
    ],
)
def test_a_wrong_file_is_named_with_its_fault(tmp_path, read, content, message):
    with pytest.raises(AffectionError, match=rf"wrong\.file.*{message}"):
        read(write(tmp_path / "wrong.file", content))


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.lists(st.sampled_from("abcdefgh"), min_size=1), st.integers(1, 20), st.integers(0, 9))
def test_a_draw_takes_whole_photos_whatever_their_order(photos, limit, seed):
    rows = pd.DataFrame({"photo": photos})
    drawn = comparison.draw_photos(rows, limit, seed)
    assert len(drawn) == rows["photo"].isin(drawn["photo"]).sum()
    assert len(drawn) >= min(limit, len(rows))
    assert len(drawn) - drawn["photo"].value_counts().max() < limit
    assert set(comparison.draw_photos(rows[::-1], limit, seed).index) == set(drawn.index)


def test_named_corpora_are_cleaned_and_come_in_the_papers_order(tmp_path):
    artemis = "art_style,painting,emotion,utterance,repetition\nCubism,p,awe,So tall!,1\n"
    files = {
        "google_refexp": write(tmp_path / "r.json", REFEXP),
        "coco": write(tmp_path / "c.json", COCO),
        "artemis": write(tmp_path / "a.csv", artemis),
    }
    named = ComparisonSettings(**dict.fromkeys(ComparisonSettings.model_fields) | files)
    corpora = comparison.load_comparisons(named, seed=0)
    assert list(corpora) == ["artemis", "coco", "google_refexp"]
    assert corpora["coco"]["text"].tolist() == ["a café 's door", "it is a dog"]
    assert corpora["artemis"][["emotion", "text"]].to_numpy().tolist() == [["awe", "so tall"]]


@pytest.mark.parametrize(
    "options",
    [{"sep": "\t"}, {"sep": ";", "index": False}, {"sep": "\t", "quoting": 1, "header": False}, {}],
)
def test_conceptual_captions_saved_again_by_pandas_read_the_same(tmp_path, options):
    expected = [("http://p/1,2.jpg", 'a "big" dog , running'), ("https://p/2", "7")]
    table = pd.DataFrame(expected)[[1, 0]].to_csv(**options)
    assert (
        pairs(comparison.read_conceptual_captions(write(tmp_path / "c.tsv", f"Title\n\n{table}")))
        == expected
    )
