"""Detectron2's own LazyConfig model with two alignment components, for its `tools/lazyconfig_train_net.py`."""

from typing import Any

import my_component  # noqa: F401
from detectron2 import model_zoo
from detectron2.config import CfgNode
from detectron2.config import LazyCall as L
from fvcore.common.param_scheduler import CosineParamScheduler
from my_project import SmallNet
from omegaconf import OmegaConf

from dgod_d2 import build_train_loader, load_config, setup_datasets
from dgod_d2.config import flatten
from dgod_d2.modeling.rcnn import DomainROIHeads, FixedShapeRPN, assemble_rcnn


def load_dgod_config(**keys: Any) -> CfgNode:
    """Components and the loader read a yacs config."""
    leaves = flatten({name: OmegaConf.to_container(section, resolve=True) for name, section in keys.items()})
    cfg = load_config(overrides=[item for pair in leaves for item in pair])
    setup_datasets(cfg)
    return cfg


train = model_zoo.get_config("common/train.py").train
train.update(max_iter=300, output_dir="output/lazy")
optimizer = model_zoo.get_config("common/optim.py").SGD
optimizer.lr = 0.005
lr_multiplier = L(CosineParamScheduler)(start_value=1.0, end_value=0.0)

settings = L(load_dgod_config)(
    MODEL={"META_ARCHITECTURE": "DomainRCNN", "DEVICE": "${train.device}"},
    DATASETS={"TRAIN": ["my_day"], "UNLABELED": ["my_night"]},
    SOLVER={"IMS_PER_BATCH": 8},
    DGOD={"COMPONENTS": ["MultiscaleAlignment", "MatchMeans"], "MSDA": {"WEIGHT": 0.1}},
)

model = model_zoo.get_config("common/models/mask_rcnn_fpn.py").model
model._target_, model.settings = assemble_rcnn, "${settings}"
model.proposal_generator._target_, model.roi_heads._target_ = FixedShapeRPN, DomainROIHeads
del model.input_format, model.roi_heads.mask_in_features, model.roi_heads.mask_pooler, model.roi_heads.mask_head
model.backbone.update(bottom_up=L(SmallNet)(), in_features=["res2", "res3", "res4", "res5"])
model.roi_heads.update(num_classes=2, batch_size_per_image=32)

dataloader = model_zoo.get_config("common/data/coco.py").dataloader
dataloader.train = L(build_train_loader)(cfg="${settings}", mapper=dataloader.train.mapper)
dataloader.train.mapper.use_instance_mask = False
dataloader.test.dataset.names = "my_test"
dataloader.train.mapper.augmentations[0].short_edge_length = (128,)
dataloader.test.mapper.augmentations[0].short_edge_length = 128
