"""The shipped configs, by their path under `configs/`, as in Detectron2's `model_zoo`."""

from collections.abc import Sequence
from typing import Any

from detectron2.config import CfgNode
from detectron2.modeling import build_model
from torch import nn

from dgod_d2.checkpoint.stored_classes import read_stored_classes
from dgod_d2.checkpoint.weight_loading import load_for_training
from dgod_d2.config import load_config
from dgod_d2.config.yaml_files import find_shipped_config
from dgod_d2.data.catalog import setup_datasets
from dgod_d2.errors import DGODError
from dgod_d2.modeling.interface import get_model_interface


def get_config_file(name: str) -> str:
    """Return the path of a shipped config such as "small/source.yaml", or of one in Detectron2's zoo."""
    if path := find_shipped_config(name):
        return str(path)
    raise DGODError(f"{name} is neither a file nor the name of a shipped config, such as small/source.yaml.")


def get_config(name: str, trained: bool = False, *, overrides: Sequence[Any] = ()) -> CfgNode:
    """Load the shipped config `name` with `KEY VALUE` overrides. Detectron2's argument `trained` must be False."""
    if trained:
        raise DGODError("dgod_d2 publishes no trained weights. Load a run or a bundle of your own with Predictor.")
    return load_config(get_config_file(name), overrides)


def get(name: str, trained: bool = False, device: str | None = None, *, overrides: Sequence[Any] = ()) -> nn.Module:
    """Build the model of `get_config` on `device`, initialized from its pretrained backbone or MODEL.WEIGHTS."""
    cfg = get_config(name, trained, overrides=[*overrides, *(("MODEL.DEVICE", device) if device else ())])
    (get_model_interface(cfg).setup_datasets or _setup_classes)(cfg)
    model = build_model(cfg)
    if cfg.MODEL.WEIGHTS:
        load_for_training(cfg, model, cfg.MODEL.WEIGHTS)
    return model


def _setup_classes(cfg: CfgNode) -> None:
    """Set the class count from the config or the weights, so that no dataset has to exist."""
    if not cfg.DGOD.DATA.CLASSES and cfg.MODEL.WEIGHTS:
        cfg.DGOD.DATA.CLASSES = read_stored_classes(cfg.MODEL.WEIGHTS)
    cfg.DATASETS.TRAIN = cfg.DATASETS.TEST = cfg.DATASETS.UNLABELED = cfg.DGOD.DATA.LABELED_TARGET = ()
    setup_datasets(cfg)
