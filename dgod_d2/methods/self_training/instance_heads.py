"""Training Detectron2's mask and keypoint heads on batches in which some images have only boxes."""

from functools import partial
from typing import Any

import torch
from detectron2.modeling.roi_heads import BaseKeypointRCNNHead, BaseMaskRCNNHead
from torch import Tensor, nn

_FIELD_BY_HEAD_CLASS = {BaseMaskRCNNHead: "gt_masks", BaseKeypointRCNNHead: "gt_keypoints"}


def skip_box_only_images(model: nn.Module) -> None:
    """Make each mask or keypoint head of `model` omit from its loss the images that lack its ground truth field."""
    for module in model.modules():
        for head_class, field in _FIELD_BY_HEAD_CLASS.items():
            if isinstance(module, head_class):
                module.register_forward_pre_hook(partial(_filter_regions, field))


def _filter_regions(field: str, head: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    if not head.training:
        return arguments
    features, instances, *other_arguments = arguments
    selected = [regions if regions.has(field) else regions[:0] for regions in instances]
    if isinstance(features, Tensor):  # a head without a pooler receives the feature maps instead of [R, C, H, W]
        chunks = features.split([len(regions) for regions in instances])
        features = torch.cat([chunk[: len(regions)] for chunk, regions in zip(chunks, selected, strict=True)])
    return features, selected, *other_arguments
