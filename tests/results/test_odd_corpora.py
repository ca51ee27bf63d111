"""Every notebook on corpora that some of them do not suit."""

import pandas as pd
from commands import command, executed

from affection_lib.results import Run
from affection_lib.results.stages import STAGES


def test_a_corpus_of_text_alone_runs_the_stages_that_apply(project, tiny_profile, tiny_corpus):
    rows = tiny_corpus.annotations[["utterance", "emotion"]]
    rows.replace({"emotion": {"awe": "joy & $_%"}}).to_csv(project / "text.csv", index=False)
    changes = [f"data.annotations={project / 'text.csv'}", "data.images=null"]
    changes.append("senticap.dataset=null")
    result = command(project, "run", tiny_profile, *(f"--set={change}" for change in changes))
    assert executed(result) == list(STAGES)
    run = Run(tiny_profile, changes)
    assert "needs photos" in run.record("04_speaker_sat")["stopped"]
    accuracy = run.load("02_classifiers", "accuracy").query("corpus == 'own'")
    assert accuracy["measure"].tolist() == ["fine-grained"] * 2
    assert (run.figures / "table_1.csv").exists() and not (run.figures / "table_2.csv").exists()


def test_one_test_photo_and_no_majority_do_not_stop_the_run(project, tiny_profile, release):
    splits = enumerate(["test", "val", *["train"] * 6])
    rows = [f"{n}.jpg,the {e} sky,{e},{split}" for n, split in splits for e in ("awe", "fear")]
    (project / "ties.csv").write_text("\n".join(["image_name,utterance,emotion,split", *rows]))
    changes = [
        f"data.annotations={project / 'ties.csv'}",
        f"data.images={release / 'flickr30k_affective'}",
        "comparisons.artemis=null",
        "senticap.dataset=null",
        "grit.enabled=false",
        "vlm.enabled=false",
        "classifiers.bert.enabled=false",
        "listener.enabled=false",
        "metrics.classifier=bert",
        "studies.turing.backbone=vlm",
    ]
    options = [f"--set={change}" for change in changes]
    first = command(project, "run", tiny_profile, "--to", "05", *options)
    assert executed(first) == ["02_classifiers", "05_speaker_grit"]
    assert not (project / "runs/tiny/notebooks/05_speaker_grit.ipynb").exists()  # needs no kernel
    result = command(project, "run", tiny_profile, *options, java=False)
    assert sorted(executed(first) + executed(result)) == list(STAGES)
    trained = {path.name.rpartition("-")[0] for path in project.glob("runs/tiny/models/*")}
    assert trained == {"lstm", "clip", "sat_default", "sat_grounded"}
    assert list(project.glob("studies/tiny/turing-*"))
    assert "strong-majority photos" in first.stderr and "two test photos" in result.stderr
    assert set(pd.read_csv(project / "figures/tiny/table_2.csv")["backbone"]) == {
        "sat",
        "yardstick",
    }


def test_labels_without_explanations_train_the_image_classifiers(
    project, tiny_profile, tiny_corpus
):
    rows = tiny_corpus.annotations.drop_duplicates("photo")
    rows = rows[["dataset", "image_name", "emotion", "split"]].assign(brightness=0.5, scene="a b")
    rows.to_csv(project / "labels.csv", index=False)
    changes = [f"data.annotations={project / 'labels.csv'}", "senticap.dataset=null"]
    result = command(project, "run", tiny_profile, *(f"--set={change}" for change in changes))
    assert executed(result) == list(STAGES)
    assert "A speaker needs explanations, and the corpus has labels alone" in result.stderr
    table = pd.read_csv(project / "figures/tiny/classifiers.csv").query("kind == 'measured'")
    assert {"image", "clip"} <= set(table["model"]) and "lstm" not in set(table["model"])
    assert "40 labels of 40 photos" in (project / "figures/tiny/report.html").read_text()

    rows.assign(why="the sky is so vast").to_csv(project / "labels.csv", index=False)
    assert (
        "utterance" in command(project, "check", project / "labels.csv").stdout.split("Problem")[1]
    )
