"""`affection check`, and what a profile may leave out of its corpus."""

import json
import shutil
import subprocess
import sys

import pandas as pd
import pytest
from commands import command, executed
from PIL import Image
from typer.testing import CliRunner

from affection_lib.base.errors import AffectionError
from affection_lib.cli import app
from affection_lib.data.corpus import read_corpus
from affection_lib.profiles import load_settings
from affection_lib.report.names import corpus_line, own_corpus
from affection_lib.results import Run
from affection_lib.results.preflight import check_source

LANGUAGE = "language/version_0/affection_{}_public_version_0.csv"
PREPROCESSED, RAW = LANGUAGE.format("preprocessed"), LANGUAGE.format("raw")
EVERYTHING = "data.drop=[bad_rows,shared_photos,missing_photos,unreadable_photos]"
FAULTY = """image_name,utterance,emotion,split
a.jpg,fine,awe,train
a.jpg,,awe,train
b.jpg,so, nice,awe,val
b.jpg,"two
lines",awe,val
c.jpg,"said "no" twice",awe,test
c.jpg,fine,awe,test
c.jpg,no label,,tset
d.jpg,here,awe,train
d.jpg,and there,awe,test
1.23457E+11,rounded,awe,train
"""


def write_profile(folder, annotations=PREPROCESSED, **more):
    data = {"annotations": annotations, "images": ".", "spell_check": False, "split_seed": 1}
    profile = {"extends": "paper", "data": data} | more
    (folder / "mine.yaml").write_text(json.dumps(profile))
    return str(folder / "mine.yaml")


def check(*arguments):
    return CliRunner().invoke(app, ["check", *map(str, arguments)])


@pytest.fixture
def copy(release, tmp_path):
    return shutil.copytree(release, tmp_path / "copy")


@pytest.fixture
def damaged(copy):
    """A profile without Flickr30k's photos, with one more missing and one cut short."""
    shutil.rmtree(copy / "flickr30k_affective")
    (copy / "emotional_machines_affective/photo-3.jpg").unlink()
    cut = copy / "visual_genome_affective/VG_100K/2.jpg"
    cut.write_bytes(cut.read_bytes()[:-200])
    return write_profile(copy)


def test_affection_is_counted_beside_the_release_and_other_data_is_not(copy, tmp_path):
    result = check(write_profile(copy))
    assert result.exit_code == 0
    assert "240 annotations of 40 images (the release has 526,749 annotations of 85,007" in (
        result.stdout
    )
    assert "coco_affective: 48 annotations of 8 images, 8 found" in result.stdout
    assert "no reproduction" in result.stdout
    assert check_source(str(copy / "artemis_dataset_release_v0.csv")).release is None


def test_every_absent_photo_is_listed_by_source_without_flooding(damaged):
    report = json.loads(check(damaged, "--json").stdout)
    assert {"annotations", "images", "emotions", "splits", "problems", "warnings"} < set(report)
    missing, (unreadable,) = report["cases"]["missing_photos"], report["cases"]["unreadable_photos"]
    sources = pd.Series([case["source"] for case in missing]).value_counts().to_dict()
    assert sources == {"flickr30k_affective": 8, "emotional_machines_affective": 1}
    assert unreadable["path"].endswith("VG_100K/2.jpg") and "truncated" in unreadable["problem"]
    assert report["sources"]["flickr30k_affective"] == {"annotations": 48, "images": 8, "found": 0}

    short, full = check(damaged), check(damaged, "--all")
    assert short.exit_code == full.exit_code == 1
    assert missing[-1]["path"] not in short.stdout and "--all" in short.stdout
    assert all(case["path"] in full.stdout for case in [*missing, unreadable])
    assert "add missing_photos to data.drop" in short.stdout
    assert "set data.photo_sources to [coco_affective, emotional" in short.stdout


def test_every_bad_row_is_found_in_one_pass_and_dropped_only_on_request(tmp_path):
    (tmp_path / "a.csv").write_text(FAULTY)
    found = check_source(str(tmp_path / "a.csv"))
    assert [case["line"] for case in found.cases["bad_rows"]] == [3, 4, 7, 9, 9, 12]
    assert found.cases["shared_photos"] == [
        {"photo": "d.jpg", "lines": {"train": [10], "test": [11]}}
    ]
    assert len(found.problems) == 7 and all("data.drop" in line for line in found.problems)

    (shared,) = check_source(str(tmp_path / "a.csv"), overrides="data.drop=[bad_rows]").problems
    assert "d.jpg in two splits" in shared
    dropped = check_source(str(tmp_path / "a.csv"), overrides=EVERYTHING)
    assert (dropped.annotations, dropped.problems, dropped.cases) == (10, [], found.cases)
    assert "Left out of all results: 5 bad rows, 1 photo in two splits." in str(dropped)
    settings = load_settings("paper", [f"data.annotations={tmp_path / 'a.csv'}", EVERYTHING])
    assert read_corpus(settings.data).annotations.index.tolist() == [2, 5, 8]


def test_an_open_quote_is_never_dropped_as_one_row(tmp_path):
    (tmp_path / "a.csv").write_text('utterance,emotion\nx,awe\n"open,awe\ny,awe\nz,awe\n')
    (problem,) = check_source(str(tmp_path / "a.csv"), overrides=EVERYTHING).problems
    assert "line 3: the quote that opens here runs to line 5" in problem


@pytest.mark.parametrize("annotations", [PREPROCESSED, RAW])
def test_text_keeps_every_row_and_photos_keep_their_split(damaged, release, project, annotations):
    file = f"data.annotations={release / annotations}"
    whole = Run(damaged, [file, f"data.images={release}"]).corpus
    with pytest.raises(AffectionError, match=r"add unreadable_photos to data\.drop"):
        _ = Run(damaged, [file]).corpus
    part = Run(damaged, [file, EVERYTHING]).corpus
    assert (len(part.annotations), len(part.photos)) == (180, 30)
    assert set(part.annotations["photo"]) == set(part.photos.index) and all(part.photos["digest"])
    assert part.photos["split"].equals(whole.photos["split"][part.photos.index])
    assert part.text.annotations.equals(whole.annotations)
    assert part.text.digest == whole.text.digest, "so text models are kept when photos arrive"
    assert part.digest != whole.digest


def test_choosing_sources_still_reports_their_faults_and_is_counted(damaged, project):
    chosen = "data.photo_sources=[coco_affective,visual_genome_affective]"
    (problem,) = check_source(damaged, overrides=[chosen]).problems
    assert "1 unreadable photo of visual_genome_affective" in problem
    run = Run(damaged, [chosen, "data.drop=[unreadable_photos]"])
    assert run.about["dropped"] == {
        "other_sources": {"annotations": 144, "images": 24},
        "unreadable_photos": {"annotations": 6, "images": 1},
    }
    assert own_corpus(run) == "Affection (90 of 526,749 explanations)"
    assert own_corpus(run, text_only=True) == "Affection (240 of 526,749 explanations)"
    assert "90 explanations of 15 photos from coco_affective, visual_genome" in corpus_line(run)
    assert "not a reproduction" in corpus_line(run)
    (problem,) = check_source(damaged, overrides=["data.photo_sources=[coco]"]).problems
    assert "Choose from: coco_affective" in problem


def test_text_classifiers_are_tested_on_every_row_and_the_image_one_on_some(tiny_profile, project):
    some = "data.photo_sources=[coco_affective,flickr30k_affective]"
    changes = [some, "comparisons.artemis=null"]
    options = [word for change in changes for word in ("--set", change)]
    assert executed(command(project, "run", tiny_profile, "--only", "02", *options))
    run = Run(tiny_profile, changes)
    tested = run.load("02_classifiers", "accuracy").query("measure == 'fine-grained'")
    counts = {"lstm": 30, "bert": 30, "image": 2, "clip": 2}
    assert tested.set_index("model")["n"].to_dict() == counts
    assert run.record("02_classifiers")["about"]["dropped"]["other_sources"]["images"] == 24


def test_someone_with_no_photos_is_told_how_to_run_the_text(copy, project):
    profile, nowhere = write_profile(copy, RAW), f"data.images={copy / 'absent'}"
    for overrides in ([nowhere], [nowhere, EVERYTHING]):
        problems = check_source(profile, overrides=overrides).problems
        assert problems and all("to null for the stages that read only text" in p for p in problems)
    line = corpus_line(Run(profile, ["data.images=null"]))
    assert "Only the text was used" in line and "not the release's" in line


def test_copies_that_a_given_split_separates_are_listed(copy):
    shutil.copy(copy / "flickr30k_affective/7.jpg", copy / "visual_genome_affective/VG_100K/0.jpg")
    found = check_source(write_profile(copy))
    splits = {"flickr30k_affective/7.jpg": "test", "visual_genome_affective/0.jpg": "train"}
    assert (found.cases["copies"], found.problems) == ([{"splits": splits}], [])


def test_a_photo_with_a_row_in_rest_belongs_to_its_split(tmp_path):
    (tmp_path / "a.csv").write_text("image_name,utterance,emotion,split\na,x,awe,rest\na,y,awe,val")
    settings = load_settings("sample", [f"data.annotations={tmp_path / 'a.csv'}"])
    assert read_corpus(settings.data).photos["split"].tolist() == ["val"]


def test_a_spreadsheets_damage_is_named(tmp_path):
    for name in ("007", "008", "009"):
        Image.new("RGB", (4, 4), int(name)).save(tmp_path / name, "PNG")
    text = "image_name,utterance,emotion\n7,#NAME?,awe\n8,cafÃ© au lait,awe\n9,café,awe\n"
    (tmp_path / "a.csv").write_text(text, encoding="utf-8")
    found = check_source(str(tmp_path / "a.csv"), tmp_path)
    assert "7 is not 007" in found.problems[0]
    formula, garbled = found.warnings
    assert "line 2: a spreadsheet" in formula and "line 3: garbled" in garbled


def test_senticap_is_checked_without_any_affection_data(tmp_path):
    (tmp_path / "s.json").write_text('{"images": [{"filename": "a.jpg"}]}')
    named = [f"senticap.dataset={tmp_path / 's.json'}", f"senticap.images={tmp_path}"]
    (problem,) = check_source("paper", overrides=named).problems
    assert problem.startswith("senticap:") and "'split' is missing" in problem
    assert "set senticap.images" in check_source("paper", overrides=named[:1]).problems[0]


def test_the_other_files_of_a_profile_are_read_without_torch(copy):
    comparisons = {"artemis": "artemis_dataset_release_v0.csv", "coco": "captions.json"}
    comparisons |= {"coco_images": "coco_affective", "google_refexp": "captions.json"}
    profile = write_profile(copy, comparisons=comparisons, steering={"emotions": ["Awe", "glee"]})
    code = "import sys, atexit; atexit.register(lambda: print(*sys.modules, file=sys.stderr)); "
    code += "from affection_lib.cli import main; main()"
    line = [sys.executable, "-c", code, "check", profile, "--json"]
    result = subprocess.run(line, capture_output=True, text=True, timeout=120)
    report = json.loads(result.stdout)
    assert report["inputs"] == {
        "comparisons.artemis": "240 captions of 40 images",
        "comparisons.coco": "24 captions of 8 images",
        "comparisons.coco_images": "8 photos to be used",
    }
    label, refexp = report["problems"]
    assert "'glee'" in label and refexp.startswith("comparisons.google_refexp")
    assert "torch" not in result.stderr.split()

    next(copy.glob("coco_affective/val2014/*")).write_text("an error page")
    assert "coco_images: cannot read" in check_source(profile).problems[-1]
