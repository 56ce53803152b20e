"""IoU losses for pairs of boxes. torchvision's use boolean indexing, so they cannot be compiled."""

import math

import torch
from torch import Tensor

IOU_LOSSES = ("giou", "diou", "ciou")
_EPSILON = 1e-7


def compute_iou_loss(boxes: Tensor, target_boxes: Tensor, kind: str) -> Tensor:
    """
    Return the loss [...] between XYXY `boxes` and `target_boxes` [..., 4].

    Args:
        kind: "giou" (Rezatofighi et al., CVPR 2019, algorithm 2), or "diou" or "ciou" (Zheng et al., AAAI 2020, eq. 7
            and 10).
    """
    (start, end), (target_start, target_end) = boxes.chunk(2, -1), target_boxes.chunk(2, -1)
    size, target_size = end - start, target_end - target_start
    intersection_area = _compute_area((end.minimum(target_end) - start.maximum(target_start)).clamp(min=0))
    union_area = _compute_area(size) + _compute_area(target_size) - intersection_area
    loss = 1 - intersection_area / (union_area + _EPSILON)
    hull_size = end.maximum(target_end) - start.minimum(target_start)
    if kind == "giou":
        return loss + (_compute_area(hull_size) - union_area) / (_compute_area(hull_size) + _EPSILON)
    center_offset = (start + end - target_start - target_end) / 2
    distance = center_offset.square().sum(-1) / (hull_size.square().sum(-1) + _EPSILON)
    if kind == "diou":
        return loss + distance
    aspect = (2 / math.pi * (torch.atan2(*target_size.unbind(-1)) - torch.atan2(*size.unbind(-1)))).square()
    return loss + distance + (aspect / (loss + aspect + _EPSILON)).detach() * aspect


def _compute_area(sizes: Tensor) -> Tensor:
    return sizes[..., 0] * sizes[..., 1]
