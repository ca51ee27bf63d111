"""SentiCap's building block: an LSTM that sees the photo once, and its way of reading text."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from affection_lib.base.errors import AffectionError
from affection_lib.data.corpus import Corpus
from affection_lib.data.descriptions import FACTUAL
from affection_lib.data.text import SOS, SPECIALS, Vocabulary
from affection_lib.models.batches import Batch, Examples, Rows, by_word, live_rows
from affection_lib.models.encoders import PhotoVector, shared_clip
from affection_lib.settings import ClipSettings, FactualSettings, StreamSettings
from affection_lib.speakers.speaker import Speaker, State

PHOTOS_FOR_A_MEAN = 10_000


PREFIX = "the word "


@dataclass
class Reading(Vocabulary):
    """Unknown words are deleted, and a sentence may be read from its last word to its first."""

    right_to_left: bool = True

    def places(self, text: str) -> list[int]:
        """Which of a text's words are read, in the order of reading."""
        known = [place for place, word in enumerate(text.split()) if word in self.ids]
        return known[::-1] if self.right_to_left else known

    def encode(self, text: str) -> list[int]:
        words = text.split()
        return [self.ids[words[place]] for place in self.places(text)]

    def decode(self, ids: Iterable[int]) -> str:
        return super().decode(list(ids)[:: -1 if self.right_to_left else 1])


def lstm_unit(gates: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    """From T [x; h], of shape [N, 4 * size], to the next h and c. No tanh lies between them."""
    size = cell.shape[1]
    admit, keep, show = gates[:, : 3 * size].sigmoid().chunk(3, dim=1)
    cell = keep * cell + admit * gates[:, 3 * size :].tanh()
    return show * cell, cell


class Stream(nn.Module):
    def __init__(self, settings: StreamSettings, width: int, words: int) -> None:
        super().__init__()
        inputs, hidden = settings.embedding_size, settings.hidden_size
        self.see = nn.Linear(width, inputs)
        self.embed = nn.Embedding(words, inputs)
        self.from_input = nn.Linear(inputs, 4 * hidden, bias=False)  # the two halves of T
        self.from_hidden = nn.Linear(hidden, 4 * hidden, bias=False)
        self.output = nn.Linear(hidden, words)
        self.dropout = nn.Dropout(settings.dropout)

    def inputs(self, photos: Tensor, words: Tensor, photo: Tensor) -> Tensor:
        """The embeddings of words [N]. A row's `photo` stands in for its start token."""
        return self.see(photos).float()[photo].where(words[:, None] == SOS, self.embed(words))

    def start(self, rows: Rows) -> State:
        """h and c."""
        return (self.output.weight.new_zeros(len(rows.photo), self.output.in_features),) * 2

    def step(self, photos: Tensor, state: State, words: Tensor, rows: Rows) -> State:
        driven = self.from_input(self.inputs(photos, words, rows.photo)).float()
        return lstm_unit(driven + self.from_hidden(state[0]), state[1])

    def logits(self, hidden: Tensor) -> Tensor:
        return self.output(self.dropout(hidden)).float()

    def read_along(self, photos: Tensor, batch: Batch) -> Tensor:
        """Teacher forcing: the hidden state before each of `batch.words`."""
        previous, counts = F.pad(batch.tokens, (1, -1), value=SOS), live_rows(batch.lengths)
        words = torch.cat([previous[:n, time] for time, n in enumerate(counts)])
        photo = torch.cat([batch.rows.photo[:n] for n in counts])
        driven = self.from_input(self.dropout(self.inputs(photos, words, photo))).float()
        (hidden, cell), hiddens = self.start(batch.rows), []
        for n, gates in zip(counts, driven.split(counts), strict=True):
            hidden, cell = lstm_unit(gates + self.from_hidden(hidden[:n]), cell[:n])
            hiddens.append(hidden)
        return by_word(hiddens, batch.places)


class StreamSpeaker(Speaker):
    """A speaker made of streams. It learns from the rows of its label, or from the factual ones."""

    backbone = "senticap"
    encoder: PhotoVector
    vocabulary: Reading
    centre: Tensor  # [width]

    def __init__(
        self,
        settings: FactualSettings,
        streams: StreamSettings,
        clip: ClipSettings,
        words: list[str],
        labels: list[str],
        **arguments: Any,
    ) -> None:
        reading = Reading(words, streams.right_to_left)
        super().__init__(
            settings, reading, labels, streams=streams, clip=clip, words=words, **arguments
        )
        self.streams, self.clip, self.encoder = streams, clip, PhotoVector(streams.encoder, clip)
        self.register_buffer("centre", torch.zeros(self.encoder.width))

    def centre_photos(self, corpus: Corpus, cache: Path | None) -> Self:
        """Subtract the training photos' mean vector from now on: what they share says nothing."""
        photos = corpus.photos_in("train").index[:PHOTOS_FOR_A_MEAN].tolist()
        vectors = self.encoder.pooled(photos, corpus, cache).to_numpy()
        self.centre.copy_(torch.from_numpy(vectors.mean(0, dtype=float)))
        return self

    def new_stream(self) -> Stream:
        return Stream(self.streams, self.encoder.width, len(self.vocabulary))

    def vectors(self, photos: Tensor) -> Tensor:
        """[B, width], with a root mean square of 1 whatever the encoder."""
        return F.rms_norm(self.encoder(photos)[:, 0] - self.centre, (self.encoder.width,))

    def look(self, batch: Batch) -> Tensor:
        raise AffectionError("SentiCap sees a photo as one vector, so it has no attention to show.")

    def examples(self, corpus: Corpus, split: str, cache: Path | None) -> Examples:
        rows = corpus.rows(split)
        return self.to_examples(rows[rows["emotion"].isin(self.labels or [FACTUAL])], corpus, cache)

    def to_examples(self, rows: pd.DataFrame, corpus: Corpus, cache: Path | None) -> Examples:
        """Each row's first `max_words` words, with their `marks` as the targets."""
        most, reading = self.streams.max_words, self.vocabulary
        texts = [" ".join(text.split()[:most]) for text in rows["text"].tolist()]
        eta = np.zeros((len(rows), most + 1), np.float32)
        for flags, text, marks in zip(eta, texts, rows["marks"], strict=True):
            places = reading.places(text)
            flags[: len(places)] = [marks[place] for place in places]
        tokens = [[*reading.encode(text), reading.end] for text in texts]
        return Examples(tokens, eta, rows["photo"].tolist(), self.encoder.inputs(corpus, cache))


def nearest_known(
    sentences: pd.DataFrame, known: Vocabulary, min_count: int, clip: ClipSettings
) -> dict[str, str]:
    """For each new word that is marked or frequent, the known word that CLIP finds most like it."""
    counts: Counter[str] = Counter()
    for text, marks in zip(sentences["text"], sentences["marks"], strict=True):
        for word, marked in zip(text.split(), marks, strict=True):
            counts[word] += min_count if marked else 1
    old = list(known.ids)
    new = sorted({word for word, n in counts.items() if n >= min_count} - {*old, *SPECIALS})
    if not new:
        return {}
    vectors = shared_clip(clip).embed_texts([*old, *new], PREFIX)
    vectors = vectors - vectors.mean(0)  # or the blandest word would be nearest to all
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    likeness = vectors[len(old) :] @ vectors[: len(old)].T
    return {word: old[index] for word, index in zip(new, likeness.argmax(1), strict=True)}
