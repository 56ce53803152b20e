"""Stands for your own code: datasets, a mapper and a backbone. Nothing here knows of dgod_d2."""

import os

from detectron2.config import CfgNode
from detectron2.data import DatasetMapper
from detectron2.data import transforms as T
from detectron2.data.datasets import register_coco_instances
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, FPN, Backbone
from detectron2.modeling.backbone.fpn import LastLevelMaxPool
from torch import Tensor, nn

ROOT = os.path.join(os.environ.get("DETECTRON2_DATASETS", "datasets"), "my")
for split in ("day", "night", "test"):
    register_coco_instances(f"my_{split}", {}, os.path.join(ROOT, f"{split}.json"), os.path.join(ROOT, split))


def build_mapper(cfg: CfgNode) -> DatasetMapper:
    resize = T.ResizeShortestEdge(cfg.INPUT.MIN_SIZE_TRAIN, cfg.INPUT.MAX_SIZE_TRAIN, "choice")
    return DatasetMapper(cfg, augmentations=[resize, T.RandomFlip(), T.RandomBrightness(0.8, 1.2)])


class SmallNet(Backbone):
    """Five strided convolutions."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = _halving(3, 16)
        self.stages = nn.ModuleDict({f"res{n}": _halving(2 ** (n + 2), 2 ** (n + 3)) for n in range(2, 6)})

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        x, features = self.stem(x), {}
        for name, stage in self.stages.items():
            x = features[name] = stage(x)
        return features

    def output_shape(self) -> dict[str, ShapeSpec]:
        return {f"res{n}": ShapeSpec(channels=2 ** (n + 3), stride=2**n) for n in range(2, 6)}


@BACKBONE_REGISTRY.register()
def build_my_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> Backbone:
    return FPN(SmallNet(), cfg.MODEL.FPN.IN_FEATURES, cfg.MODEL.FPN.OUT_CHANNELS, top_block=LastLevelMaxPool())


def _halving(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, 2, 1), nn.GroupNorm(4, outputs), nn.ReLU())
