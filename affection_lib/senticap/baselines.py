"""SentiCap's two baselines that put an adjective before a noun of the factual caption."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from affection_lib.analysis.anps import safe_pairs, singular
from affection_lib.analysis.safety import is_safe_before
from affection_lib.analysis.tagging import universal_tags

STEPS = 100  # of L-BFGS; the problem is convex and small


def anp_replace(captions: pd.Series, uses: pd.DataFrame, seed: int) -> pd.Series:
    """ANP-Replace: the adjective that `uses`, the marked pairs, most often give the noun."""
    counts = _count(safe_pairs(uses))
    scores = pd.DataFrame([counts.to_numpy()] * len(captions), captions.index, counts.index)
    return _insert(captions, scores, seed)


def anp_scoring(
    captions: pd.Series, uses: pd.DataFrame, vectors: Mapping[str, np.ndarray], seed: int
) -> pd.Series:
    """ANP-Scoring: the adjective that a logistic regression for the noun picks for the photo.

    `captions` is indexed by photo, and `vectors` has those photos' and the photos of `uses`.
    """
    uses = safe_pairs(uses)
    if (pairs := _count(uses).index).empty:
        return captions
    seen, asked = (
        F.normalize(torch.tensor(np.stack([vectors[photo] for photo in photos])), dim=1)
        for photos in (uses["photo"], captions.index)
    )
    chosen = pairs.get_indexer(
        pd.MultiIndex.from_arrays([uses["noun"].map(singular), uses["adjective"]])
    )
    nouns, centre = torch.tensor(pairs.codes[0].astype(int)), seen.mean(0)
    spread = (seen - centre).norm(dim=1).mean().clamp(min=1e-6)
    weights, bias = _regress((seen - centre) / spread, torch.tensor(chosen), nouns)
    scores = F.linear((asked - centre) / spread, weights, bias)
    return _insert(captions, pd.DataFrame(scores.numpy(), captions.index, pairs), seed)


def _count(uses: pd.DataFrame) -> pd.Series:
    return uses.groupby([uses["noun"].map(singular), "adjective"]).size()


def _regress(vectors: Tensor, chosen: Tensor, nouns: Tensor) -> tuple[Tensor, Tensor]:
    """A weight vector and a bias for each pair. A softmax runs over the pairs of one noun."""
    weights = torch.zeros(len(nouns), vectors.shape[1], requires_grad=True)
    bias = torch.zeros(len(nouns), requires_grad=True)
    rivals = nouns[chosen][:, None] == nouns
    optimiser = torch.optim.LBFGS(
        [weights, bias], max_iter=STEPS, history_size=10, line_search_fn="strong_wolfe"
    )

    def objective() -> Tensor:
        optimiser.zero_grad()
        logits = F.linear(vectors, weights, bias).masked_fill(~rivals, -torch.inf)
        loss = F.cross_entropy(logits, chosen, reduction="sum") + weights.square().sum() / 2
        loss.backward()
        return loss

    optimiser.step(objective)
    return weights.detach(), bias.detach()


def _insert(captions: pd.Series, scores: pd.DataFrame, seed: int) -> pd.Series:
    """Draw one of each caption's nouns that has a pair, and give it its best safe adjective.

    `scores` is [photos, (noun, adjective)]. One seed draws the same nouns for both baselines.
    """
    random, changed = np.random.default_rng(seed), []
    known = set(scores.columns.get_level_values(0))
    for caption, (_, row) in zip(captions, scores.iterrows(), strict=True):
        words = caption.split()
        tags = universal_tags(words)
        choices = {
            at: [a for a in row[singular(word)].index if is_safe_before(a, words[at:], tags[at:])]
            for at, word in enumerate(words)
            if tags[at] == "NOUN" and singular(word) in known
        }
        if places := [at for at, adjectives in choices.items() if adjectives]:
            at = int(random.choice(places))
            adjective = row[singular(words[at])][choices[at]].idxmax()
            before = words[at - 1] if at else ""
            if before in ("a", "an"):
                words[at - 1] = "an" if adjective[0] in "aeiou" else "a"
            words[at:at] = [adjective] * (before != adjective)
        changed.append(" ".join(words))
    return pd.Series(changed, captions.index, dtype=str)
