"""FCOS (Tian et al., ICCV 2019), with the center sampling and GIoU loss of its journal version."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import sigmoid_focal_loss

from dgod_d2.config import config_section
from dgod_d2.errors import DGODError
from dgod_d2.modeling.batch import Targets
from dgod_d2.modeling.class_layouts import ClassLayout
from dgod_d2.modeling.components import Regions, Step
from dgod_d2.modeling.dense.locations import (
    compute_grid_points,
    flatten_feature_maps,
    get_selection_options,
    select_top_detections,
)
from dgod_d2.modeling.detections import Detections
from dgod_d2.modeling.detector import Detector
from dgod_d2.modeling.interface import declare_architecture_condition
from dgod_d2.ops import batched_gather, sample_candidates
from dgod_d2.ops.boxes import compute_centers, compute_sizes
from dgod_d2.ops.iou_loss import compute_iou_loss

_CENTER_RADIUS = 1.5  # in strides
_IGNORE_REGION_AREA = 2.0**100  # larger than any object's, so that an object has priority where both match
_REGION_COUNT = 128  # locations per image in `Step.regions`


@config_section
def add_fcos_config(cfg: CfgNode) -> None:
    """The one-stage detector DomainFCOS."""
    fcos_cfg = cfg.DGOD.FCOS = CfgNode()
    fcos_cfg.IN_FEATURES = ("p3", "p4", "p5", "p6", "p7")  # The pyramid levels that the head reads.
    fcos_cfg.NUM_CONVS = 4  # The number of convolutions in each of the class and box towers.
    fcos_cfg.REACH = 8.0  # A level's maximum distance from a location to a box edge, in strides: 64 pixels on p3.
    fcos_cfg.NMS_THRESH = 0.6  # The IoU above which NMS suppresses a detection.
    declare_architecture_condition("DGOD.FCOS", "DomainFCOS")


class Locations(NamedTuple):
    """The N locations of all levels."""

    points: Tensor  # [N, 2]
    strides: Tensor  # [N, 1]
    ranges: Tensor  # [N, 2], the minimum and maximum regression distance of the location's level


class Predictions(NamedTuple):
    """The head's outputs at all N locations."""

    locations: Locations
    boxes: Tensor  # [B, N, 4]
    logits: Tensor  # [B, N, K]
    centerness: Tensor  # [B, N], logits
    class_features: list[Tensor]  # [B, C, H, W] for each level


class FCOSHead(nn.Module):
    """
    The class and box towers, applied to every level.

    Args:
        channels: the channel count of each level.
        conv_count: the number of convolutions in each tower.
        class_count: K.
        strides: the stride of each level.
        max_range: the upper bound of each level's regression range, in strides. The last level is unbounded.
    """

    def __init__(
        self, channels: int, conv_count: int, class_count: int, strides: Sequence[int], max_range: float
    ) -> None:
        super().__init__()
        self.strides = tuple(strides)
        self.limits = (0, *(max_range * stride for stride in strides[:-1]), math.inf)
        self.class_tower, self.box_tower = _build_tower(channels, conv_count), _build_tower(channels, conv_count)
        self.class_logits = nn.Conv2d(channels, class_count, 3, padding=1)
        self.class_layouts = {"class_logits": ClassLayout()}
        self.box_outputs = nn.Conv2d(channels, 5, 3, padding=1)  # four distances and the centerness
        self.scales = nn.Parameter(torch.ones(len(strides)))
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.normal_(module.weight, std=0.01)
                assert module.bias is not None
                nn.init.constant_(module.bias, -math.log(99) if module is self.class_logits else 0)

    def forward(self, maps: Sequence[Tensor]) -> Predictions:
        """Predict from `maps`, one [B, C, H, W] per level."""
        class_features = [self.class_tower(level) for level in maps]
        outputs = [self.box_outputs(self.box_tower(level)).float() for level in maps]
        locations = self._compute_locations(maps)
        distances = flatten_feature_maps([level[:, :4] * self.scales[index] for index, level in enumerate(outputs)])
        before, after = (distances.clamp(max=10).exp() * locations.strides).chunk(2, 2)
        return Predictions(
            locations,
            torch.cat([locations.points - before, locations.points + after], 2),
            flatten_feature_maps([self.class_logits(level) for level in class_features]).float(),
            flatten_feature_maps([level[:, 4:] for level in outputs])[..., 0],
            class_features,
        )

    def _compute_locations(self, maps: Sequence[Tensor]) -> Locations:
        rows = []
        for index, (level, stride) in enumerate(zip(maps, self.strides, strict=True)):
            points = (compute_grid_points(level) + 0.5) * stride
            constants = (stride, *self.limits[index : index + 2])
            rows.append(torch.cat([points, *(torch.full_like(points[:, :1], value) for value in constants)], 1))
        return Locations(*torch.cat(rows).split([2, 1, 2], 1))


def assign_locations(locations: Locations, targets: Targets) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """
    Assign each location to the smallest matching box.

    A box narrower than one stride is treated as one stride wide, because it could otherwise lie between locations.

    Returns:
        Four tensors [L, N]: the positive mask, the matched box indices, the centerness targets (FCOS, eq. 3) and the
            ignore mask. A location is ignored if it is not positive, and an ignore region matches it or contains more
            than half of the stride-sized square around it.
    """
    strides = locations.strides
    centers, sizes = compute_centers(targets.boxes)[:, None], compute_sizes(targets.boxes)[:, None]
    # One axis at a time, as [L, N, G]: reducing over an axis of size 2 is slow on a CPU.
    offsets = [(locations.points[:, axis, None] - centers[..., axis]).abs() for axis in (0, 1)]
    half_sizes = [sizes[..., axis] / 2 for axis in (0, 1)]
    valid = targets.compute_valid_mask()
    matches = (valid | targets.compute_ignore_mask())[:, None]
    for offset, half_size in zip(offsets, half_sizes, strict=True):
        matches = matches & (offset <= half_size.clamp(strides / 2, _CENTER_RADIUS * strides))
    distances = torch.maximum(offsets[0] + half_sizes[0], offsets[1] + half_sizes[1])
    matches = matches & (distances > locations.ranges[:, :1]) & (distances <= locations.ranges[:, 1:])
    areas = torch.where(valid[:, None], half_sizes[0] * half_sizes[1], _IGNORE_REGION_AREA)
    area, matched = torch.where(matches, areas, torch.inf).min(2)
    positive = area < _IGNORE_REGION_AREA
    squares = torch.cat([locations.points - strides / 2, locations.points + strides / 2], 1).expand(len(valid), -1, -1)
    ignored = ~positive & (area.isfinite() | targets.gather_ignore_regions().contain_candidates(squares))
    boxes = batched_gather(targets.boxes, matched)
    offset = (locations.points - compute_centers(boxes)).abs()
    half_size = (compute_sizes(boxes) / 2).maximum(strides / 2)
    return positive, matched, ((half_size - offset) / (half_size + offset)).clamp(min=1e-4).prod(2).sqrt(), ignored


@META_ARCH_REGISTRY.register()
class DomainFCOS(Detector):
    """
    FCOS with fixed shapes. Without components it trains source-only.

    Args:
        head: the prediction head.
        in_features: the pyramid levels that `head` reads.
        selection: the result of `get_selection_options`.
        kwargs: see `Detector`.
    """

    head: FCOSHead

    @configurable
    def __init__(self, *, head: FCOSHead, in_features: Sequence[str], selection: dict, **kwargs: Any) -> None:
        super().__init__(heads={"head": head}, **kwargs)
        self.in_features, self.selection = tuple(in_features), selection

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        """Build the constructor arguments from DGOD.FCOS."""
        fcos_cfg, backbone = cfg.DGOD.FCOS, cls.build_backbone(cfg)
        shapes = backbone.output_shape()
        widths = {shapes[name].channels if name in shapes else None for name in fcos_cfg.IN_FEATURES}
        if len(widths) != 1 or (channels := widths.pop()) is None:
            raise DGODError(f"DGOD.FCOS.IN_FEATURES must have equal widths. The backbone outputs {list(shapes)}.")
        strides = [shapes[name].stride for name in fcos_cfg.IN_FEATURES]
        return {
            "head": FCOSHead(channels, fcos_cfg.NUM_CONVS, cfg.MODEL.ROI_HEADS.NUM_CLASSES, strides, fcos_cfg.REACH),
            "in_features": fcos_cfg.IN_FEATURES,
            "selection": get_selection_options(cfg, fcos_cfg.NMS_THRESH),
            **cls.build_common_kwargs(cfg, backbone, channels),
        }

    def compute_head_losses(self, features: dict[str, Tensor], step: Step) -> None:
        """Add the focal, GIoU and centerness losses (FCOS, eq. 2), and sample regions if a component needs them."""
        targets = step.batch.targets
        assert targets is not None
        predictions, labeled_count = self.head([features[name] for name in self.in_features]), len(targets.counts)
        predicted_boxes, class_count = predictions.boxes[:labeled_count], predictions.logits.shape[2]
        positive, matched, centerness, ignored = assign_locations(predictions.locations, targets)
        classes = torch.where(positive, batched_gather(targets.classes, matched), class_count)
        boxes = torch.where(positive[..., None], batched_gather(targets.boxes, matched), predicted_boxes.detach())
        target_scores = (classes[..., None] == torch.arange(class_count, device=classes.device)).float()
        target_scores = target_scores * (1 - targets.smoothing[:, None, None] / 2)
        positive_count, centerness = positive.sum().clamp(min=1), centerness * positive
        box_losses = compute_iou_loss(predicted_boxes, boxes, "giou")
        centerness_logits = predictions.centerness[:labeled_count]
        centerness_losses = F.binary_cross_entropy_with_logits(centerness_logits, centerness, reduction="none")
        focal_losses = sigmoid_focal_loss(predictions.logits[:labeled_count], target_scores) * ~ignored[..., None]
        step.losses |= {
            "loss_cls": focal_losses.sum() / positive_count,
            "loss_box_reg": (box_losses * centerness).sum() / centerness.sum().clamp(min=1e-3),
            "loss_centreness": (centerness_losses * positive).sum() / positive_count,
        }
        if any(component.uses_target_regions for component in self.active_components):
            step.regions = _sample_regions(predictions, boxes, classes, ignored, step.batch.sizes)

    def predict_boxes(self, features: dict[str, Tensor], sizes: Tensor) -> Detections:
        """Score each location by the geometric mean of class probability and centerness, and apply NMS."""
        predictions = self.head([features[name] for name in self.in_features])
        scores = (predictions.logits.sigmoid() * predictions.centerness.sigmoid()[..., None]).sqrt()
        # The square root raises every score, so the threshold also applies to the class score, as in the paper.
        scores = scores.masked_fill(predictions.logits.sigmoid() <= self.selection["score_threshold"], -1)
        return select_top_detections(predictions.boxes, scores, sizes, self.selection)


def _sample_regions(outputs: Predictions, boxes: Tensor, classes: Tensor, ignored: Tensor, sizes: Tensor) -> Regions:
    """Sample as R-CNN does: up to a quarter foreground, which on unlabeled images is the top-scoring locations."""
    labeled_count, class_count, unlabeled_count = len(classes), outputs.logits.shape[2], len(sizes) - len(classes)
    inside = (outputs.locations.points < sizes.flip(1)[:, None]).all(2)
    scores = outputs.logits[labeled_count:].amax(2).masked_fill(~inside[labeled_count:], -torch.inf)
    is_top = scores >= scores.topk(min(_REGION_COUNT // 4, scores.shape[1])).values[:, -1:]
    foreground = torch.cat([classes < class_count, is_top])
    background = ~foreground & ~F.pad(ignored, (0, 0, 0, unlabeled_count))
    indices, valid = sample_candidates(foreground & inside, background & inside, _REGION_COUNT, 0.25)
    boxes = batched_gather(torch.cat([boxes, outputs.boxes[labeled_count:].detach()]), indices)
    classes = batched_gather(F.pad(classes, (0, 0, 0, unlabeled_count), value=-1), indices)
    features = batched_gather(flatten_feature_maps(outputs.class_features), indices)
    logits = F.pad(batched_gather(outputs.logits, indices), (0, 1))  # with background 0, softmax approximates sigmoid
    return Regions(boxes, valid, classes, features, logits)


def _build_tower(channels: int, conv_count: int) -> nn.Sequential:
    groups = math.gcd(channels, min(32, channels // 8))
    convolutions = [nn.Conv2d(channels, channels, 3, padding=1) for _ in range(conv_count)]
    blocks = [(conv, nn.GroupNorm(groups, channels), nn.ReLU(inplace=True)) for conv in convolutions]
    return nn.Sequential(*(layer for block in blocks for layer in block))
