"""SPICE 1.0 (Anderson et al. 2016): the real program, and fetching what it needs.

It parses with Stanford CoreNLP 3.6.0, and writes its results through the JavaScript engine that
Java 15 removed, so it cannot use the Java that pip installs.
"""

import json
import os
import platform
import re
import shutil
import subprocess
import tarfile
import tempfile
import zipfile
from collections.abc import Sequence
from functools import cache
from http.client import HTTPException
from pathlib import Path
from urllib.request import Request, urlopen

from filelock import FileLock
from platformdirs import user_cache_path

from affection_lib.base.errors import AffectionError
from affection_lib.base.files import atomic
from affection_lib.base.progress import say, track
from affection_lib.metrics.java import PROGRAMS, cut_note, failure, installed, one_line, run_java
from affection_lib.metrics.measure import Measure, Unavailable
from affection_lib.metrics.overlap import References

HOME = PROGRAMS / "spice"
PROGRAM = HOME / "spice-1.0.jar"
CORENLP_JARS = ("stanford-corenlp-3.6.0.jar", "stanford-corenlp-3.6.0-models.jar")
CORENLP_URL = "https://nlp.stanford.edu/software/stanford-corenlp-full-2015-12-09.zip"
JAVA_URL = "https://api.adoptium.net/v3/binary/latest/8/ga/{}/{}/jre/hotspot/normal/eclipse"
JAVA_VERSIONS = range(8, 15)
MAX_BYTES = 480  # parsing takes cubic time, and the program's cache has keys of 511 bytes
REMEDY = "SPICE needs 8 GB of memory and Java 8 to 14; AFFECTION_SPICE_JAVA names the java to use."


def spice(captions: Sequence[str], references: References) -> Measure:
    """The mean F-score over all tuples."""
    program, corenlp, java = installed(PROGRAM), find_corenlp(), find_java()
    if not (corenlp and java):
        needs = ["CoreNLP 3.6.0"] * (not corenlp) + ["Java 8 to 14"] * (not java)
        raise Unavailable(f"It needs {' and '.join(needs)}. Run: affection fetch --spice")
    items = [
        {"image_id": index, "test": _fit(caption), "refs": list(map(_fit, texts))}
        for index, (caption, texts) in enumerate(zip(captions, references.texts, strict=True))
    ]
    jars = [program, *corenlp, HOME / "lib" / "*"]
    command = [java, "-Xmx8G", "-cp", os.pathsep.join(map(str, jars)), "edu.anu.spice.SpiceScorer"]
    # Its cache, which spares parsing the references for each speaker, has only x86-64 libraries.
    parses = ["-cache", _parses().name] if _processor() == "x64" else []
    seconds = 600 + 2 * sum(1 + len(texts) for texts in references.texts)
    say(f"SPICE: parsing the texts of {len(items):,} photos")
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "input.json"), Path(folder, "output.json")
        source.write_text(json.dumps(items))
        arguments = [str(source), "-out", str(target), "-silent", *parses]
        run_java("SPICE", [*command, *arguments], seconds, remedy=REMEDY)
        try:
            results = json.loads(target.read_bytes())
            found = {item["image_id"]: float(item["scores"]["All"]["f"]) for item in results}
            values = [found[index] for index in range(len(items))]
        except (OSError, ValueError, LookupError, TypeError):
            raise failure("SPICE", "it did not score every photo", REMEDY) from None
    return Measure.mean(values, note=cut_note(captions, references.texts, MAX_BYTES))


def spice_cache() -> Path:
    return user_cache_path("affection") / "spice"


def find_corenlp() -> list[Path]:
    """CoreNLP's two jars: in our cache, or where pycocoevalcap itself once downloaded them."""
    places = [[folder / name for name in CORENLP_JARS] for folder in (spice_cache(), HOME / "lib")]
    return next((jars for jars in places if all(map(Path.is_file, jars))), [])


def find_java() -> str | None:
    """AFFECTION_SPICE_JAVA, or else the first suitable: the fetched one, JAVA_HOME's, PATH's."""
    if chosen := os.environ.get("AFFECTION_SPICE_JAVA"):
        return chosen
    folders = [*map(str, sorted(spice_cache().glob("java/**/bin")))]
    folders += [str(Path(home, "bin"))] if (home := os.environ.get("JAVA_HOME")) else []
    found = (shutil.which("java", path=folder) for folder in [*folders, None])
    return next((java for java in found if java and _version(java) in JAVA_VERSIONS), None)


def fetch_spice(corenlp: str | Path = CORENLP_URL, java: str | Path | None = None) -> Path:
    """Put CoreNLP in the user's cache, and Java 8 unless a suitable one is there; return where.

    Either source may be an archive on disk. What is already present is not fetched again.
    """
    folder = spice_cache()
    system = {"Darwin": "mac", "Windows": "windows"}.get(platform.system(), "linux")
    java = java or JAVA_URL.format(system, "x64" if system == "mac" else _processor())
    source = corenlp
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".lock"), tempfile.TemporaryDirectory(dir=folder) as downloads:
            if not find_corenlp():
                _unpack_corenlp(_download(source, Path(downloads, "corenlp")), folder)
            if not find_java():
                source = java
                _unpack_java(_download(source, Path(downloads, "java")), folder / "java")
    except (OSError, HTTPException, ValueError, zipfile.BadZipFile, tarfile.TarError) as error:
        raise AffectionError(
            f"Cannot fetch {source} into {folder} ({error}). Try again, or copy that folder from "
            "a machine where it worked."
        ) from None
    if not find_java():
        raise AffectionError(f"The Java from {java} does not run here. {REMEDY}")
    return folder


def _download(source: str | Path, target: Path) -> Path:
    if not re.match(r"https?://", str(source)):
        return Path(source)
    say(f"Fetching {source}")
    request = Request(str(source), headers={"User-Agent": "affection"})
    with urlopen(request, timeout=60) as response, target.open("wb") as file:
        size = int(response.headers.get("Content-Length", 0))
        for block in track(iter(lambda: response.read(1 << 20), b""), "Fetching", size >> 20):
            file.write(block)
        if file.tell() < size:
            raise OSError("the download was cut short")
    return target


def _unpack_corenlp(path: Path, folder: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        members = {name.rpartition("/")[2]: name for name in archive.namelist()}
        for name in CORENLP_JARS:
            if name not in members:
                raise ValueError(f"it holds no {name}")
            with atomic(folder / name) as draft:
                draft.write_bytes(archive.read(members[name]))


def _unpack_java(path: Path, folder: Path) -> None:
    with atomic(folder) as draft:
        if tarfile.is_tarfile(path):
            with tarfile.open(path) as archive:
                archive.extractall(draft, filter="data")
        else:
            shutil.unpack_archive(path, draft, "zip")


def _version(java: str) -> int | None:
    try:
        result = subprocess.run([java, "-version"], capture_output=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired):
        return None
    found = re.search(rb'version "(?:1\.)?(\d+)', result.stderr)  # Java 8 calls itself 1.8
    return int(found[1]) if found else None


def _processor() -> str:
    machine = platform.machine().lower()
    return {"x86_64": "x64", "amd64": "x64", "arm64": "aarch64"}.get(machine, machine)


def _fit(text: str) -> str:
    """A text that the program can parse and cache; a lone full stop has no tuples."""
    return one_line(text, MAX_BYTES).strip() or "."


@cache
def _parses() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="spice-parses-")  # removed when Python exits
