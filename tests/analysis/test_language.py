import math

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from textblob import TextBlob

from affection_lib.analysis import language, tagging
from affection_lib.analysis.reactions import census
from affection_lib.data.comparison import read_coco
from affection_lib.data.text import clean
from affection_lib.report.names import published

WORDS = "the a dog dogs runs running i me 's light that 1999 3.5 well-lit Paris zzyx é 猫 of can"
SENTENCES = st.lists(st.sampled_from(WORDS.split()), max_size=9).map(" ".join)


@pytest.fixture(scope="module")
def coco():
    return read_coco()


@pytest.fixture(scope="module")
def some_coco(coco):
    rows = coco.sort_values("photo").head(1500).sample(frac=1, random_state=0)
    return rows.assign(text=rows["utterance"].map(clean))


def test_tags_of_nltks_documented_example():
    tokens = ["The", "red", "cat"]
    assert tagging.penn_tags(tokens) == ["DT", "JJ", "NN"]
    assert tagging.universal_tags(tokens) == ["DET", "ADJ", "NOUN"]


def assert_tagged_as_by_nltk(texts):
    expected = [
        [number, word, tag]
        for number, text in enumerate(texts)
        for word, tag in zip(text.split(), tagging.universal_tags(text.split()), strict=True)
    ]
    assert tagging.tag_words(texts).to_numpy().tolist() == expected


@settings(derandomize=True, max_examples=80, deadline=None)
@given(st.lists(SENTENCES, max_size=6))
def test_batch_tagger_equals_nltk_on_odd_sentences(texts):
    assert_tagged_as_by_nltk(texts)


def test_batch_tagger_equals_nltk_on_real_captions(some_coco, monkeypatch):
    monkeypatch.setattr(tagging, "BLOCK", 100)
    assert_tagged_as_by_nltk(some_coco["text"].tolist())


def test_concreteness_skips_articles_and_takes_whole_two_word_entries():
    def entries(text):
        return [entry for entry, _ in language.rated_words(text)]

    assert language.concreteness("the bird a freedom zzyx") == pytest.approx((5 + 2.34) / 2)
    assert entries("an ice cream null") == ["ice cream", "null"]
    assert entries("nice cream") == ["nice", "cream"]
    assert math.isnan(language.concreteness("the zzyx"))


def test_subjectivity_is_textblobs_and_valence_has_its_sign(some_coco):
    for text in [*some_coco["text"].head(200), "the painting is not very nice", ""]:
        assert language.subjectivity(text) == TextBlob(text).subjectivity
    assert language.valence("i hate it") < language.valence("a table") == 0
    assert language.valence("i love it") > 0


def test_measuring_in_parallel_jobs_equals_a_plain_loop(some_coco, monkeypatch):
    monkeypatch.setattr(language, "CAPTIONS_PER_JOB", 400)
    captions, photos = language.measure(some_coco)
    tags = [tagging.universal_tags(text.split()) for text in some_coco["text"]]
    assert captions.index.equals(some_coco.index)
    assert captions["verbs"].tolist() == [row.count("VERB") for row in tags]
    assert captions["valence"].tolist() == [language.valence(text) for text in some_coco["text"]]
    nouns = {}
    for photo, text, row in zip(some_coco["photo"], some_coco["text"], tags, strict=True):
        tagged = zip(text.split(), row, strict=True)
        nouns.setdefault(photo, set()).update(word for word, tag in tagged if tag == "NOUN")
    assert photos["nouns"].tolist() == [len(words) for words in nouns.values()]


def test_summaries_of_a_corpus_small_enough_to_count():
    rows = pd.DataFrame(
        {"photo": ["a", "a", "b"], "text": ["the bird", "the bird in a cage", "zzyx"]}
    )
    captions, photos = language.measure(rows)
    means = language.averages(captions).set_index("measure")
    assert means.at["words", "value"] == pytest.approx(8 / 3)
    assert means.at["neutral", "value"] == 100
    assert means.at["concreteness", "n"] == 2
    nouns = language.richness(photos).query("measure == 'nouns'").set_index("per")["value"]
    assert nouns.to_dict() == {"photo": 1.5, "caption": 1.0}
    totals = language.histograms(captions).groupby("measure")["share"].sum()
    assert totals.tolist() == pytest.approx([100] * 3)


def test_text_without_photos_or_rated_words():
    captions, photos = language.measure(pd.DataFrame({"photo": "", "text": ["zzz", "qqq"]}))
    assert language.richness(photos).empty
    assert "concreteness" not in language.averages(captions)["measure"].tolist()


def test_another_script_is_counted_and_not_tagged():
    captions, _ = language.measure(pd.DataFrame({"photo": "", "text": ["小 猫", "大 黑 犬 叫"]}))
    means = language.averages(captions).set_index("measure")
    assert means.at["words", "value"] == 3 and means["value"].drop("words").isna().all()
    assert "only English" in means.at["concreteness", "note"]


def test_nouns_rank_by_emotions_and_must_be_tangible():
    texts = ["the idea of a dog", "the idea of a dog", "an idea", "a cat", "a cat", "a cat"]
    emotions = ["awe", "fear", "anger", "awe", "awe", "awe"]
    ranking = language.rank_nouns(pd.DataFrame({"text": texts, "emotion": emotions}))
    assert ranking[["word", "emotions"]].to_numpy().tolist() == [["dog", 2], ["cat", 1]]


def test_census_leaves_out_what_has_no_column():
    rows = pd.DataFrame({"photo": ["a", "a", "b"], "text": ["x y", "y", "z"], "emotion": "awe"})
    counts = census(rows.assign(workerid="", dataset="", split=["test", "test", "train"]))
    expected = {"explanations": 3, "images": 2, "fewest_per_image": 1, "emotions": 1}
    expected |= {"vocabulary": 3, "test_explanations": 2, "train": 1, "test": 1}
    assert counts.to_dict() == expected


def test_a_quarter_of_coco_agrees_with_the_paper(coco):
    assert (len(coco), coco["photo"].nunique()) == (616_767, 123_287)
    rows = coco.iloc[::4]
    captions = language.measure(rows.assign(text=rows["utterance"].map(clean))).captions
    means = language.averages(captions).set_index("measure")["value"]
    for part in ("words", *language.PARTS.values()):
        assert means[part] == pytest.approx(float(published(f"table1.coco.{part}")), abs=0.06)
    for name, margin in {"concreteness": 0.03, "subjectivity": 0.01, "neutral": 1}.items():
        assert means[name] == pytest.approx(float(published(f"{name}.coco")), abs=margin)
