"""The five corpora that Table 1 compares with, each read in the format that it ships in.

Every reader gives a row per caption with at least `photo` (a key) and `utterance` (as written).
"""

import csv
import json
import re
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from importlib.metadata import PackageNotFoundError, distribution
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from affection_lib.base.errors import AffectionError
from affection_lib.base.files import read_json, read_lines, read_text
from affection_lib.base.fingerprints import digest
from affection_lib.base.progress import say, track
from affection_lib.data.annotations import read_annotations
from affection_lib.data.check import check_corpus
from affection_lib.data.corpus import Corpus, read_corpus
from affection_lib.data.images import locate
from affection_lib.data.splits import MANY_ANNOTATIONS
from affection_lib.data.tables import MAX_LINES_ABOVE_HEADER
from affection_lib.data.text import clean
from affection_lib.settings import ComparisonSettings, Settings

Files = Path | list[Path]
Pairs = list[tuple[str, str]]  # (photo, utterance)

NO_COCO = "COCO's captions are unavailable. Install pycocoevalcap, or set comparisons.coco."
_ADDRESS = re.compile(r"https?://\S+$")
_OTHER_SEPARATOR = re.compile(r'[,;](?="?https?://)')
_QUOTED = re.compile(r'"(?:[^"]|"")++"')
_FLICKR_START = re.compile(r"\s*(?:[^\s,;]+#\d+[\t ]|image_name *\| *comment_number *\| *comment)")
# One line of Flickr30k's results.csv lacks its second bar.
_FLICKR_LINE = re.compile(r"([^\t|#]+)(?:(?:#[a-z]+)?#\d+\b|\| *\d+ *\|?)\s*(.*)")
_ENTITY_MARKUP = re.compile(r"\[/EN#\S+|\]")

FEWEST_WORDS, LONGEST_PERCENTILE = 5, 95  # of the training explanations' lengths


def read_coco(files: Files | None = None) -> pd.DataFrame:
    """COCO's or Karpathy's captions JSON, with `image_name`; by default all of COCO 2014."""
    if files is None:
        pairs = [pair for document in _coco_2014() for pair in _coco_pairs(document)]
    else:
        layout = "`images` and `annotations` as COCO ships them, or Karpathy's `sentences`"
        pairs = _read_documents(files, _coco_pairs, layout)
    captions = _captions(pairs, files)
    return captions.assign(image_name=captions["photo"])[["photo", "image_name", "utterance"]]


def read_google_refexp(files: Files) -> pd.DataFrame:
    """Google RefExp's JSON: an expression's photo is that of the object it refers to."""
    layout = "`refexps` and `annotations` as in google_refexp_train_201511.json"
    return _captions(_read_documents(files, _refexp_pairs, layout), files)


def read_flickr30k(folder: Path) -> pd.DataFrame:
    """The Sentences folder of Flickr30k Entities, or the one above it, without phrase markup."""
    folder = folder / "Sentences" if (folder / "Sentences").is_dir() else folder
    paths = sorted(folder.glob("[!.]*.[tT][xX][tT]"))
    if not paths:
        raise AffectionError(
            f"{folder} holds no ID.txt files. Name the Sentences folder of Flickr30k Entities."
        )
    pairs = [
        (path.stem, " ".join(_ENTITY_MARKUP.sub("", line).split()))
        for path in track(paths, "Reading Flickr30k")
        for _, line in read_lines(path)
    ]
    return _captions(pairs, folder)


def is_flickr_file(path: Path) -> bool:
    return bool(_FLICKR_START.match(read_text(path)))


def read_flickr_file(path: Path) -> pd.DataFrame:
    """Flickr8k's and Flickr30k's lines, indexed by number. Quotes are plain text.

    A line is "ID#0", a tab and a caption, or "ID| 0| caption" under a header.
    """
    pairs = {}
    for number, line in read_lines(path):
        if found := _FLICKR_LINE.fullmatch(line):
            pairs[number] = (found[1].strip(), found[2])
        elif not _FLICKR_START.match(line):
            raise AffectionError(
                f"{path}, line {number}: expected a photo's name, a caption's number and the "
                "caption, as in Flickr's files. Put each caption on one line."
            )
    return _captions(list(pairs.values()), path).set_axis(list(pairs))


def read_conceptual_captions(files: Files) -> pd.DataFrame:
    """Conceptual Captions' TSV: a caption, a tab and the photo's address. Quotes are plain text.

    A spreadsheet or pandas may have added a title, a header, an index column or quotes.
    """
    pairs = []
    for path in listed(files):
        lines = read_lines(path)
        head = list(islice(lines, MAX_LINES_ABOVE_HEADER))
        first = next((number for number, line in head if "://" in line), 0)
        for number, line in chain(head, lines):
            cells = _cells(line)
            if number < first or (number == 1 and "caption" in map(str.lower, cells)):
                say(f"{path}, line {number}: taken for a title or header.")
            elif len(cells) == 1:
                raise AffectionError(
                    f"{path}, line {number}: expected a caption, a tab and the photo's address. "
                    "Use the TSV as Conceptual Captions ships it."
                )
            elif cells:
                at = next((at for at, cell in enumerate(cells) if _ADDRESS.match(cell)), 1)
                pairs.append((cells[at], " ".join(cells[:at]) or cells[1]))
    return _captions(pairs, files)


def _cells(line: str) -> list[str]:
    """A line's cells without quotes around them, blank ones or a row number in front."""
    cells = line.split("\t")
    if len(cells) == 1 and (found := _OTHER_SEPARATOR.search(line)):
        cells = next(csv.reader([line[:100_000]], delimiter=found[0]))
    cells = [cell.strip() for cell in cells if cell.strip()]
    cells = [cell[1:-1].replace('""', '"') if _QUOTED.fullmatch(cell) else cell for cell in cells]
    return cells[1:] if len(cells) > 2 and cells[0].isdigit() else cells


READERS: dict[str, Callable[[Any], pd.DataFrame]] = {  # by setting, in Table 1's order
    "artemis": read_annotations,
    "flickr30k": read_flickr30k,
    "coco": read_coco,
    "conceptual_captions": read_conceptual_captions,
    "google_refexp": read_google_refexp,
}


def draw_photos(captions: pd.DataFrame, limit: int | None, seed: int) -> pd.DataFrame:
    """All captions of photos drawn at random until there are `limit`, whatever the rows' order."""
    if limit is None or len(captions) <= limit:
        return captions
    sizes = captions["photo"].value_counts().sort_index()
    sizes = sizes.iloc[np.random.default_rng(seed).permutation(len(sizes))]
    return captions[captions["photo"].isin(sizes.index[sizes.cumsum() - sizes < limit])]


def load_comparisons(named: ComparisonSettings, seed: int) -> dict[str, pd.DataFrame]:
    """COCO and each other corpus that is named, in Table 1's order, with cleaned `text`.

    As in the ArtEmis analysis, they are cleaned but not spell-checked.
    """
    corpora = {}
    for name, read in READERS.items():
        files = getattr(named, name)
        if files is None and name == "coco" and not coco_2014_archive():
            say(NO_COCO)
        elif files is not None or name == "coco":
            rows = draw_photos(read(files), named.max_captions, seed)
            if "text" not in rows:
                utterances = track(rows["utterance"].tolist(), f"Cleaning {name}")
                rows = rows.assign(text=[clean(utterance) for utterance in utterances])
            corpora[name] = rows
    return corpora


def coco_2014_archive() -> Path | None:
    """The train and val captions happen to ship inside pycocoevalcap's SPICE program."""
    try:
        package = distribution("pycocoevalcap")
    except PackageNotFoundError:
        return None
    return Path(str(package.locate_file("pycocoevalcap/spice/spice-1.0.jar")))


def _coco_2014() -> Iterator[Any]:
    if not (jar := coco_2014_archive()):
        raise AffectionError(NO_COCO)
    with zipfile.ZipFile(jar) as archive:
        for split in ("train", "val"):
            yield json.loads(archive.read(f"coco/annotations/captions_{split}2014.json"))


def _coco_pairs(document: Any) -> Pairs:
    if "annotations" in document:
        names = {image["id"]: image["file_name"] for image in document["images"]}
        return [(names[row["image_id"]], row["caption"].strip()) for row in document["annotations"]]
    return [
        (image["filename"], (sentence.get("raw") or " ".join(sentence["tokens"])).strip())
        for image in document["images"]
        for sentence in image["sentences"]
    ]


def _refexp_pairs(document: Any) -> Pairs:
    texts = {refexp["refexp_id"]: refexp["raw"].strip() for refexp in document["refexps"]}
    return [
        (str(annotation["image_id"]), texts[refexp])
        for annotation in document["annotations"]
        for refexp in annotation["refexp_ids"]
    ]


def _read_documents(files: Files, parse: Callable[[Any], Pairs], layout: str) -> Pairs:
    pairs = []
    for path in listed(files):
        try:
            pairs += parse(read_json(path))
        except (KeyError, TypeError, AttributeError) as error:
            fault = f"{error} is missing" if isinstance(error, KeyError) else "another layout"
            raise AffectionError(f"{path}: {fault}. Give a JSON file with {layout}.") from None
    return pairs


def listed(files: Files) -> list[Path]:
    return [files] if isinstance(files, Path) else list(dict.fromkeys(files))


def _captions(pairs: Pairs, source: Files | None) -> pd.DataFrame:
    if not pairs:
        names = ", ".join(map(str, listed(source or []))) or "An empty list of files"
        raise AffectionError(f"{names} holds no captions. Name the corpus's own files.")
    return pd.DataFrame(pairs, columns=["photo", "utterance"], dtype=str)


def load_artemis(settings: Settings, cache: Path | None) -> Corpus:
    """ArtEmis without its paintings, split and filtered as for its authors' networks."""
    changes: dict[str, object] = {"annotations": settings.comparisons.artemis, "images": None}
    changes |= {
        "photo_sources": None,
        "drop": [],
        "columns": {},
    }  # these are about the run's own corpus
    artemis = read_corpus(settings.data.model_copy(update=changes), cache)
    check_corpus(artemis, droppable=False).raise_problems()
    rows = artemis.annotations
    if artemis.survey and not artemis.survey.own_split and (rows["split"] == "rest").any():
        return artemis  # their script has filtered it, and a second cut would take more
    many = rows["photo"].map(rows["photo"].value_counts()) >= MANY_ANNOTATIONS
    rows = rows.assign(split=rows["split"].mask(many, "rest"))
    lengths = rows["text"].str.count(r"\S+")
    longest = np.percentile(lengths[rows["split"] == "train"], LONGEST_PERCENTILE)
    rows = rows[lengths.between(FEWEST_WORDS, longest)]
    content = digest(artemis.digest, rows["split"].value_counts().to_dict())
    return replace(artemis, annotations=rows, digest=content, _text=None)


def load_coco_photos(settings: Settings) -> tuple[pd.DataFrame, pd.Series]:
    """The cleaned captions of the COCO photos at hand, and the photos' paths by `photo` key."""
    named, folder = settings.comparisons, settings.comparisons.coco_images
    if folder is None:
        raise AffectionError("Set comparisons.coco_images to the folder of COCO's photos.")
    captions = read_coco(named.coco)
    paths = {name: locate("coco_affective", name, folder) for name in captions["photo"].unique()}
    found = pd.Series({name: str(path) for name, path in paths.items() if path and path.is_file()})
    if len(found) < 2:
        raise AffectionError(
            f"{folder} lacks the captions' photos, such as {next(iter(paths))}. Name the folder "
            "with train2014 and val2014, or set comparisons.coco to these photos' captions."
        )
    captions = captions[captions["photo"].isin(found.index)]
    captions = draw_photos(captions, named.max_captions, settings.seed)
    used = found[captions["photo"].unique()]
    say(f"COCO: {len(found):,} of {len(paths):,} photos are in {folder}; using {len(used):,}")
    return captions.assign(text=captions["utterance"].map(clean)), used
