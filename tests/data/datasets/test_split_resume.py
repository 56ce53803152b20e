"""A run of format 1 could train on a root with several splits. It resumes with the entry that the error names."""

import re
import shutil
from pathlib import Path

import pytest

from dgod_d2 import load_config
from dgod_d2.data.catalog import labelled_records
from dgod_d2.errors import DGODError
from dgod_d2.workflows.run import train_model
from support.dataset_writers import write_voc
from support.tiny import load_final_checkpoint

TESTS_DIRECTORY = Path(__file__).parents[2]
RUN_DIRECTORY = Path("table/secot/seed_1")


@pytest.mark.slow
def test_a_run_on_several_splits_resumes_with_split_all(tmp_path, monkeypatch):
    shutil.copytree(TESTS_DIRECTORY / "format_1/data", tmp_path, dirs_exist_ok=True)
    shutil.copytree(TESTS_DIRECTORY / "tiny_clip", tmp_path / "tiny_clip")
    monkeypatch.chdir(tmp_path)
    for split, class_name in (("train", "ball"), ("test", "crate")):
        write_voc(tmp_path / "voc", {f"{split}_image": [(class_name, (4, 4, 40, 40))]}, split)
    for path in (*RUN_DIRECTORY.rglob("*.json"), RUN_DIRECTORY / "config.yaml"):
        path.write_text(path.read_text().replace("/data/day.json", "/data/voc").replace("/data/", f"{tmp_path}/"))
    config_file, overrides = RUN_DIRECTORY / "config.yaml", ["SOLVER.MAX_ITER", 9]

    with pytest.raises(DGODError, match="to resume a run") as error:
        train_model(load_config(config_file, overrides), resume=True)
    (entry,) = re.findall(r"in the config by '(.*)'\.", str(error.value))
    assert entry == f"{tmp_path}/voc?split=all"

    cfg = load_config(config_file, [*overrides, "DATASETS.TRAIN", entry])
    train_model(cfg, resume=True)
    assert len(labelled_records(cfg, entry)) == 2
    assert load_final_checkpoint(RUN_DIRECTORY)["iteration"] == 8
    assert "Starting training from iteration 8" in (RUN_DIRECTORY / "log.txt").read_text()
