"""NLTK's part-of-speech tagger, with its model shipped so that nothing is downloaded.

`penn_tags` and `universal_tags` ask NLTK about one sentence. `tag_words` gives the same tags for a
whole corpus, many times faster, by advancing all sentences one word at a time together.
"""

import json
import lzma
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from nltk.tag.perceptron import PerceptronTagger

MODEL = Path(__file__).with_name("tagger") / "english.json.xz"
BLOCK = 2048  # words scored at once: their scores stay in the processor's cache


def penn_tags(tokens: Sequence[str]) -> list[str]:
    """A Penn Treebank tag (NN, VBZ, ...) for each token of one sentence."""
    return [tag for _, tag in _tagger().tag(list(tokens))]


def universal_tags(tokens: Sequence[str]) -> list[str]:
    """A universal tag (NOUN, VERB, ...) for each token of one sentence."""
    return [_model()["universal"][tag] for tag in penn_tags(tokens)]


def tag_words(texts: Iterable[str]) -> pd.DataFrame:
    """A row per word of cleaned texts: its `sentence` (from 0), the `word`, its universal `tag`."""
    sentences = [text.split() for text in texts]
    lengths = np.array([len(sentence) for sentence in sentences], dtype=int)
    words, vocabulary = pd.factorize(np.array(list(chain.from_iterable(sentences)), dtype=object))
    universal = pd.Categorical([_model()["universal"][tag] for tag in _model()["classes"]])
    return pd.DataFrame(
        {
            "sentence": np.repeat(np.arange(len(lengths)), lengths),
            "word": pd.Categorical.from_codes(words, vocabulary),
            "tag": universal.take(_tag_together(words, lengths, list(vocabulary))),
        }
    )


def _tag_together(words: np.ndarray, lengths: np.ndarray, vocabulary: list[str]) -> np.ndarray:
    """The class of each word of sentences laid end to end; `words` index the vocabulary."""
    tagger, classes = _tagger(), _model()["classes"]
    features, weights = _weights()
    forms = [*map(tagger.normalize, vocabulary), *tagger.START, *tagger.END]
    states = [*classes, *tagger.START]

    def rows(name: str, values: Iterable[str]) -> np.ndarray:
        return np.array([features.get(f"{name} {value}", -1) for value in values], dtype=np.int32)

    suffix = rows("i suffix", (word[-3:] for word in vocabulary))
    prefix = rows("i pref1", (word[0] for word in vocabulary))
    tag_at = {at: rows(f"i{at} tag", states) for at in (-1, -2)}
    tag_pair = np.stack([rows(f"i tag+i-2 tag {state}", states) for state in states])
    tag_word = np.stack([rows(f"i-1 tag+i word {state}", forms) for state in states])
    word_at = {at: rows(f"i{at:+} word" if at else "i word", forms) for at in range(-2, 3)}
    suffix_at = {at: rows(f"i{at:+} suffix", (form[-3:] for form in forms)) for at in (-1, 1)}

    # Each sentence gets NLTK's two markers on either side. Frequent words have a fixed tag.
    starts = np.cumsum(lengths + 4) - lengths - 2
    places = np.arange(len(words)) + 4 * np.repeat(np.arange(len(lengths)), lengths) + 2
    line, tags = np.zeros((2, len(words) + 4 * len(lengths)), dtype=np.int32)
    line[places] = words
    for marker, at in enumerate((starts - 2, starts - 1, starts + lengths, starts + lengths + 1)):
        line[at] = len(vocabulary) + marker
    fixed = pd.Index(classes).get_indexer([tagger.tagdict.get(word, "") for word in vocabulary])
    tags[places] = fixed[words]
    tags[starts - 1], tags[starts - 2] = len(classes), len(classes) + 1

    for step in range(lengths.max(initial=0)):
        waiting = starts[lengths > step] + step
        waiting = waiting[tags[waiting] < 0]
        for at in np.split(waiting, range(BLOCK, len(waiting), BLOCK)):
            word, last, before = line[at], tags[at - 1], tags[at - 2]
            scores = weights[features["bias"]] + weights[suffix[word]]  # (words, classes)
            for row in (  # in NLTK's order, so that even the rounding is the same
                prefix[word],
                tag_at[-1][last],
                tag_at[-2][before],
                tag_pair[last, before],
                word_at[0][word],
                tag_word[last, word],
                word_at[-1][line[at - 1]],
                suffix_at[-1][line[at - 1]],
                word_at[-2][line[at - 2]],
                word_at[1][line[at + 1]],
                suffix_at[1][line[at + 1]],
                word_at[2][line[at + 2]],
            ):
                scores += weights[row]
            tags[at] = len(classes) - 1 - scores[:, ::-1].argmax(1)  # a tie goes to the last
    return tags[places]


@cache
def _model() -> dict[str, Any]:
    return json.loads(lzma.decompress(MODEL.read_bytes()))


@cache
def _tagger() -> PerceptronTagger:
    model = _model()
    return PerceptronTagger.decode_json_obj((model["weights"], model["tagdict"], model["classes"]))


@cache
def _weights() -> tuple[dict[str, int], np.ndarray]:
    """Each feature's row, and the weights (features + 1, classes); row -1 is zero, for unknowns."""
    model = _model()
    columns = {tag: column for column, tag in enumerate(model["classes"])}
    weights = np.zeros((len(model["weights"]) + 1, len(columns)))
    for row, by_tag in enumerate(model["weights"].values()):
        for tag, weight in by_tag.items():
            weights[row, columns[tag]] = weight
    return {feature: row for row, feature in enumerate(model["weights"])}, weights
