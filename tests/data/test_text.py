import pytest
from hypothesis import given
from hypothesis import strategies as st

from affection_lib.data.text import UNK, Vocabulary, as_sentence, clean, correct_spelling, tokenise


@pytest.mark.parametrize(
    ("raw", "cleaned"),
    [
        ("The rabbit's ears", "the rabbit 's ears"),
        ("the outlet's cord; let's go", "the outlet 's cord let us go"),
        ("I'd love it", "i would love it"),
        ("I'd never seen it, I'd need one", "i had never seen it i would need one"),
        ("I don\u2019t, can't, CANNOT & won't", "i do not can not can not and will not"),
        ("it's been fun and it's over", "it has been fun and it is over"),
        ("3.5 miles, 1,000 birds.Wow", "3.5 miles 1,000 birds wow"),
        ("a 'nice' (dog)--so-so", "a nice dog so so"),
        ("the dogs' 'safe' place", "the dogs safe place"),
        ("does n't see the dog 's ball .", "does not see the dog 's ball"),
        ("Cafe\u0301\r\n\tau lait", "café au lait"),
        ("यह सुंदर है", "यह सुंदर है"),
        ("!!!", ""),
    ],
)
def test_cleaning(raw, cleaned):
    assert clean(raw) == cleaned


@given(st.text())
def test_tokens_are_never_empty_and_hold_no_space_or_markup(text):
    tokens = tokenise(text)
    assert clean(text).split() == tokens
    assert not set("".join(tokens)) & set("<>|")


@given(
    st.lists(st.sampled_from(["Dog's", "it's", "I'd", "isn't", "3.5", "-", "a", "?!", "o'clock"]))
)
def test_cleaning_twice_changes_nothing(words):
    assert clean(clean(" ".join(words))) == clean(" ".join(words))


def test_spelling_mends_slips_and_spares_new_and_regional_words():
    common = ["the beautiful self series ovid wife colour"] * 5 + ["color"] * 4
    rare = ["teh beautifull selfie selfies covid wifi", "zebra xylograf 3.5"]
    assert correct_spelling(common + rare) == [
        *common,
        "the beautiful selfie selfies covid wifi",
        rare[1],
    ]


def test_the_vocabulary_has_the_releases_special_ids_and_first_appearance_order():
    vocabulary = Vocabulary.from_texts(["b a <eos> c", "a b <eos>"], min_count=2)
    assert vocabulary.words == ["<pad>", "<sos>", "<eos>", "<unk>", "b", "a"]
    assert vocabulary.encode("a c <eos>") == [5, UNK, UNK]


def test_a_sentence_gets_its_capitals_and_its_full_stop():
    assert as_sentence("the dog 's face says i am in it") == "The dog's face says I am in it."
    assert [as_sentence(clean(text)) for text in ("海很美", "")] == ["海很美", ""]


@given(st.text("aisß'é海 1", max_size=12))
def test_cleaning_undoes_that(text):
    assert clean(as_sentence(clean(text))) == clean(clean(text))
