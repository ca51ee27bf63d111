"""A stand-in for the Affection release: its size, formats and folders, with random words."""

import os
from collections.abc import Iterator, Sequence
from importlib.resources import files
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from affection_lib.base.progress import track
from affection_lib.data.corpus import SAMPLE
from affection_lib.data.emotions import EMOTIONS
from affection_lib.data.images import LAYOUTS
from affection_lib.data.splits import split_by_name

PHOTOS, EXPLANATIONS, ANNOTATORS, MEAN_WORDS = 85_007, 526_749, 6283, 18.8
SOURCES = {  # their numbers of photos, and a name for the nth
    "coco_affective": (22_766, lambda n: f"COCO_{['train', 'val'][n % 2]}2014_{n:012}.jpg"),
    "visual_genome_affective": (16_634, lambda n: f"{n}.jpg"),
    "flickr30k_affective": (13_196, lambda n: f"{n}.jpg"),
    "you_aaai_affective": (21_808, lambda n: f"{EMOTIONS[n % 8]}_{n:04}.jpg"),
    "emotional_machines_affective": (10_603, lambda n: f"photo-{n}.jpg"),
}
EMOTION_SHARES = [0.15, 0.14, 0.28, 0.14, 0.02, 0.05, 0.07, 0.07, 0.08]
RAW = "language/version_0/affection_raw_public_version_0.csv"
PREPROCESSED = "language/version_0/affection_preprocessed_public_version_0.csv"
SENTENCES_AT_ONCE = 50_000


def english_words() -> list[str]:
    """SymSpell's 80,000 or so, the commonest first."""
    lines = (files("symspellpy") / "frequency_dictionary_en_82_765.txt").read_text("utf-8-sig")
    return [word for word in lines.split()[::2] if word.isalpha()]


def sentences(count: int, seed: int, length: int | None = None) -> Iterator[str]:
    """Zipf's law with a thinned tail: at the release's size, about 15,000 words occur five times.

    Without a `length`, sentences vary in it as explanations do.
    """
    words, random = np.array(english_words(), dtype=object), np.random.default_rng(seed)
    rank = np.arange(1, len(words) + 1)
    odds = 1 / (rank + 2.7) / (1 + rank / 2000) ** 1.35
    for start in range(0, count, SENTENCES_AT_ONCE):
        size = min(SENTENCES_AT_ONCE, count - start)
        varied = 5 + random.gamma(3, (MEAN_WORDS - 5) / 3, size).round().astype(int)
        ends = np.cumsum([length] * size if length else varied).tolist()
        drawn = random.choice(words, ends[-1], p=odds / odds.sum()).tolist()
        yield from (" ".join(drawn[a:b]) for a, b in zip([0, *ends], ends, strict=False))


def write_photos(folder: Path, count: int, size: tuple[int, int]) -> list[Path]:
    """Distinct JPEG files, cut from the bundled photos."""
    folder.mkdir(parents=True)
    originals, paths = sorted((SAMPLE / "images").glob("*.jpg")), []
    for number in range(count):
        margin, index = divmod(number, len(originals))
        with Image.open(originals[index]) as photo:
            box = (8 * margin, 0, *photo.size)
            paths.append(folder / f"{number}.jpg")
            photo.convert("RGB").resize(size, box=box).save(paths[-1], quality=90)
    return paths


def write_release(
    folder: Path, photos: int, explanations: int, files: Sequence[Path], length: int | None = None
) -> None:
    """Both CSVs, and a folder for each of the five sources with hard links to `files`."""
    keys = _link_photos(folder, photos, files)
    splits = split_by_name(pd.Series(["/".join(key) for key in keys]), 2021).tolist()
    random = np.random.default_rng(0)
    photo = np.arange(explanations) * photos // explanations
    usual, other = (random.choice(9, n, p=EMOTION_SHARES) for n in (photos, explanations))
    emotions = np.where(random.random(explanations) < 0.45, usual[photo], other)
    workers = random.integers(ANNOTATORS, size=explanations)
    texts = track(sentences(explanations, 0, length), "Writing the release", explanations)
    ids = {word: str(index) for index, word in enumerate(english_words(), 4)}

    (folder / RAW).parent.mkdir(parents=True)
    with (folder / RAW).open("w") as raw, (folder / PREPROCESSED).open("w") as preprocessed:
        header = "workerid,image_name,dataset,utterance,emotion"
        print(header, file=raw)
        print(
            f"{header},utterance_spelled,tokens,tokens_len,tokens_encoded,split", file=preprocessed
        )
        for index, worker, emotion, text in zip(photo, workers, emotions, texts, strict=True):
            (dataset, name), words = keys[index], text.split()
            written = text.capitalize().replace(" and ", ", and ").replace(" it is ", " it's ")
            row = f'user_{worker},{name},{dataset},"{written}.",{EMOTIONS[emotion]}'
            encoded = ", ".join(["1", *map(ids.__getitem__, words), "2"])
            raw.write(f"{row}\n")
            preprocessed.write(
                f'{row},{text},"{words}",{len(words)},"[{encoded}]",{splits[index]}\n'
            )


def _link_photos(folder: Path, photos: int, files: Sequence[Path]) -> list[tuple[str, str]]:
    ends = np.cumsum([count for count, _ in SOURCES.values()]) * photos // PHOTOS
    keys: list[tuple[str, str]] = []
    for (dataset, (_, naming)), end in zip(SOURCES.items(), ends, strict=True):
        for number in range(end - len(keys)):
            places = LAYOUTS[dataset](name := naming(number))
            parent = folder / dataset / places[number % len(places)]
            if number < len(EMOTIONS):  # by then, every folder has come up
                parent.mkdir(parents=True, exist_ok=True)
            os.link(files[len(keys) % len(files)], parent / name)
            keys.append((dataset, name))
    return keys
