"""Self-training with DGOD.SELF_TRAINING.LABELER: first-round labels from a file or another run."""

import json

import pytest

from dgod_d2 import DGODError
from dgod_d2.cli.main import main
from dgod_d2.workflows.run import train_model
from support.tiny import (
    build_run_config,
)


def train_rounds(dataset_overrides, directory, labeler):
    """Train two self-training rounds with `labeler`, and return each round's boxes."""
    overrides = {
        "DGOD.COMPONENTS": "SelfTraining",
        "DGOD.SELF_TRAINING.LABELER": labeler,
        "DGOD.SELF_TRAINING.FRACTIONS": (1.0, 1.0),
    }
    train_model(build_run_config("small/source.yaml", dataset_overrides, directory, overrides))
    return [read_sorted_boxes(directory / f"stages/pseudo_labels/round_{number}.json") for number in (1, 2)]


def read_sorted_boxes(path):
    content = json.loads(path.read_bytes())
    files = {image["id"]: image["file_name"].rpartition("/")[2] for image in content["images"]}
    names = {category["id"]: category["name"] for category in content["categories"]}
    return sorted(
        (files[b["image_id"]], names[b["category_id"]], *map(round, b["bbox"])) for b in content["annotations"]
    )


@pytest.mark.slow
def test_coco_file_labels_first_round(dataset_overrides, tmp_path):
    labels_path = dataset_overrides["DATASETS.UNLABELED"].with_suffix(".json")
    first, second = train_rounds(dataset_overrides, tmp_path, labels_path)
    assert first == read_sorted_boxes(labels_path) != second


@pytest.mark.slow
def test_labeler_run_matches_its_prediction_file(dataset_overrides, tmp_path):
    train_model(build_run_config("small/source.yaml", dataset_overrides, tmp_path / "other", {"SEED": 2}))
    main(
        [
            "predict",
            str(tmp_path / "other"),
            str(dataset_overrides["DATASETS.UNLABELED"]),
            "--output",
            str(tmp_path / "detections.json"),
        ]
    )
    from_run, from_file = (
        train_rounds(dataset_overrides, tmp_path / f"by_{origin}", tmp_path / origin)[0]
        for origin in ("other", "detections.json")
    )
    assert len(from_run) > 20 and len(set(from_run) & set(from_file)) > 0.9 * len(from_run)  # batches round differently


@pytest.mark.slow
@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[{"image_id": 1, "bbox": [1, 1, 5, 5], "category_id": 1}]', "neither a COCO dataset"),
        ('[{"file_name": "other.png", "bbox": [1, 1, 5, 5], "category_name": "x"}]', "no box on any image"),
        ('[{"file_name": "FIRST", "bbox": [1, 1, 5, 5], "category_name": "x"}]', "none is among"),
        (
            json.dumps([{"file_name": f"{f}/FIRST", "bbox": [1, 1, 5, 5], "category_name": "x"} for f in "ab"]),
            "both a/",
        ),
        ("{", "not valid JSON"),
    ],
)
def test_invalid_external_labels_fail_before_training(dataset_overrides, tmp_path, content, message):
    (tmp_path / "labels.json").write_text(
        content.replace("FIRST", next(dataset_overrides["DATASETS.UNLABELED"].iterdir()).name)
    )
    with pytest.raises(DGODError, match=message):
        train_rounds(dataset_overrides, tmp_path / "run", tmp_path / "labels.json")
    assert not list((tmp_path / "run").glob("*.pth"))
