"""SPICE at its process boundary, with a stand-in for Java, and fetching from a local server."""

import json
import sys
import tarfile
import threading
import zipfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from affection_lib.base.errors import AffectionError
from affection_lib.metrics import spice
from affection_lib.metrics.scoring import Evidence, score

CAPTIONS = {"a": "one\rtwo", "b": "", "c": "café " * 500}
EVIDENCE = Evidence({photo: ["a dog", "a cat"] for photo in CAPTIONS})
# It follows SpiceArguments.java and SpiceStats.java, but answers in reverse order.
JAVA = """#!/usr/bin/env -S "{python}"
import json, sys
if "-version" in sys.argv:
    sys.exit(print('openjdk version "{version}"', file=sys.stderr))
source, *options = sys.argv[sys.argv.index("edu.anu.spice.SpiceScorer") + 1 :]
items = json.load(open(source, encoding="ascii"))
json.dump([sys.argv, items], open(sys.argv[0] + ".json", "w"))
results = [
    dict(image_id=item["image_id"], scores=dict(All=dict(f=item["image_id"] / 4)))
    for item in reversed(items)
]
{twist}
json.dump(results, open(options[options.index("-out") + 1], "w"))
"""


def write_java(folder, version="1.8.0_402", twist=""):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "java").write_text(JAVA.format(python=sys.executable, version=version, twist=twist))
    (folder / "java").chmod(0o755)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """An empty cache, on a machine with no Java and no CoreNLP."""
    monkeypatch.setattr(spice, "spice_cache", lambda: tmp_path / "the cache")
    monkeypatch.setattr(spice, "HOME", tmp_path / "program")
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    for name in ("JAVA_HOME", "AFFECTION_SPICE_JAVA"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path / "the cache"


@pytest.fixture
def archives(tmp_path):
    folder = tmp_path / "served"
    write_java(folder / "jdk8-jre" / "bin")
    with tarfile.open(folder / "java.tar.gz", "w:gz") as archive:
        archive.add(folder / "jdk8-jre", "jdk8-jre")
    with zipfile.ZipFile(folder / "corenlp.zip", "w") as archive:
        for name in (*spice.CORENLP_JARS, "README.txt"):
            archive.writestr(f"stanford-corenlp-full-2015-12-09/{name}", name)
    return folder / "corenlp.zip", folder / "java.tar.gz"


@pytest.fixture
def server(archives, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = partial(SimpleHTTPRequestHandler, directory=archives[0].parent)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_without_its_parts_it_names_the_command(tmp_path):
    write_java(tmp_path / "bin", version="17.0.15")
    reason = score(CAPTIONS, EVIDENCE, "SPICE").unavailable["SPICE"]
    assert reason == "It needs CoreNLP 3.6.0 and Java 8 to 14. Run: affection fetch --spice"


def test_what_is_fetched_is_what_runs(server, cache):
    assert spice.fetch_spice(f"{server}/corenlp.zip", f"{server}/java.tar.gz") == cache
    assert {path.name for path in cache.iterdir()} - {".lock"} == {*spice.CORENLP_JARS, "java"}
    spice.fetch_spice(f"{server}/not asked for", f"{server}/nor this")

    assert score(CAPTIONS, EVIDENCE, "SPICE").per_photo["SPICE"].tolist() == [0, 25, 50]
    arguments, items = json.loads(next(cache.rglob("java.json")).read_text())
    classpath = arguments[arguments.index("-cp") + 1]
    assert all(str(cache / name) in classpath for name in spice.CORENLP_JARS)
    assert items[0] == {"image_id": 0, "test": "one two", "refs": ["a dog", "a cat"]}
    assert items[1]["test"] == "."
    assert len(items[2]["test"].encode()) <= spice.MAX_BYTES


@pytest.mark.parametrize("name", ["absent.zip", "java.tar.gz"])
def test_a_failed_fetch_leaves_nothing(server, archives, cache, name):
    with pytest.raises(AffectionError, match=f"Cannot fetch {server}/{name}"):
        spice.fetch_spice(f"{server}/{name}", archives[1])
    assert {path.name for path in cache.iterdir()} <= {".lock"}


@pytest.mark.parametrize(
    ("twist", "cause"),
    [
        ("sys.exit('java.lang.OutOfMemoryError\\n\\tat edu.anu')", "(java.lang.OutOfMemoryError)"),
        ("sys.exit(0)", "did not score every photo"),
        ("results.pop()", "did not score every photo"),
    ],
)
def test_a_failing_program_costs_only_its_own_row(tmp_path, archives, cache, twist, cause):
    write_java(tmp_path / "bin", "11.0.22", twist)
    spice.fetch_spice(*archives)
    assert not (cache / "java").exists()
    scores = score(CAPTIONS, EVIDENCE, "SPICE,Unique")
    assert cause in scores.unavailable["SPICE"]
    assert scores.values == {"Unique": 100}
