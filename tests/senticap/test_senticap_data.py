"""SentiCap's files, the corpus made of them, and adjective-noun pairs."""

import json
import shutil
from collections import defaultdict
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from unicodedata import normalize

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from affection_lib.analysis import anps
from affection_lib.analysis.sentiment import (
    lexicons,
    read_pairs,
    read_sentistrength,
    read_sentiwordnet,
)
from affection_lib.analysis.tagging import universal_tags
from affection_lib.base.errors import AffectionError
from affection_lib.data.corpus import SAMPLE, read_corpus
from affection_lib.data.descriptions import read_descriptions
from affection_lib.profiles import load_settings
from affection_lib.results.preflight import check_source
from affection_lib.senticap.corpus import load_senticap, read_senticap

SHARED = Path(__file__).parents[3] / "shared/data/senticap"
SENTIBANK = (
    "0. sample [sentiment: 0.00] [#images: 0]\n\t0 [sentiment: -2.00] [#imgs: 0]\n"
    "1. calm [sentiment: 1.00] [#images: 1,200]\n\tcalm_lakes [sentiment: 1.50] [#imgs: 1,000]\n"
    "2. grim [sentiment: -1.00] [#images: 9]\n\tgrim_road [sentiment: -1.00] [#imgs: 9]\n"
)
SENTIWORDNET = (
    "# POS\tID\tPosScore\tNegScore\tSynsetTerms\tGloss\n"
    "a\t01\t0.75\t0\tfine#1 dandy#2\tgood\na\t02\t0\t0.375\tfine#2\tthin\n"
    "n\t03\t0\t0.5\tfine#1\ta penalty\n\t\t\t\t#\t\n"
)
SENTISTRENGTH = "glor*\t3\tnote\ngloria\t1\ngrim\t-5\n\n"


def table(*rows):
    return pd.DataFrame(rows, columns=["adjective", "noun", "score"])


def test_the_release_keeps_both_records_of_a_photo(release):
    rows = read_senticap(release / "senticap_dataset.json")
    assert set(rows.groupby(["photo", "polarity"]).size()) == {2} and len(rows) == 32
    first = rows.iloc[0]
    assert (first["utterance"], first["marks"]) == ("A happy bird near a sky.", [0, 1, 1, 0, 0, 0])


@pytest.mark.skipif(not SHARED.exists(), reason="needs ../shared/data/senticap")
def test_the_real_files_have_their_known_counts():
    rows = read_senticap(SHARED / "senticap_dataset.json")
    assert (len(rows), rows["photo"].nunique()) == (8869, 2225)
    test = rows.query("split == 'test'").groupby("polarity")["photo"].nunique()
    assert test.to_dict() == {"negative": 503, "positive": 673}
    marked = anps.marked_pairs(rows.rename(columns={"polarity": "emotion"}))
    distinct = marked.drop(columns="photo").drop_duplicates()["emotion"].value_counts()
    assert distinct.to_dict() == {"positive": 831, "negative": 452}
    assert len(read_pairs(SHARED / "3244ANPs.txt")) == 3244


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"word_sentiment": [1]}, r"images\[1\].sentences\[0\]: `word_sentiment`"),
        ({"sentiment": "positive"}, "`sentiment` must be"),
        ({"tokens": ["two words"] * 6}, "one word"),
        ({"tokens": [1] * 6}, "wrong type"),
    ],
)
def test_a_bad_sentence_is_named(change, message, release, tmp_path):
    document = json.loads((release / "senticap_dataset.json").read_text())
    document["images"][1]["sentences"][0] |= change
    (tmp_path / "bad.json").write_text(json.dumps(document))
    with pytest.raises(AffectionError, match=message):
        read_senticap(tmp_path / "bad.json")


def test_held_out_photos_are_not_trained_on_under_any_name(release, tiny_settings, tmp_path):
    held_out = release / "coco_affective/train2014/COCO_train2014_000000000006.jpg"
    shutil.copy(held_out, tmp_path / "copy.jpg")
    shutil.copy(release / "flickr30k_affective/1.jpg", tmp_path / "other.jpg")
    names = ["000000000007.jpg", "copy.jpg", "other.jpg"]  # the first is COCO 2017's name
    rows = [f"{name};{name[:3]} leak;{style}" for name in names for style in ("Factual", "funny")]
    (tmp_path / "more.csv").write_text("\n".join(["Image;Caption;Emotion", *rows]))
    chosen = tiny_settings.senticap
    more = {
        "captions": [chosen.captions, tmp_path / "more.csv"],
        "images": [chosen.images, tmp_path],
    }
    rows = load_senticap(chosen.model_copy(update=more), 0).corpus.annotations
    used = rows.query("emotion == 'factual' and split != 'rest'")
    assert [text for text in used["text"] if "leak" in text] == ["oth leak"]
    assert set(used["photo"]) == {"other.jpg", *(f"{n:012}.jpg" for n in range(5))}
    assert set(used["split"]) == {"train", "val"}


def test_copies_in_two_splits_are_pointed_out(release, tiny_settings, tmp_path, capsys):
    images = shutil.copytree(release / "coco_affective", tmp_path / "coco")
    shutil.copy(*(images / f"train2014/COCO_train2014_{n:012}.jpg" for n in (0, 6)))
    load_senticap(tiny_settings.senticap.model_copy(update={"images": images}), 0)
    assert "separate copies of one file: COCO_train2014_000000000000" in capsys.readouterr().err


def test_missing_photos_stop_it_unless_dropping_them_is_chosen(release, tiny_settings, tmp_path):
    images = shutil.copytree(release / "coco_affective", tmp_path / "coco")
    (images / "train2014/COCO_train2014_000000000000.jpg").unlink()
    chosen = tiny_settings.senticap.model_copy(update={"images": images})
    with pytest.raises(AffectionError, match=r"1 of the 8 .*000000000000.*drop_missing_photos"):
        load_senticap(chosen, 0)
    chosen = chosen.model_copy(update={"drop_missing_photos": True})
    about = load_senticap(chosen, 0).about
    assert (about["photos"], about["listed_photos"], about["dropped_photos"]) == (7, 8, 1)
    (images / "val2014/COCO_val2014_000000000005.jpg").write_text("damaged")
    with pytest.raises(AffectionError, match="no positive val, negative val sentences"):
        load_senticap(chosen, 0)


@pytest.mark.parametrize("name", ["café {}.jpg", "été/{}.jpg", "inner\\{}.jpg"])
def test_photos_are_found_in_any_folder_however_it_spells_them(
    name, release, tiny_settings, tmp_path
):
    document, rows = json.loads((release / "senticap_dataset.json").read_text()), ["image,caption"]
    for image in document["images"]:
        photo = next(release.glob(f"coco_affective/*/{image['filename']}"))
        image["filename"] = name.format(image["imgid"])
        copy = tmp_path / "second" / normalize("NFD", image["filename"]).replace("\\", "/")
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(photo, copy)
        rows.append(f"{normalize('NFD', image['filename'])},A dog.")
    (tmp_path / "own.json").write_text(json.dumps(document))
    (tmp_path / "own.csv").write_text("\n".join(rows))
    own = {"dataset": tmp_path / "own.json", "captions": tmp_path / "own.csv"}
    own["images"] = [tmp_path, tmp_path / "second"]
    data = load_senticap(tiny_settings.senticap.model_copy(update=own), 0)
    assert len(data.photos) == len(data.corpus.photos) == 8


def test_two_photos_of_one_name_are_pointed_out(release, tiny_settings, tmp_path, capsys):
    shutil.copy(release / "coco_affective/val2014/COCO_val2014_000000000001.jpg", tmp_path)
    Image.new("RGB", (9, 9)).save(tmp_path / "000000000002.jpg")
    folders = {"images": [tiny_settings.senticap.images, tmp_path]}
    load_senticap(tiny_settings.senticap.model_copy(update=folders), 0)
    assert "different files named 000000000002.jpg, and" in capsys.readouterr().err


def test_an_accent_has_one_spelling_in_sentences_and_lists(tmp_path):
    word = normalize("NFD", "café")
    sentence = {"tokens": ["calm", word], "word_sentiment": [1, 1], "sentiment": 1}
    image = {"filename": "x.jpg", "split": "train", "sentences": [sentence]}
    (tmp_path / "own.json").write_text(json.dumps({"images": [image]}))
    (tmp_path / "pairs.csv").write_text(f"adjective,noun,score\ncalm,{word},1")
    assert read_senticap(tmp_path / "own.json")["text"].item() == "calm café"
    assert read_pairs(tmp_path / "pairs.csv")["noun"].item() == "café"


@pytest.mark.parametrize(
    ("text", "photo"), [("image\tcaption\n7.jpg\tA dog", "7.jpg"), ("A dog\thttp://x", "http://x")]
)
def test_a_tsv_is_a_table_or_conceptual_captions(text, photo, tmp_path):
    (tmp_path / "titles.tsv").write_text(text)
    rows = read_descriptions(tmp_path / "titles.tsv")
    assert rows[["photo", "text"]].to_numpy().tolist() == [[photo, "a dog"]]


@pytest.mark.parametrize(
    "setting", ["corpus", "sentiwordnet", "sentistrength", "sentibank", "counted"]
)
def test_each_file_of_the_pairs_is_checked_before_any_work(setting, tiny_profile, tmp_path):
    (bad := tmp_path / "bad.csv").write_text("id,title\n1,!!!\n")
    changes = ["data.annotations=null", f"senticap.pairs.{setting}={bad}"]
    for profile in (tiny_profile, "sample"):
        (problem,) = check_source(str(profile), overrides=changes).problems
        assert problem.startswith(f"senticap: {bad}")


def test_too_few_factual_words_are_refused_before_training(tiny_settings):
    with pytest.raises(AffectionError, match=r"lower senticap\.min_word_count"):
        load_senticap(tiny_settings.senticap.model_copy(update={"min_word_count": 99}), 0)


def test_sentences_collected_on_its_photos_are_not_called_senticaps(
    release, tiny_settings, tmp_path
):
    text = (release / "senticap_dataset.json").read_text().replace("train2014", "val2014")
    chosen = tiny_settings.senticap.model_copy(update={"dataset": tmp_path / "own.json"})
    for more, expected in [({}, True), ({"study": "its key"}, False)]:
        chosen.dataset.write_text(json.dumps(json.loads(text) | more))
        assert load_senticap(chosen, 0).is_senticap is expected


def test_every_sample_photo_has_marked_rewrites_in_its_own_split():
    chosen = load_settings("sample")
    data, photos = load_senticap(chosen.senticap, 0), read_corpus(chosen.data).photos
    assert data.model_labelled and not data.is_senticap
    assert data.photos["split"].to_dict() == photos.set_index("image_name")["split"].to_dict()
    assert set(data.corpus.annotations.groupby("photo")["emotion"].nunique()) == {3}
    assert set(anps.marked_pairs(data.released).groupby("photo")["emotion"].nunique()) == {2}


def test_mining_equals_tagging_one_caption_at_a_time(monkeypatch):
    monkeypatch.setattr(anps, "TEXTS_AT_ONCE", 150)
    captions, photos = read_descriptions(SAMPLE / "captions.json").head(400), defaultdict(set)
    for photo, text in zip(captions["photo"], captions["text"], strict=True):
        for words, tags in zip(
            pairwise(text.split()), pairwise(universal_tags(text.split())), strict=True
        ):
            if tags == ("ADJ", "NOUN"):
                photos[anps.pair_key(*words)].add(photo)
    mined = anps.mine_pairs(captions, 2)
    expected = {key: len(seen) for key, seen in photos.items() if len(seen) >= 2}
    assert dict(zip(anps.pair_keys(mined), mined["images"], strict=True)) == expected
    assert len(expected) > 10


def test_texts_without_a_pair_give_an_empty_vocabulary():
    mined = anps.mine_pairs(pd.DataFrame({"photo": ["a"], "text": ["it rains"]}), 1)
    pairs = anps.unite(anps.score_pairs(mined))
    assert pairs.empty and anps.offer_pairs(["a dog"], pairs, "positive") == []


def test_a_score_is_the_mean_of_the_two_lexicons(tmp_path):
    (tmp_path / "swn").write_text(SENTIWORDNET)
    (tmp_path / "ss").write_bytes(SENTISTRENGTH.replace("\n", "\r\n").encode("utf-16"))
    two = lexicons(tmp_path / "swn", tmp_path / "ss")
    rows = [
        ("fine", "day"),
        ("glorious", "fines"),
        ("gloria", "day"),
        ("fine", "fine"),
        ("red", "fine"),
    ]
    scored = anps.score_pairs(pd.DataFrame(rows, columns=["adjective", "noun"]), two)
    fine = (0.75 - 0.375 / 2) / 1.5
    assert scored["SentiWordNet"].tolist() == pytest.approx([fine, 0, 0, fine - 0.5, 0])
    assert scored["score"].tolist() == pytest.approx([fine / 2, 0.25, 0, (fine - 0.5) / 2, 0])
    default = anps.score_pairs(table(("happy", "dog", 0), ("ugly", "dog", 0), ("red", "fire", 0)))
    assert {"TextBlob", "VADER"} < set(default) and default["score"].round().tolist() == [1, -1, 0]


@pytest.mark.parametrize(
    ("text", "scores"),
    [
        (SENTIBANK, [0.75, -0.5]),
        ("Positive ANPs:\ncalm lakes\n\nNegative ANPs:\r\nGrim road\n", [1, -1]),
        ("My pairs\nScore;Adjective;Noun\n0,5;Calm;lakes\n\n-1;grim;road", [0.5, -1]),
    ],
)
def test_three_kinds_of_list(text, scores, tmp_path):
    (tmp_path / "pairs").write_text(text)
    expected = table(("calm", "lakes", scores[0]), ("grim", "road", scores[1]))
    pd.testing.assert_frame_equal(read_pairs(tmp_path / "pairs"), expected, check_dtype=False)


def test_uniting_offering_and_recovering():
    mined = table(("calm", "lake", 0.2), ("sad", "dog", -0.5), ("nice", "cat", 0.9))
    pairs = anps.unite(mined, table(("calm", "lakes", 0.75), ("cute", "dog", 0.6)))
    assert pairs["source"].tolist() == ["both", "sentibank", "mined", "mined"]
    captions = ["Two dogs swim in a lake."]
    assert sorted(anps.offer_pairs(captions, pairs, "positive")) == ["calm lakes", "cute dog"]
    assert anps.offer_pairs(captions, pairs, "negative") == ["sad dog"]
    many = table(*((f"a{n}", "dog", 0.5) for n in range(30)))
    offers = [anps.offer_pairs(captions, many, "positive", seed=seed) for seed in (0, 0, 1)]
    assert offers[0] == offers[1] != offers[2] and len(set(offers[0])) == 10

    marked = table(("cute", "dogs", 0), ("cute", "dog", 0), ("sad", "dog", 0), ("odd", "cat", 0))
    counts = anps.recovered(marked.assign(emotion="positive"), pairs).loc["positive"]
    assert counts.tolist() == [3, 3, 2, 1, 1, 1]


def test_marks_tolerate_plurals():
    tokens = ["two", "nice", "dogs", "on", "dead", "grass", "near", "nice", "cats"]
    assert anps.mark_pairs(tokens, ["nice dog", "dead grass"]) == [0, 1, 1, 0, 1, 1, 0, 0, 0]


JSON = st.recursive(
    st.none() | st.integers(-1, 2) | st.sampled_from(["", "train", "a b", "x.jpg"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("raw"), inner),
    max_leaves=3,
)


@settings(max_examples=60)
@given(
    st.sampled_from(
        ["filename", "split", "sentences", "tokens", "word_sentiment", "sentiment", "raw"]
    ),
    JSON,
)
def test_any_damage_to_the_json_is_read_or_refused_clearly(tmp_path_factory, key, value):
    sentence = {"tokens": ["a"], "word_sentiment": [1], "sentiment": 1, "raw": "A."}
    image = {"filename": "x.jpg", "split": "train", "sentences": [sentence]}
    (image if key in image else sentence)[key] = value
    path = tmp_path_factory.getbasetemp() / "fuzzed.json"
    path.write_text(json.dumps({"images": [image]}))
    with suppress(AffectionError):
        row = read_senticap(path).iloc[0]
        assert len(row["text"].split()) == len(row["marks"]) > 0


@settings(max_examples=60)
@given(st.integers(0, 200), st.integers(0, 5), st.text('\t\n _#*-.,0159[]:"', max_size=4))
def test_any_damage_to_a_list_is_read_or_refused_clearly(tmp_path_factory, at, cut, inserted):
    path = tmp_path_factory.getbasetemp() / "fuzzed.txt"
    for text, scores in [
        (SENTIBANK, lambda: read_pairs(path)["score"]),
        (SENTIWORDNET, lambda: [read_sentiwordnet(path)("fine", "a")]),
        (SENTISTRENGTH, lambda: [read_sentistrength(path)("grim", "a")]),
    ]:
        place = at % len(text)
        path.write_text(text[:place] + inserted + text[place + cut :])
        with suppress(AffectionError):
            assert all(abs(score) <= 1 for score in scores())
