import json

import pytest

from dgod_d2 import DGODError, load_config
from dgod_d2.engine.stages import prepare_stage_directory


def test_a_format_1_stage_accepts_split_all_but_no_other_dataset(dataset_overrides, tmp_path):
    entry, stage_directory = str(dataset_overrides["DATASETS.TRAIN"]), tmp_path / "stages/styles"
    stage_directory.mkdir(parents=True)
    (stage_directory / "output.txt").touch()
    (stage_directory / "settings.json").write_text(json.dumps({"DATASETS.TRAIN": [entry]}))

    def prepare_stage(training_entry):
        cfg = load_config(overrides=["OUTPUT_DIR", tmp_path, "DATASETS.TRAIN", training_entry])
        return prepare_stage_directory(cfg, "styles", ("DATASETS.TRAIN",))

    with pytest.raises(DGODError, match=r"was made with DATASETS\.TRAIN"):
        prepare_stage(dataset_overrides["DATASETS.TEST"])
    assert prepare_stage(f"{entry}?split=all") == stage_directory
