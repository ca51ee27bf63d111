"""The trained listener: text and image encoders that meet in one space."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from affection_lib.data.corpus import Corpus
from affection_lib.data.images import Photos
from affection_lib.data.text import PAD, UNK, Vocabulary, as_texts, cleaned_texts
from affection_lib.models.base import Loss, Model, choices, over_texts, predicting
from affection_lib.models.batches import Batch, Examples
from affection_lib.models.encoders import grid_encoder
from affection_lib.settings import ClipSettings, ListenerSettings, Settings

MAX_WORDS = 128
HEADS = 4
EMBEDDING_SCALE = 0.05  # small enough for a short training to outgrow


def contrastive_loss(logits: Tensor, owner: Tensor) -> Tensor:
    """Cross-entropy both ways over [captions, photos]; `owner` gives each caption's photo.

    A caption must pick its photo among the batch's. A photo must pick that caption against the
    captions of *other* photos only: its own captions are never each other's negatives.
    """
    rivals = logits.T[owner]  # [captions, captions]: row i scores every caption on i's photo
    index = torch.arange(len(owner), device=owner.device)
    siblings = (owner[:, None] == owner) & (index[:, None] != index)
    to_caption = F.cross_entropy(rivals.masked_fill(siblings, -torch.inf), index)
    return (F.cross_entropy(logits, owner) + to_caption) / 2


class Listener(Model):
    section = "listener"

    def __init__(
        self, settings: ListenerSettings, clip: ClipSettings, vocabulary: Vocabulary
    ) -> None:
        super().__init__(settings, clip=clip, vocabulary=vocabulary)
        self.vocabulary = vocabulary
        width, dropout = settings.width, settings.dropout
        self.encoder = grid_encoder(settings.encoder, clip)
        self.from_photo = nn.Sequential(
            nn.LayerNorm(self.encoder.width),
            nn.Dropout(dropout),
            nn.Linear(self.encoder.width, width),
        )
        self.embed = nn.Embedding(len(vocabulary), width)
        nn.init.normal_(self.embed.weight, std=EMBEDDING_SCALE)
        self.dropout = nn.Dropout(dropout)
        if settings.text_encoder == "lstm":
            self.lstm = nn.LSTM(width, width, settings.layers, batch_first=True)
        else:
            self.positions = nn.Parameter(torch.zeros(MAX_WORDS, width))
            layer = nn.TransformerEncoderLayer(width, HEADS, 4 * width, dropout, batch_first=True)
            self.transformer = nn.TransformerEncoder(
                layer, settings.layers, enable_nested_tensor=False
            )
        self.from_text = nn.Linear(width, width)

    @classmethod
    def build(cls, corpus: Corpus, settings: Settings) -> Self:
        words = Vocabulary.from_texts(corpus.rows("train")["text"], settings.data.min_word_count)
        return cls(settings.listener, settings.clip, words)

    def look(self, photos: Tensor) -> Tensor:
        return F.normalize(self.from_photo(self.encoder(photos).mean(1)).float(), dim=1)

    def read(self, tokens: Tensor) -> Tensor:
        padding, words = tokens == PAD, self.dropout(self.embed(tokens))
        if self.settings.text_encoder == "lstm":
            states, _ = self.lstm(words)
        else:
            words = words + self.positions[: tokens.shape[1]]
            states = self.transformer(words, src_key_padding_mask=padding)
        mean = states.masked_fill(padding[..., None], 0).sum(1) / (~padding).sum(1, keepdim=True)
        return F.normalize(self.from_text(mean).float(), dim=1)

    def encode(self, texts: Iterable[str]) -> list[list[int]]:
        return [self.vocabulary.encode(text)[:MAX_WORDS] or [UNK] for text in texts]

    def examples(self, corpus: Corpus, split: str, cache: Path | None) -> Examples:
        rows, inputs = corpus.rows(split), self.encoder.inputs(corpus, cache)
        tokens = self.encode(rows["text"].tolist())
        return Examples(tokens, np.zeros(len(rows)), rows["photo"].tolist(), inputs)

    def forward(self, batch: Batch) -> Tensor:
        """Logits [captions, photos]. The negatives are the whole batch's."""
        texts, photos = batch.gather(self.read(batch.tokens)), batch.gather(self.look(batch.photos))
        return (texts @ photos.T).float() / self.settings.temperature

    def loss(self, batch: Batch) -> Loss:
        loss = contrastive_loss(self(batch), batch.owners)
        return Loss(loss, loss, len(batch.tokens))

    def choose(self, texts: str | Sequence[str], photos: Photos) -> pd.DataFrame:
        """Which photo each text means: a row per text, a probability per photo."""
        texts, seen = as_texts(texts), self.embed_photos(photos)
        cosines = self.embed_texts(texts) @ seen.to_numpy().T
        return choices(cosines / self.settings.temperature, texts, seen.index.tolist())

    def embed_texts(self, texts: str | Iterable[str], raw: bool = True) -> np.ndarray:
        """[texts, width]. A corpus's `text` is not `raw`."""
        with predicting(self):
            return over_texts(self.read, self.encode(cleaned_texts(texts, raw)))

    def embed_photos(
        self, photos: Photos, corpus: Corpus | None = None, cache: Path | None = None
    ) -> pd.DataFrame:
        """A row per photo. With a `corpus`, give its keys."""
        with predicting(self):
            return self.encoder.over_photos(self.look, photos, corpus, cache)
