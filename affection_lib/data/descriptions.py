"""Factual captions or titles, from any of the kinds of file that they come in."""

from pathlib import Path

import pandas as pd

from affection_lib.base.errors import AffectionError
from affection_lib.base.progress import track
from affection_lib.data.comparison import (
    Files,
    is_flickr_file,
    listed,
    read_coco,
    read_conceptual_captions,
    read_flickr30k,
    read_flickr_file,
)
from affection_lib.data.images import photo_key
from affection_lib.data.tables import NoHeader, read_table
from affection_lib.data.text import clean

TEXT_COLUMNS = ("utterance", "caption", "title", "text")
PHOTO_COLUMNS = ("image_name", "file_name", "filename", "image", "photo", "image_id", "id")

FACTUAL = "factual"


def read_descriptions(files: Files | None) -> pd.DataFrame:
    """Any captions or titles, by default COCO 2014's: `photo`, `image_name`, `utterance`, `text`.

    Of a table whose `emotion` column has factual rows, only those are read.
    """
    rows = read_as_written(files)
    rows["text"] = [clean(text) for text in track(rows["utterance"].tolist(), "Cleaning captions")]
    keys = {name: photo_key(name) for name in rows["photo"].unique()}
    return rows.assign(image_name=rows["photo"], photo=rows["photo"].map(keys))[rows["text"] != ""]


def read_as_written(files: Files | None) -> pd.DataFrame:
    """Only `photo` and `utterance`. It finds any fault in the files, without the slow cleaning."""
    parts = [read_coco()] if files is None else list(map(_read, listed(files)))
    if not any(clean(text) for part in parts for text in part["utterance"]):
        names = ", ".join(map(str, listed(files or []))) or "An empty list of files"
        raise AffectionError(f"{names} holds no words. Name a file of captions or titles.")
    return pd.concat([part[["photo", "utterance"]] for part in parts], ignore_index=True)


def _read(path: Path) -> pd.DataFrame:
    if path.is_dir():
        return read_flickr30k(path)
    if path.suffix.lower() == ".json":
        return read_coco(path)
    if is_flickr_file(path):
        return read_flickr_file(path)
    try:
        return _table(path)
    except NoHeader:
        if path.suffix.lower() != ".tsv":
            raise
    return read_conceptual_captions(path)


def _table(path: Path) -> pd.DataFrame:
    table = read_table(path, [TEXT_COLUMNS, PHOTO_COLUMNS], ["emotion"])
    if "emotion" in table and (factual := table["emotion"].str.lower() == FACTUAL).any():
        table = table[factual]
    text, photo = (
        table[next(name for name in names if name in table)]
        for names in (TEXT_COLUMNS, PHOTO_COLUMNS)
    )
    if table.empty or (photo == "").any():
        place = f", line {(photo == '').idxmax()}" if len(table) else ""
        raise AffectionError(f"{path}{place}: expected a text and its photo's name. Fill them in.")
    return pd.DataFrame({"photo": photo, "utterance": text})
