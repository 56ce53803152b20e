import sys
from pathlib import Path

import pytest
import torch

from dgod_d2 import DGODError, load_config
from dgod_d2.inference.model_loading import load_run_config
from dgod_d2.methods.secot.bank import StyleBank, get_compatibility_keys, read_bank
from dgod_d2.plugin_loading import import_user_modules
from dgod_d2.workflows.run import _select_evaluated_weights
from support.jobs import Job, force_loader_workers
from support.tiny import build_model_config, build_run_arguments

USER_MODULE = """
import os
from pathlib import Path

from detectron2.data.datasets import register_coco_instances
from detectron2.modeling import BACKBONE_REGISTRY

@BACKBONE_REGISTRY.register()
def build_user_backbone(cfg, shape):
    return BACKBONE_REGISTRY.get("build_timm_fpn_backbone")(cfg, shape)

register_coco_instances("user_dataset", {{}}, {path!r}, {image_directory!r})
Path(__file__).with_name(f"{{os.getpid()}}.pid").touch()
"""


@pytest.mark.slow
def test_an_imported_file_reaches_ranks_and_workers_and_the_run_names_the_option(dataset_overrides, tmp_path):
    annotation_path, module_path = Path(dataset_overrides["DATASETS.TRAIN"]), tmp_path / "user_models.py"
    module_path.write_text(
        USER_MODULE.format(path=str(annotation_path), image_directory=str(annotation_path.with_suffix("")))
    )
    overrides = {
        "MODEL.BACKBONE.NAME": "build_user_backbone",
        "SOLVER.MAX_ITER": 1,
        "DGOD.ALLOW_UNUSED_SETTINGS": True,
    }
    arguments = build_run_arguments(
        "small/source.yaml", {"DATASETS.TRAIN": "user_dataset"}, tmp_path / "run", overrides
    )
    assert Job(["--import", str(module_path), "--num-gpus", "2", *arguments], force_loader_workers).wait() == 0
    assert len(list(tmp_path.glob("*.pid"))) == 5  # the launcher, ranks and workers
    with pytest.raises(DGODError, match=r"build_user_backbone.*--import MODULE"):
        load_run_config(tmp_path / "run")


@pytest.mark.parametrize(
    ("source", "message"),
    [("absent.py", "does not exist"), ("absent_module", "ModuleNotFoundError"), ("json.py", "Rename the file")],
)
def test_a_module_that_cannot_be_imported_is_named(tmp_path, monkeypatch, source, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("json.py").touch()
    with pytest.raises(DGODError, match=f"{source}.*{message}"):
        import_user_modules([source])


@pytest.mark.parametrize(
    ("config_name", "overrides", "expected"),
    [
        ("run/config.yaml", [], "run/model_final.pth"),
        ("run/config.yaml", ["OUTPUT_DIR", "scores"], "run/model_final.pth"),
        ("recipe.yaml", ["OUTPUT_DIR", "run"], "run/model_final.pth"),
        ("recipe.yaml", ["OUTPUT_DIR", "scores"], "initial/model_final.pth"),
        ("run/config.yaml", ["MODEL.WEIGHTS", "initial"], "initial/model_final.pth"),
        ("other.yaml", [], "other.pth"),
    ],
)
def test_evaluation_of_a_fine_tuned_run_selects_its_checkpoint(tmp_path, monkeypatch, config_name, overrides, expected):
    monkeypatch.chdir(tmp_path)
    for name in ("run", "initial"):
        Path(name).mkdir()
        torch.save({"model": {}}, f"{name}/model_final.pth")
    run_cfg = load_config(None, ["MODEL.WEIGHTS", "initial/model_final.pth", "OUTPUT_DIR", "run"])
    Path("run/config.yaml").write_text(run_cfg.dump())
    Path("recipe.yaml").write_text("MODEL: {WEIGHTS: initial}")
    Path("other.yaml").write_text("_BASE_: run/config.yaml\nMODEL: {WEIGHTS: other.pth}")
    assert _select_evaluated_weights(load_config(config_name, overrides), resume=False) == expected


def test_a_run_directory_gives_its_style_bank(tmp_path):
    cfg = build_model_config("small/secot.yaml")
    with pytest.raises(DGODError, match="holds no style bank"):
        read_bank(cfg, tmp_path)
    bank = StyleBank(torch.rand(2, 3), torch.rand(4), {"format_version": 1, "learnt_for": get_compatibility_keys(cfg)})
    (tmp_path / "stages/styles").mkdir(parents=True)
    bank.save(tmp_path / "stages/styles/bank.safetensors")
    assert torch.equal(read_bank(cfg, tmp_path).styles, bank.styles)
