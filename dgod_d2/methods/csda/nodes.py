"""The regions that CSDA's graphs are built from."""

from typing import NamedTuple

import torch
from torch import Tensor

from dgod_d2.modeling.components import Regions
from dgod_d2.ops import sample_candidates


class Nodes(NamedTuple):
    """N slots: the source domain's in the first half, the target's in the second."""

    features: Tensor  # [N, D]
    boxes: Tensor  # [N, 4]
    classes: Tensor  # [N], the number of classes for background
    valid: Tensor  # [N]
    is_target: Tensor  # [N]


def select_nodes(
    regions: Regions, is_target: Tensor, max_count: int, threshold: float, background_threshold: float
) -> Nodes:
    """
    Sample up to `max_count` nodes per domain from `regions`. `is_target` [B] holds each image's domain.

    An unlabeled region takes its top class if that scores above `threshold`, or else the background if that scores
    above `background_threshold`. Background nodes never outnumber object nodes, since their fraction would reveal the
    domain.
    """
    background = regions.logits.shape[2] - 1
    probabilities = regions.logits.detach().softmax(2)
    scores, predicted = probabilities[..., :background].max(2)
    predicted = torch.where(scores > threshold, predicted, background)
    is_confident = (scores > threshold) | (probabilities[..., background] > background_threshold)
    is_labeled = regions.classes >= 0
    classes = torch.where(is_labeled, regions.classes, predicted).flatten()
    usable = regions.valid & (is_labeled | is_confident)
    by_domain = torch.stack([usable & ~is_target[:, None], usable & is_target[:, None]]).flatten(1)
    is_object, is_background = by_domain & (classes < background), by_domain & (classes == background)
    indices, valid = sample_candidates(is_object, is_background, max_count, 0.5)
    object_counts = (valid & (classes[indices] < background)).sum(1, keepdim=True)  # object nodes come first
    valid = valid & (torch.arange(indices.shape[1], device=indices.device) < 2 * object_counts)
    indices = indices.flatten()
    features, boxes = regions.features.flatten(0, 1)[indices], regions.boxes.flatten(0, 1)[indices]
    is_target_node = torch.arange(len(indices), device=indices.device) >= len(indices) // 2
    return Nodes(features, boxes, classes[indices], valid.flatten(), is_target_node)
