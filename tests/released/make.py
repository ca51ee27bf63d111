"""Makes 0.1.0.tar.xz: a small project as commit 5957b1b left it. Run it with that commit's code:

    cd CHECKOUT && PYTHONPATH=.:tests python THIS_FILE /tmp/released ARCHIVE

Its models are random and its raters are simulated.
"""

import json
import os
import shutil
import subprocess
import sys
import tarfile
from dataclasses import asdict
from importlib import import_module
from pathlib import Path

import conftest
import raters
import warm
from safetensors.torch import load_file, save_file


def old(name):
    module, _, member = name.rpartition(".")
    return getattr(import_module(f"affection_lib.{module}"), member)


class Folders:
    def mktemp(self, name):
        (folder := Path("models" if name == "models" else "data")).mkdir()
        return folder


root, archive = Path(sys.argv[1]), Path(sys.argv[2]).absolute()
old("project.init_project")(root)
os.chdir(root)
release = conftest.release.__wrapped__(Folders())
models = conftest.tiny_models.__wrapped__(Folders())
weights = load_file(clip := models / "clip/open_clip_model.safetensors")
rows = weights["token_embedding.weight"]
weights["token_embedding.weight"] = rows[[n % 97 for n in range(len(rows))]]  # so that it packs
save_file({name: tensor.clone() for name, tensor in weights.items()}, clip)
(models / "vlm/README.md").write_text("Random weights.")
profile = conftest.tiny_profile.__wrapped__(release, models)
frozen = {"name": "clip", "pretrained": True, "trained_stages": 0}
changes = {
    "extends": "data/tiny.yaml",
    "hardware": {"precision": "fp32", "device": "cpu"},
    "comparisons.artemis": None,
    "grit.ablation": False,
    "listener.encoder": frozen,
    "sat.encoder": frozen,
    "classifiers.image.encoder": {"name": "test_resnet", "trained_stages": 1},
}
Path("old.yaml").write_text(json.dumps(changes))
subprocess.run([sys.executable, "-m", "affection_lib", "run", "old.yaml"], check=True)

run, expected = old("results.Run")("old.yaml"), {"said": {}, "studies": {}}
photos = [os.path.relpath(path) for path in run.corpus.photos_in("test")["path"][:3]]
for name in ("sat", "grit", "vlm", "senticap"):
    said = old("explain.explainer.Explainer")(name, "old.yaml").explain(photos)
    expected["said"][name] = list(map(asdict, said))

for folder in sorted(Path("studies/old").iterdir()):
    study = old("studies.folder.Study")(folder)
    work = [(f"W{n // 2}", raters.fields(study, task)) for n, task in enumerate(study.tasks)]
    work[0] += ({"AssignmentStatus": "Rejected"},)
    results = raters.write_results(folder / "results.csv", work)
    old("studies.mturk.import_results")(study, [results])
    results.unlink()
    expected["studies"][str(folder)] = json.loads(
        raters.study_command("report", folder, "--json").stdout
    )

settings = old("profiles.load_settings")(
    "old.yaml", ["sat.dropout=0", "hardware.checkpoint_seconds=0"]
)
old("hardware.use")(settings.hardware)
for folder in (None, Path("checkpoint")):
    model = warm.build("sat", settings, run.corpus)
    splits = [model.examples(run.corpus, split, None) for split in ("train", "val")]
    if not folder:
        expected["log"] = old("training.train")(model, *splits, 0)
        continue
    model.save(folder / "start")
    loss, steps = model.loss, iter(range(2))
    model.loss = lambda batch: (next(steps), loss(batch))[1]  # noqa: B023
    try:
        old("training.train")(model, *splits, 0, "sat", folder)
    except (StopIteration, RuntimeError):
        assert (folder / "checkpoint.safetensors").exists()
Path("expected.json").write_text(json.dumps(expected))

for unused in ("runs/_cache", "runs/old/notebooks", "docs", "scripts", "notebooks", "models/detr"):
    shutil.rmtree(unused)
for picture in [*Path("figures/old").glob("*.p*"), Path("figures/old/report.html")]:
    picture.unlink()
with tarfile.open(archive, "w:xz", preset=9) as packed:
    packed.add(
        ".", filter=lambda member: member.replace(uid=0, gid=0, uname="", gname="", deep=False)
    )
