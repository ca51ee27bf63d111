"""Train the speaker that the package carries, and write it to affection_lib/explain/bundled.

It learns from coco_explanations.csv and sample_explanations.csv, which are model-labelled. In the
first, a `felt` row is a likely reaction to the photo, and an `asked` row explains an emotion that
someone might ask for. The classifier counts the felt rows, and the bundled sample's own.
"""

import argparse
import shutil
from pathlib import Path

import pandas as pd

import affection_lib as af
from affection_lib.base.files import atomic, write_json
from affection_lib.base.fingerprints import file_digest
from affection_lib.data.corpus import SAMPLE
from affection_lib.explain.folder import BUNDLED, MANIFEST, WEIGHTS, SpeakerFolder
from affection_lib.profiles import load_settings

PROFILE = Path(__file__).with_name("speaker.yaml")
VALIDATION = 20  # of COCO's photos, one in so many


def read_sample(file: Path) -> pd.DataFrame:
    splits = pd.read_csv(SAMPLE / "photos.csv", index_col="image_name")["split"]
    rows = pd.read_csv(file)
    return rows.assign(dataset="sample", split=rows["image_name"].map(splits))


def read_coco(file: Path) -> pd.DataFrame:
    rows = pd.read_csv(file)
    rows["image_name"] = rows.pop("coco_id").map("{:012}.jpg".format)
    held_out = rows["image_name"].isin(rows["image_name"].unique()[::VALIDATION])
    return rows.assign(dataset="coco", split=held_out.map({True: "val", False: "train"}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("coco", type=Path, help="the folder of COCO's val2017 photos")
    images = {"sample": SAMPLE / "images", "coco": parser.parse_args().coco}
    run, settings = af.Run(PROFILE), load_settings(PROFILE)
    coco = read_coco(PROFILE.with_name("coco_explanations.csv"))
    sample = read_sample(SAMPLE / "annotations.csv")
    unused = sample[sample["split"] == "test"]  # every corpus has a test split
    written = [read_sample(PROFILE.with_name("sample_explanations.csv")), coco, unused]
    felt = [sample, coco[coco["kind"] == "felt"]]
    sentences, votes = (
        af.load_corpus(pd.concat(rows).assign(workerid="model"), images) for rows in (written, felt)
    )

    speaker = af.VLM.for_corpus(sentences, profile=settings)
    classifier = af.ClipClassifier.for_corpus(votes, profile=settings)
    af.fit(speaker, "speaker", run, sentences)
    af.fit(classifier, "classifier", run, votes)

    train = sentences.rows("train")
    shares = train["emotion"].value_counts(normalize=True)[sentences.labels]
    with atomic(BUNDLED) as draft:
        speaker.half().save(draft / "speaker")  # half the size
        classifier.save(draft / "classifier")
        for copy in draft.glob("speaker/adapter_*"):
            copy.unlink()
        facts = {
            "corpus": f"Trained on {len(train):,} model-labelled explanations of "
            f"{train['photo'].nunique():,} photos, from the bundled sample and COCO.",
            "emotions": shares.round(4).to_dict(),
            "weights": {p: file_digest(draft / p / WEIGHTS) for p in ("speaker", "classifier")},
        }
        manifest = SpeakerFolder.of(speaker.backbone, speaker.labels, settings).manifest
        write_json(draft / MANIFEST, manifest.model_dump(mode="json") | facts)
        shutil.copyfile(BUNDLED / "README.md", draft / "README.md")
    print(BUNDLED)


if __name__ == "__main__":
    main()
