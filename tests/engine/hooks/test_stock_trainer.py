"""`projects/stock_trainer`: the methods in a user's script, with the user's datasets, mapper and backbone."""

import importlib
import math
import sys
from copy import deepcopy
from pathlib import Path

import pytest
import torch
from detectron2.config import LazyConfig, get_cfg, instantiate
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.engine import default_argument_parser
from detectron2.modeling import BACKBONE_REGISTRY
from detectron2.utils.events import EventStorage
from omegaconf import OmegaConf

from dgod_d2 import COMPONENT_REGISTRY, DGODError, add_dgod_config, config, model_zoo
from dgod_d2.data.generated import write_scenes
from dgod_d2.methods.csda.fusion import AREA_RANGES
from support.recipes import DETECTORS
from support.saved_runs import DISENTANGLING
from support.tiny import (
    QUICK_RUN,
    TINY,
    flatten_overrides,
    have_equal_weights,
    load_final_checkpoint,
    read_last_metrics,
)

PROJECT = Path(__file__).parents[3] / "projects/stock_trainer"
SPLITS = {"day": 8, "night": 8, "test": 2}


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    """The project's `train_net`. Its registrations are undone afterwards."""
    root = tmp_path_factory.mktemp("datasets")
    for split, count in SPLITS.items():
        write_scenes(root / f"my/{split}.json", count, night=split != "day", seed=count, size=(64, 64))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DETECTRON2_DATASETS", str(root))
        patch.syspath_prepend(PROJECT)
        patch.setattr(config, "CONFIG_SECTIONS", list(config.CONFIG_SECTIONS))
        for registry in (COMPONENT_REGISTRY, BACKBONE_REGISTRY):
            patch.setattr(registry, "_obj_map", dict(registry._obj_map))
        yield importlib.import_module("train_net")
    for split in SPLITS:
        DatasetCatalog.remove(f"my_{split}"), MetadataCatalog.remove(f"my_{split}")
    for module in ("train_net", "my_project", "my_component"):
        del sys.modules[module]


def build_trainer(script, config_file, directory, overrides):
    data = {"DATASETS.TRAIN": ("my_day",), "DATASETS.UNLABELED": ("my_night",), "DATASETS.TEST": ("my_test",)}
    options = flatten_overrides(TINY, QUICK_RUN, data, {"OUTPUT_DIR": directory}, overrides)
    return script.build_trainer(
        default_argument_parser().parse_args(["--config-file", *map(str, [config_file, *options])])
    )


def record_backbone_gradients(model):
    """Return a dict from each loss name to its largest backbone gradient, which is filled during training."""
    max_gradients = {}

    def record_gradients(model, inputs, losses):
        parameters = [parameter for parameter in model.backbone.parameters() if parameter.requires_grad]
        for name, loss in losses.items() if model.training else ():
            if not max_gradients.setdefault(name, 0) and loss.requires_grad:
                gradients = torch.autograd.grad(loss, parameters, retain_graph=True, materialize_grads=True)
                max_gradients[name] = max(gradient.abs().max().item() for gradient in gradients)

    model.register_forward_hook(record_gradients)
    return max_gradients


def test_the_script_adds_at_most_ten_lines():
    lines = (PROJECT / "train_net.py").read_text().splitlines()
    marked = [line for line in lines if "# dgod" in line]
    assert {line for line in lines if "dgod_d2" in line} <= set(marked) and len(marked) <= 10
    assert "import dgod_d2" not in (PROJECT / "my_project.py").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        *((name, {}) for name in DETECTORS),
        ("small/msda.yaml", {"MODEL.ROI_HEADS.NAME": "MSDAROIHeads"}),
        ("small/secot.yaml", DISENTANGLING),
        ("small/source.yaml", {"DGOD.COMPONENTS": ("MeanTeacher",)}),
    ],
)
def test_every_loss_of_every_method_reaches_the_backbone(script, name, overrides, tmp_path, monkeypatch):
    # CSDA's scale losses need high-scoring target objects of each size, which six iterations do not produce.
    for scale in AREA_RANGES:
        monkeypatch.setitem(AREA_RANGES, scale, (0, math.inf))
    overrides = overrides | {"DGOD.CSDA.SCORE_THRESH": 0}
    if model_zoo.get_config(name).MODEL.BACKBONE.NAME == "build_timm_fpn_backbone":
        overrides = overrides | {"MODEL.BACKBONE.NAME": "build_my_backbone"}
    trainer = build_trainer(script, model_zoo.get_config_file(name), tmp_path, overrides)
    for key, bias in trainer.model.named_parameters():
        if key.endswith(("cls_score.bias", "head.class_logits.bias")):
            bias.data[0] = 2
    max_gradients = record_backbone_gradients(trainer.model)
    trainer.train()
    assert max_gradients and {name: value for name, value in max_gradients.items() if not value > 0} == {}
    components = trainer.model.components.values()
    if any(component.aligns_domains and list(component.parameters()) for component in components):
        assert any(name.startswith("loss_domain") for name in max_gradients)


def test_the_projects_config_uses_the_users_component(script, tmp_path):
    trainer = build_trainer(script, PROJECT / "config.yaml", tmp_path, {"DGOD.MATCH_MEANS.WEIGHT": 2.0})
    max_gradients = record_backbone_gradients(trainer.model)
    trainer.train()
    assert max_gradients["loss_means"] > 0 and trainer.model.components["MatchMeans"].weight == 2
    assert {"pseudo_labels/images", "bbox/AP50"} <= read_last_metrics(tmp_path).keys()


@pytest.mark.filterwarnings("ignore:pkg_resources")
def test_the_lazy_config_builds_a_model_and_a_loader_that_align(script):
    cfg = LazyConfig.apply_overrides(LazyConfig.load(str(PROJECT / "lazy_config.py")), ["train.device=cpu"])
    cfg.settings.DATALOADER = {"NUM_WORKERS": 0}
    cfg.settings.SOLVER.IMS_PER_BATCH = 2
    OmegaConf.to_container(cfg, resolve=True)  # as Detectron2's script does in saving it
    model = instantiate(cfg.model)
    max_gradients = record_backbone_gradients(model)
    with EventStorage():
        model(next(iter(instantiate(cfg.dataloader.train))))
    assert max_gradients["loss_means"] > 0 and max_gradients["loss_domain_res5"] > 0


def test_registered_names_do_not_conflict_with_detectron2_projects():
    cfg = get_cfg()
    add_dgod_config(cfg)
    dgod_values = dict(config.flatten(cfg.DGOD))
    for project, add_keys in (
        ("point_rend", "add_pointrend_config"),
        ("deeplab", "add_deeplab_config"),
    ):
        getattr(pytest.importorskip(f"detectron2.projects.{project}"), add_keys)(cfg)  # a clash fails to register
    assert dict(config.flatten(cfg.DGOD)) == dgod_values and cfg.DATASETS.UNLABELED == ()


def test_the_ema_is_saved_evaluated_and_resumed(script, tmp_path, monkeypatch):
    evaluated = {}
    monkeypatch.setattr(script.Trainer, "test", lambda self, cfg, model: evaluated.update(deepcopy(model.state_dict())))
    recipe = model_zoo.get_config_file("small/source_rcnn.yaml")
    build_trainer(script, recipe, tmp_path, {"SOLVER.MAX_ITER": 2}).train()
    first = load_final_checkpoint(tmp_path)
    assert have_equal_weights(first["ema"], evaluated) and not have_equal_weights(first["ema"], first["model"])

    trainer = build_trainer(script, recipe, tmp_path, {"SOLVER.MAX_ITER": 3})
    trainer.resume_or_load(resume=True)
    trainer.train()
    second, key = load_final_checkpoint(tmp_path), "roi_heads.box_predictor.cls_score.weight"
    torch.testing.assert_close(second["ema"][key], first["ema"][key].lerp(second["model"][key], 1 - 3 / 12))


def test_clip_norm_limits_the_gradient(script, tmp_path):
    overrides = {"SOLVER.MAX_ITER": 1, "DATASETS.TEST": (), "DGOD.SOLVER.CLIP_NORM": 0.01}
    trainer = build_trainer(script, model_zoo.get_config_file("small/source.yaml"), tmp_path, overrides)
    trainer.train()
    gradients = [parameter.grad for parameter in trainer.model.parameters() if parameter.requires_grad]
    assert torch.nn.utils.get_total_norm(gradients).item() == pytest.approx(0.01, rel=1e-3)


@pytest.mark.parametrize("name", ["ACCUMULATE", "MAX_BAD_STEPS", "TRUNK_LR_FACTOR"])
def test_solver_keys_that_the_trainer_cannot_apply_are_refused(script, name, tmp_path, monkeypatch):
    monkeypatch.delattr(script.Trainer, "build_optimizer")
    overrides = flatten_overrides(
        {"DATASETS.TRAIN": "my_day", "OUTPUT_DIR": tmp_path, "MODEL.BACKBONE.NAME": "build_my_backbone"}
    )
    arguments = ["--config-file", model_zoo.get_config_file("demo/source.yaml"), *overrides, f"DGOD.SOLVER.{name}", 2]
    trainer = script.build_trainer(default_argument_parser().parse_args(list(map(str, arguments))))
    with pytest.raises(DGODError, match=f"DGOD.SOLVER.{name} 2"):
        trainer.train()
