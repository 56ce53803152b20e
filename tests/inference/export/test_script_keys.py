"""The stock export of a config that has keys of the user's training script."""

import pytest
import yaml
from detectron2.config import get_cfg

from dgod_d2.inference.export import export_run
from support.saved_runs import save_run


@pytest.mark.slow
def test_detectron2_loads_the_exported_config(tmp_path):
    run_directory = save_run(tmp_path / "run", "small/source.yaml", {"DGOD.TIMM.NAME": "resnet18"})
    values = yaml.safe_load((run_directory / "config.yaml").read_bytes())
    values["SCRIPT"], values["MODEL"]["ROI_HEADS"]["SCRIPT_WEIGHT"] = {"DEPTH": 2}, 0.5
    (run_directory / "config.yaml").write_text(yaml.safe_dump(values))
    export_run(run_directory, "detectron2", tmp_path / "stock")
    cfg = get_cfg()
    cfg.merge_from_file(tmp_path / "stock/config.yaml")
    assert cfg.MODEL.RESNETS.DEPTH == 18
