"""What all readers share: limits, refusing pickles, and surviving any bytes."""

import ast
import pickle
import struct
import time
import zlib
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image

import affection_lib
from affection_lib.base.errors import AffectionError
from affection_lib.base.files import MAX_TEXT_BYTES
from affection_lib.data.annotations import read_annotations
from affection_lib.data.check import check_corpus
from affection_lib.data.comparison import read_coco, read_conceptual_captions, read_google_refexp
from affection_lib.data.corpus import read_corpus
from affection_lib.data.images import MAX_PIXELS, open_photo
from affection_lib.metrics.caption_files import read_captions, read_references, read_training_text
from affection_lib.metrics.scorer import score_files
from affection_lib.profiles import load_settings

DATA = load_settings("sample").data


def check_file(path):
    changes = {"annotations": path, "images": path.parent}
    return check_corpus(read_corpus(DATA.model_copy(update=changes)))


READERS = [check_file, read_captions, read_references, read_training_text, load_settings]
READERS += [read_coco, read_google_refexp, read_conceptual_captions]


class Trap:
    """Makes a folder when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.mkdir, (self.path,)


@pytest.mark.parametrize("read", READERS)
def test_a_pickle_is_refused_and_never_loaded_under_any_name(read, tmp_path):
    for name, message in [("a.pkl", "is a pickle"), ("a.csv", ""), ("a.json", "")]:
        (tmp_path / name).write_bytes(pickle.dumps(Trap(tmp_path / "sprung")))
        with pytest.raises(AffectionError, match=f"{name}.*{message}"):
            read(tmp_path / name)
    assert not (tmp_path / "sprung").exists()


def test_the_library_has_no_way_to_unpickle_or_evaluate():
    banned = {"pickle", "eval", "exec", "pd.read_pickle", "torch.load", "joblib.load"}
    for path in Path(affection_lib.__file__).parent.rglob("*.py"):
        source = path.read_text(encoding="utf-8")
        nodes = list(ast.walk(ast.parse(source)))
        used = {n.id for n in nodes if isinstance(n, ast.Name)}
        used |= {
            f"{getattr(n.value, 'id', '')}.{n.attr}" for n in nodes if isinstance(n, ast.Attribute)
        }
        imports = (n for n in nodes if isinstance(n, ast.ImportFrom))
        used |= {n.module for n in imports if not all(a.name.endswith("Error") for a in n.names)}
        if path.name == "notebook.py":  # execute_here executes the project's own notebooks
            assert source.count("exec(") == 1 and "exec(here.transform_cell(cell)" in source
            used.remove("exec")
        assert not used & banned and "allow_pickle=True" not in source, path


@pytest.mark.parametrize("read", READERS)
def test_a_file_past_the_limit_is_refused_unread(read, tmp_path):
    with (tmp_path / "a.csv").open("wb") as file:
        file.truncate(MAX_TEXT_BYTES + 1)  # sparse, so it takes no room
    started = time.process_time()
    with pytest.raises(AffectionError, match=r"a\.csv is over the limit"):
        read(tmp_path / "a.csv")
    assert time.process_time() - started < 1


@pytest.mark.parametrize("read", [read_captions, read_coco])
@pytest.mark.parametrize("text", ["[" * 100_000, '{"a":' * 100_000, "9" * 5000], ids=len)
def test_json_past_pythons_limits_is_refused_by_name(read, text, tmp_path):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(AffectionError, match=r"a\.json nests hundreds of levels deep, or"):
        read(tmp_path / "a.json")


def test_a_huge_explanation_is_refused_without_cleaning_it_all(tmp_path):
    (tmp_path / "a.csv").write_text(f"utterance,emotion\n{'x' * 10_000_000}'d,awe\n")
    started = time.process_time()
    assert "line 2: over the limit" in check_file(tmp_path / "a.csv").problems[0]
    assert time.process_time() - started < 3


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("size", "message"), [((20_000, MAX_PIXELS // 20_000 + 1), "pixels"), ((1, 101), "as long as")]
)
def test_a_photo_past_the_limits_is_refused_by_its_header(size, message, tmp_path):
    Image.new("1", (1, 1)).save(tmp_path / "a.png")
    file = bytearray((tmp_path / "a.png").read_bytes())
    file[16:24] = struct.pack(">II", *size)
    file[29:33] = struct.pack(">I", zlib.crc32(file[12:29]))
    (tmp_path / "a.png").write_bytes(file)
    with pytest.raises(AffectionError, match=message):
        open_photo(tmp_path / "a.png")


def test_one_source_or_label_spelled_in_two_ways_stays_one(tmp_path):
    rows = ["a,web,x,gêne", "a,web,x,Ge\u0302ne", "a,WEB,x,gêne", "b,COCO_Affective,x,gêne"]
    (tmp_path / "a.csv").write_text(
        "\n".join(["image_name,dataset,utterance,emotion", *rows]), "utf-8"
    )
    read = read_annotations(tmp_path / "a.csv")
    assert (set(read["photo"]), set(read["emotion"])) == ({"web/a", "coco_affective/b"}, {"gêne"})


@pytest.mark.parametrize(
    ("caption", "reference", "message"),
    [
        ("7", "007", "7 is not 007"),
        ("007", "7.jpg", "007 is not 7.jpg"),
        ("7.0", "7", "7.0 is not 7"),
        ("123456789012", "1.23457E+11", "rounded the name"),
    ],
)
def test_ids_that_a_spreadsheet_changed_are_named_as_such(caption, reference, message):
    with pytest.raises(AffectionError, match=f"{message}.*column as text"):
        score_files({caption: "x"}, {reference: "x"}, metrics="BLEU")


def test_blank_references_are_counted(capsys):
    read_references({"a": ["x", ""], "b": " "})
    assert "2 of the texts are blank" in capsys.readouterr().err


def test_a_broken_reference_file_is_refused_for_what_is_wrong_with_it(tmp_path):
    (tmp_path / "a.csv").write_text("painting,utterance\na,x,y\nb,x\nc,x,y\n")
    with pytest.raises(AffectionError, match="lines 2, 4: 3 cells under 2 columns"):
        read_references(tmp_path / "a.csv")


HEADERS = [b"", b"image_name,utterance,emotion\n", b"painting;utterance_spelled;emotion;split\r"]
HEADERS += [
    b"image_name,dataset,utterance,emotion\na,b,c,d\n",
    b'{"image_id": 1, "caption": "a"}\n',
]
PIECES = [bytes([byte]) for byte in b',;\t"\r\n\0 {}[]/\\7\xe9\xff'] + [b"x" * 300, b",a,b\n"]
PIECES += [
    b"\xed\xa0\x80",
    b"\xc0\x80",
    b"\xef\xbb\xbf",
    b"\xff\xfe",
    b"http://a",
    b"test",
    *HEADERS,
]


@settings(max_examples=100)
@given(st.sampled_from(HEADERS), st.lists(st.sampled_from(PIECES), max_size=12))
@example(HEADERS[1], [b"\0/a,b,c"])
@example(HEADERS[1], [b"x" * 300, b",\xed\xa0\x80,c"])
def test_any_bytes_are_read_or_refused_by_name(tmp_path_factory, header, pieces):
    path = tmp_path_factory.getbasetemp() / "any.txt"
    path.write_bytes(header + b"".join(pieces))
    for read in (check_file, read_captions, read_references, read_conceptual_captions, read_coco):
        try:
            assert str(read(path))
        except AffectionError as error:
            assert "any.txt" in str(error)


@pytest.mark.parametrize("read", READERS)
@pytest.mark.parametrize(
    ("word", "page"), [("кошка", "cp1251"), ("ağaç", "cp1254"), ("café", "cp1252"), ("快乐", "gbk")]
)
def test_a_code_page_is_refused_with_its_line(read, word, page, tmp_path):
    text = f"image_name,utterance,emotion\r\na,sky,awe\r\nb,{word},awe\r\n"
    (tmp_path / "a.csv").write_bytes(text.encode(page))
    with pytest.raises(AffectionError, match=r"a\.csv, line 3: .*Save the file as UTF-8"):
        read(tmp_path / "a.csv")
