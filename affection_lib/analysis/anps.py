"""Adjective-noun pairs (ANPs): mining, scoring, offering and finding them.

A table of pairs has the columns `adjective`, `noun` and, once scored, `score` from -1 to 1. Two
pairs are the same if their `pair_key` is, so "nice dogs" is "nice dog".
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from itertools import chain, groupby, pairwise

import numpy as np
import pandas as pd
from textblob.en.inflect import pluralize, singularize

from affection_lib.analysis.language import concreteness_ratings
from affection_lib.analysis.safety import is_safe
from affection_lib.analysis.sentiment import Lexicon, lexicons, read_pairs
from affection_lib.analysis.tagging import tag_words, universal_tags
from affection_lib.base.progress import in_batches
from affection_lib.data.descriptions import read_descriptions
from affection_lib.data.text import as_texts, tokenise
from affection_lib.settings import PairSettings

TEXTS_AT_ONCE = 100_000
SIGNS = {"positive": 1, "negative": -1}
PLURALS = {"$": "s", "(?<=[sxzho])$": "es", "y$": "ies", "fe?$": "ves", "man$": "men"}


@cache
def singular(noun: str) -> str:
    """The rules would turn "grass" into "gras", so only a dictionary word is accepted."""
    form = singularize(noun)
    return form if form in concreteness_ratings() else noun


def pair_key(adjective: str, noun: str) -> str:
    return f"{adjective} {singular(noun)}"


def pair_keys(pairs: pd.DataFrame) -> pd.Series:
    return pd.Series(map(pair_key, pairs["adjective"], pairs["noun"]), pairs.index, dtype=str)


def mine_pairs(captions: pd.DataFrame, min_images: int) -> pd.DataFrame:
    """Adjectives directly before a noun, in the cleaned `text` of at least so many `photo`s.

    The commonest come first, with the number of their `images` and their noun's commonest form.
    """
    photos, found = pd.factorize(captions["photo"])[0], []
    for rows in in_batches(range(len(captions)), TEXTS_AT_ONCE, "Mining pairs"):
        words = tag_words(captions["text"].iloc[rows[0] : rows[-1] + 1].tolist())
        after = words.shift(-1)
        together = words["sentence"] == after["sentence"]
        at = together & (words["tag"] == "ADJ") & (after["tag"] == "NOUN")
        pairs = pd.DataFrame({"adjective": words["word"][at], "noun": after["word"][at]})
        found.append(pairs.astype(str).assign(photo=photos[rows[0] + words["sentence"][at]]))
    uses = pd.concat(found, ignore_index=True)
    forms = uses.value_counts(["adjective", "noun"]).sort_index()
    forms = forms.sort_values(ascending=False, kind="stable").index.to_frame(index=False)
    forms = forms.assign(key=pair_keys(forms))
    images = uses.merge(forms).groupby("key")["photo"].nunique()
    pairs = forms.drop_duplicates("key").join(images.rename("images"), on="key")
    pairs = pairs[pairs["images"] >= min_images].drop(columns="key")
    return pairs.sort_values("images", ascending=False, kind="stable", ignore_index=True)


def score_pairs(pairs: pd.DataFrame, by: Mapping[str, Lexicon] | None = None) -> pd.DataFrame:
    """Add a column for each lexicon, and their mean as `score`.

    A lexicon adds the noun's score to the adjective's, as Visual SentiBank does, up to 1 either
    way. Under an adjective that it takes for neutral it gives 0, or "red fire" would be negative.
    """
    columns = {}
    for name, lexicon in (by or lexicons()).items():
        adjectives = np.array([lexicon(word, "a") for word in pairs["adjective"]], dtype=float)
        nouns = np.array([lexicon(singular(word), "n") for word in pairs["noun"]], dtype=float)
        columns[name] = (adjectives + nouns * (adjectives != 0)).clip(-1, 1)
    return pairs.assign(**columns, score=np.mean(list(columns.values()), axis=0))


def unite(mined: pd.DataFrame, sentibank: pd.DataFrame | None = None) -> pd.DataFrame:
    """Each pair once, with its `source`: mined, sentibank or both. SentiBank's score wins."""
    tables = {"sentibank": sentibank, "mined": mined}
    columns = ["adjective", "noun", "score", "source"]
    given = [rows.assign(source=name)[columns] for name, rows in tables.items() if rows is not None]
    pairs = pd.concat(given, ignore_index=True)
    keys = pair_keys(pairs)
    pairs.loc[pairs.groupby(keys)["source"].transform("nunique") > 1, "source"] = "both"
    return pairs[~keys.duplicated()].reset_index(drop=True)


def build_vocabulary(settings: PairSettings) -> pd.DataFrame:
    """Mine, score and unite in one call. Notebook 09 takes the same steps one by one."""
    mined = mine_pairs(read_descriptions(settings.corpus), settings.min_images)
    scored = score_pairs(mined, lexicons(settings.sentiwordnet, settings.sentistrength))
    sentibank = read_pairs(settings.sentibank) if settings.sentibank else None
    return unite(scored[scored["score"].abs() >= settings.min_score], sentibank)


def safe_pairs(pairs: pd.DataFrame) -> pd.DataFrame:
    """The rows that may be offered or inserted. Counting and marking use them all."""
    safe = map(is_safe, pairs["adjective"].tolist(), pairs["noun"].tolist())
    return pairs[np.fromiter(safe, bool)]


def left_out(pairs: pd.DataFrame) -> str:
    """How many distinct pairs `safe_pairs` drops, in words."""
    every, kept = (pair_keys(rows).nunique() for rows in (pairs, safe_pairs(pairs)))
    return f"Pairs left out as possibly sexual or degrading: {every - kept:,} of {every:,}."


def offer_pairs(
    captions: str | Sequence[str],
    pairs: pd.DataFrame,
    polarity: str,
    count: int = 10,
    seed: int = 0,
) -> list[str]:
    """A seeded draw of safe pairs of one polarity for the nouns of a photo's captions.

    It favours strong pairs, and nouns that several captions name. There may be fewer than `count`.
    """
    pairs, captions = safe_pairs(pairs), as_texts(captions)
    tagged = (zip(words, universal_tags(words), strict=True) for words in map(tokenise, captions))
    nouns = Counter(singular(word) for word, tag in chain.from_iterable(tagged) if tag == "NOUN")
    mentions = np.array([nouns[singular(noun)] for noun in pairs["noun"].tolist()], dtype=float)
    weights = mentions * (SIGNS[polarity] * pairs["score"].to_numpy(float)).clip(0) ** 3
    if not (count := min(count, int(np.count_nonzero(weights)))):
        return []
    drawn = np.random.default_rng(seed).choice(len(pairs), count, False, weights / weights.sum())
    return (pairs["adjective"].iloc[drawn] + " " + pairs["noun"].iloc[drawn]).tolist()


def mark_pairs(tokens: Sequence[str], pairs: Iterable[str]) -> list[int]:
    """1 on the words of each of these "adjective noun" pairs, and 0 on the other tokens.

    The noun may be in either number. A hyphenated pair has more than two words.
    """
    marks = [0] * len(tokens)
    for *before, noun in filter(None, map(tokenise, pairs)):
        for start, word in enumerate(tokens[len(before) :]):
            end = start + len(before)
            if list(tokens[start:end]) == before and _same_noun(word, noun):
                marks[start : end + 1] = [1] * (len(before) + 1)
    return marks


def _same_noun(one: str, other: str) -> bool:
    """Plurals are tried too, since the rules for the singular miss "pies" and "shelves"."""
    return singular(one) == singular(other) or any(
        many in (pluralize(noun), *(re.sub(end, new, noun) for end, new in PLURALS.items()))
        for noun, many in [(one, other), (other, one)]
    )


def marked_pairs(sentences: pd.DataFrame) -> pd.DataFrame:
    """A row for each run of exactly two marked words, with its sentence's `photo` and `emotion`."""
    rows = []
    for photo, emotion, text, marks in sentences[["photo", "emotion", "text", "marks"]].to_numpy():
        for marked, run in groupby(zip(marks, text.split(), strict=True), lambda word: word[0]):
            if marked and len(words := [word for _, word in run]) == 2:
                rows.append((photo, emotion, *words))
    return pd.DataFrame(rows, columns=["photo", "emotion", "adjective", "noun"], dtype=str)


def pairs_in(texts: Iterable[str], pairs: pd.DataFrame) -> list[set[str]]:
    """For each cleaned text, the keys of the `pairs` that it holds."""
    keys = set(pair_keys(pairs))
    return [{pair_key(*words) for words in pairwise(text.split())} & keys for text in texts]


def of_polarity(pairs: pd.DataFrame, polarity: str) -> pd.DataFrame:
    return pairs[SIGNS[polarity] * pairs["score"] > 0]


def recovered(marked: pd.DataFrame, pairs: pd.DataFrame) -> pd.DataFrame:
    """By polarity, how many distinct marked pairs a united vocabulary has, and with which sign."""
    known, rows = pairs.set_index(pair_keys(pairs)), {}
    for polarity, sign in SIGNS.items():
        uses = pair_keys(marked[marked["emotion"] == polarity])
        found = known.reindex(uses.unique())
        rows[polarity] = {
            "in the vocabulary": len(of_polarity(pairs, polarity)),
            "marked in the sentences": len(found),
            "recovered": found["score"].notna().sum(),
            "recovered with that polarity": (sign * found["score"] > 0).sum(),
            "recovered by mining": found["source"].isin(["mined", "both"]).sum(),
            "recovered by SentiBank": found["source"].isin(["sentibank", "both"]).sum(),
        }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("polarity")
