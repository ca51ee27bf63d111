"""SentiCap (Mathews, Xie and He 2016) and the two networks that it is compared with.

`CNNRNN` is one factual stream. `RNNTransfer` freezes it and tunes a copy on sentences with
sentiment. `SentiCap` runs both, and a switch decides word by word how much each is heard.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from affection_lib.data.corpus import Corpus
from affection_lib.models.base import PHOTOS_PER_BATCH, Loss, predicting
from affection_lib.models.batches import Batch, Rows
from affection_lib.senticap.streams import StreamSpeaker
from affection_lib.settings import ClipSettings, FactualSettings, SentimentSettings, StreamSettings
from affection_lib.speakers.speaker import Memory, State, WordSpeaker

NEVER = -1e4  # a logit; minus infinity would have no gradient


class CNNRNN(StreamSpeaker, WordSpeaker):
    def __init__(
        self,
        settings: FactualSettings,
        streams: StreamSettings,
        clip: ClipSettings,
        words: list[str],
    ) -> None:
        super().__init__(settings, streams, clip, words, [])
        del self.config["labels"]  # not an argument here
        self.factual = self.new_stream()

    @property
    def output(self) -> nn.Linear:  # type: ignore[override]
        return self.factual.output

    def start(self, photos: Tensor, emotions: Tensor, rows: Rows) -> tuple[Memory, State]:
        return self.vectors(photos), self.factual.start(rows)

    def step(self, memory: Memory, state: State, words: Tensor, rows: Rows) -> tuple[Tensor, State]:
        state = self.factual.step(memory, state, words, rows)
        return self.factual.logits(state[0]), state

    def forward(self, batch: Batch) -> Tensor:
        return self.factual.logits(self.factual.read_along(self.vectors(batch.photos), batch))

    def loss(self, batch: Batch) -> Loss:
        nll = F.cross_entropy(self(batch), batch.words, reduction="none")
        return Loss(batch.per_caption(nll.sum()), nll.mean(), len(nll))


class RNNTransfer(StreamSpeaker):
    """`labels` is its one polarity. The factual stream knows only the first `known` words."""

    def __init__(
        self,
        settings: SentimentSettings,
        streams: StreamSettings,
        clip: ClipSettings,
        words: list[str],
        labels: list[str],
        known: int,
    ) -> None:
        super().__init__(settings, streams, clip, words, labels, known=known)
        self.factual, self.sentiment, self.known = self.new_stream(), self.new_stream(), known
        self.factual.requires_grad_(False)
        self.factual.dropout.p = 0

    @classmethod
    def from_factual(
        cls, trained: CNNRNN, settings: SentimentSettings, polarity: str, nearest: Mapping[str, str]
    ) -> Self:
        """Both streams as copies of a trained one. A new word copies its `nearest` known word."""
        old = trained.vocabulary
        words = [*old.words, *nearest]
        model = cls(settings, trained.streams, trained.clip, words, [polarity], len(old))
        source = [*range(len(old)), *(old.ids[word] for word in nearest.values())]
        weights = trained.factual.state_dict()
        weights |= {
            key: weights[key][source] for key in weights if key.startswith(("embed", "output"))
        }
        for stream in (model.factual, model.sentiment):
            stream.load_state_dict(weights)
        model.centre.copy_(trained.centre)
        return model

    def start(self, photos: Tensor, emotions: Tensor, rows: Rows) -> tuple[Memory, State]:
        return self.vectors(photos), self.sentiment.start(rows)

    def step(self, memory: Memory, state: State, words: Tensor, rows: Rows) -> tuple[Tensor, State]:
        state = self.sentiment.step(memory, state, words, rows)
        return self.sentiment.logits(state[0]), state

    def distance(self) -> Tensor:
        """The squared distance between the two streams' parameters."""
        pairs = zip(self.sentiment.parameters(), self.factual.parameters(), strict=True)
        return torch.stack([F.mse_loss(*pair, reduction="sum") for pair in pairs]).sum()

    def forward(self, batch: Batch) -> Tensor:
        return self.sentiment.logits(self.sentiment.read_along(self.vectors(batch.photos), batch))

    def word_losses(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """For each of `batch.words`, its term of the objective and minus its log-probability."""
        nll = F.cross_entropy(self(batch), batch.words, reduction="none")
        return nll, nll

    def loss(self, batch: Batch) -> Loss:
        """The sum over the batch, with the distance once, divided by its number of sentences."""
        terms, nll = self.word_losses(batch)
        penalty = self.settings.lambda_theta / 2 * self.distance() / batch.captions
        return Loss(batch.per_caption(terms.sum()) + penalty, nll.mean(), len(nll))


class SentiCap(RNNTransfer):
    def __init__(
        self,
        settings: SentimentSettings,
        streams: StreamSettings,
        clip: ClipSettings,
        words: list[str],
        labels: list[str],
        known: int,
    ) -> None:
        super().__init__(settings, streams, clip, words, labels, known)
        self.switch = nn.Linear(2 * streams.hidden_size, 1, bias=False)
        nn.init.zeros_(self.switch.weight)

    def mix(self, factual: Tensor, sentiment: Tensor) -> tuple[Tensor, Tensor]:
        """From the streams' hidden states, log gamma [2, N] and each one's log p [2, N, words]."""
        lean = self.switch(torch.cat([factual, sentiment], dim=1)).float().squeeze(1)
        logits = self.factual.logits(factual)
        logits[:, self.known :] = NEVER
        log_p = torch.stack([logits, self.sentiment.logits(sentiment)]).log_softmax(2)
        return F.logsigmoid(torch.stack([lean, -lean])), log_p

    def start(self, photos: Tensor, emotions: Tensor, rows: Rows) -> tuple[Memory, State]:
        return self.vectors(photos), (*self.factual.start(rows), *self.sentiment.start(rows))

    def step(self, memory: Memory, state: State, words: Tensor, rows: Rows) -> tuple[Tensor, State]:
        factual = self.factual.step(memory, state[:2], words, rows)
        sentiment = self.sentiment.step(memory, state[2:], words, rows)
        log_gamma, log_p = self.mix(factual[0], sentiment[0])
        return (log_gamma[..., None] + log_p).logsumexp(0), (*factual, *sentiment)

    def read_along(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Teacher forcing: `mix` before each of `batch.words`."""
        photos = self.vectors(batch.photos)
        return self.mix(
            *(part.read_along(photos, batch) for part in (self.factual, self.sentiment))
        )

    def forward(self, batch: Batch) -> Tensor:
        log_gamma, log_p = self.read_along(batch)
        return (log_gamma[..., None] + log_p).logsumexp(0)

    def word_losses(self, batch: Batch) -> tuple[Tensor, Tensor]:
        log_gamma, log_p = self.read_along(batch)
        log_p = log_p.gather(2, batch.words.expand(2, -1)[..., None]).squeeze(2)  # [2, M]
        eta = batch.targets[batch.places.photo, batch.places.slot]
        log_mixture = (log_gamma + log_p).logsumexp(0)
        log_switch = eta * log_gamma[1] + (1 - eta) * log_gamma[0]
        weight = 1 + self.settings.lambda_eta * eta
        return -weight * (log_mixture + self.settings.lambda_gamma * log_switch), -log_mixture

    def switches(self, corpus: Corpus, captions: pd.DataFrame, cache: Path | None) -> pd.Series:
        """For a `caption` of each distinct `photo`, the sentiment stream's gamma at each word."""
        rows = pd.DataFrame({"photo": captions["photo"], "text": captions["caption"]})
        rows["marks"] = [[0] * len(text.split()) for text in rows["text"]]
        gammas: list[np.ndarray] = []
        with predicting(self):
            for batch in self.to_examples(rows, corpus, cache).batches(PHOTOS_PER_BATCH):
                log_gamma, _ = self.read_along(batch)  # the batch is in order of length
                gamma = batch.places.spread(log_gamma[1].exp(), len(batch.lengths))
                gammas += list(gamma[batch.rows.photo.argsort()].cpu().numpy())
        places = map(self.vocabulary.places, rows["text"])
        by_word = [gamma[np.argsort(order)] for gamma, order in zip(gammas, places, strict=True)]
        return pd.Series(by_word, rows.index, dtype=object)
