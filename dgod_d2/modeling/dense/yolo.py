"""YOLOv4 (Bochkovskiy et al., 2020) on any backbone with maps at strides 8, 16 and 32."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY
from torch import Tensor, nn
from torch.nn import functional as F

from dgod_d2.config import config_section, require_positive
from dgod_d2.errors import DGODError
from dgod_d2.modeling.augmentation.mosaic import Mosaic
from dgod_d2.modeling.backbones.pan import LEVELS, PAN, build_conv_unit
from dgod_d2.modeling.batch import Targets
from dgod_d2.modeling.class_layouts import ClassLayout
from dgod_d2.modeling.components import Step, get_component_classes
from dgod_d2.modeling.dense.anchors import compute_shape_iou, fit_anchors
from dgod_d2.modeling.dense.locations import (
    compute_grid_points,
    flatten_feature_maps,
    get_selection_options,
    select_top_detections,
)
from dgod_d2.modeling.detections import Detections
from dgod_d2.modeling.detector import Detector
from dgod_d2.modeling.interface import declare_architecture_condition
from dgod_d2.ops import batched_gather, masked_mean, match_boxes
from dgod_d2.ops.boxes import compute_centers, compute_sizes
from dgod_d2.ops.iou_loss import compute_iou_loss

_STRIDES = (8, 16, 32)
_SCALE_XY = (1.2, 1.1, 1.05)  # lets a predicted center lie on the edge of its grid cell
_ANCHORS_PER_LEVEL = 3


@config_section
def add_yolo_config(cfg: CfgNode) -> None:
    """The one-stage detector DomainYOLO."""
    yolo_cfg = cfg.DGOD.YOLO = CfgNode()
    yolo_cfg.IN_FEATURES = ("res3", "res4", "res5")  # The backbone outputs at strides 8, 16 and 32.
    yolo_cfg.WIDTH = 128  # The channel count of the neck's finest level. It doubles at each coarser level.
    yolo_cfg.BLOCK_CONVS = 5  # The number of convolutions in each block of the neck; odd and at least 3.
    # Nine (width, height) anchors in pixels, by ascending area, three per level.
    yolo_cfg.ANCHORS = ((12, 16), (19, 36), (40, 28), (36, 75), (76, 55), (72, 146), (142, 110), (192, 243), (459, 401))
    yolo_cfg.FIT_ANCHORS = False  # Fit the anchors to DATASETS.TRAIN instead. Checkpoints always store the anchors.
    yolo_cfg.ANCHOR_THRESH = 0.213  # A box trains its best anchor and every anchor with a shape IoU above this.
    yolo_cfg.IGNORE_THRESH = 0.7  # A prediction whose IoU with any box exceeds this is not trained as background.
    yolo_cfg.BOX_WEIGHT = 2.0  # The weight of the CIoU box loss.
    yolo_cfg.NMS_THRESH = 0.6  # The IoU above which NMS suppresses a detection.
    declare_architecture_condition("DGOD.YOLO", "DomainYOLO")


class Predictions(NamedTuple):
    """The head's outputs for the N anchors at all locations of all levels."""

    boxes: Tensor  # [B, N, 4]
    objectness: Tensor  # [B, N], logits
    logits: Tensor  # [B, N, K]


class YOLOHead(nn.Module):
    """
    One convolution and the box, objectness and class outputs for each level.

    Args:
        widths: the channel count of each level.
        class_count: K.
        build_anchors: returns the (width, height) anchors [9, 2].
        defer_anchors: whether weights will be loaded. `build_anchors` then runs only if they contain no anchors.
    """

    anchors: Tensor

    def __init__(
        self, widths: Sequence[int], class_count: int, build_anchors: Callable[[], Tensor], defer_anchors: bool
    ) -> None:
        super().__init__()
        self.build_anchors = build_anchors
        self.register_buffer("anchors", torch.zeros(len(widths) * _ANCHORS_PER_LEVEL, 2))
        if not defer_anchors:
            self._fill_anchors()
        self.register_load_state_dict_post_hook(type(self)._fill_anchors)
        self.towers = nn.ModuleList(build_conv_unit(width, 2 * width, 3) for width in widths)
        # The anchor index varies fastest along the channels, so each class's rows are contiguous.
        self.box_outputs = nn.ModuleList(_build_output_conv(2 * width, [0, 0, 0, 0, -6]) for width in widths)
        self.anchor_class_logits = nn.ModuleList(_build_output_conv(2 * width, [0] * class_count) for width in widths)
        self.class_layouts = {"anchor_class_logits": ClassLayout(block_size=_ANCHORS_PER_LEVEL)}

    def forward(self, maps: Sequence[Tensor]) -> Predictions:
        """Predict from `maps`, one [B, C, H, W] per level."""
        levels = []
        for index, (level, anchors) in enumerate(zip(maps, self.anchors.split(_ANCHORS_PER_LEVEL), strict=True)):
            level = self.towers[index](level)
            outputs = [layers[index](level) for layers in (self.box_outputs, self.anchor_class_logits)]
            rows = flatten_feature_maps([torch.cat(outputs, 1)]).float()
            rows = rows.unflatten(2, (-1, _ANCHORS_PER_LEVEL)).transpose(2, 3)
            offsets = (rows[..., :2].sigmoid() - 0.5) * _SCALE_XY[index] + 0.5
            centers = (compute_grid_points(level)[:, None] + offsets) * _STRIDES[index]
            half_sizes = rows[..., 2:4].clamp(-5, 5).exp() * anchors / 2
            levels.append(torch.cat([centers - half_sizes, centers + half_sizes, rows[..., 4:]], 3).flatten(1, 2))
        rows = torch.cat(levels, 1)
        return Predictions(rows[..., :4], rows[..., 4], rows[..., 5:])

    def _fill_anchors(self, _keys: Any = None) -> None:
        if not self.anchors.any():
            self.anchors.copy_(self.build_anchors())


def assign_anchors(
    targets: Targets, anchors: Tensor, maps: Sequence[Tensor], threshold: float
) -> tuple[Tensor, Tensor, Tensor]:
    """
    Match each box to its best anchor, and to every one of `anchors` [9, 2] with a shape IoU above `threshold`.

    Returns:
        Three tensors [L, G, 9]: the index of each anchor's prediction at the location of the box center, the mask of
            matches with objects, and the mask of matches with ignore regions.
    """
    iou = compute_shape_iou(compute_sizes(targets.boxes), anchors)
    matches = (iou > threshold) | (iou == iou.amax(2, keepdim=True))
    masks = [matches & mask[..., None] for mask in (targets.compute_valid_mask(), targets.compute_ignore_mask())]
    indices, level_offset = [], 0
    for level, stride in zip(maps, _STRIDES, strict=True):
        height, width = level.shape[2:]
        column, row = (compute_centers(targets.boxes) / stride).long().unbind(2)
        locations = level_offset + row.clamp(0, height - 1) * width + column.clamp(0, width - 1)
        indices += [locations * _ANCHORS_PER_LEVEL + anchor for anchor in range(_ANCHORS_PER_LEVEL)]
        level_offset += height * width
    return torch.stack(indices, 2), masks[0], masks[1]


@META_ARCH_REGISTRY.register()
class DomainYOLO(Detector):
    """
    YOLOv4 with fixed shapes. Losses are means over the positive anchors, whereas Darknet sums them.

    Args:
        head: the prediction head.
        options: the values of DGOD.YOLO.
        selection: the result of `get_selection_options`.
        kwargs: see `Detector`. The backbone is a `PAN`.
    """

    preset: tuple[str, ...] = (Mosaic.__name__,)
    head: YOLOHead

    @configurable
    def __init__(self, *, head: YOLOHead, options: dict[str, Any], selection: dict, **kwargs: Any) -> None:
        super().__init__(heads={"head": head}, **kwargs)
        self.options, self.selection = options, selection

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        """Build the constructor arguments from DGOD.YOLO."""
        yolo_cfg, bottom_up = cfg.DGOD.YOLO, cls.build_backbone(cfg)
        require_positive(cfg, "DGOD.YOLO", "WIDTH")
        strides = {name: shape.stride for name, shape in bottom_up.output_shape().items()}
        if tuple(map(strides.get, yolo_cfg.IN_FEATURES)) != _STRIDES:
            raise DGODError(f"DGOD.YOLO.IN_FEATURES must have strides {_STRIDES}. The backbone outputs {strides}.")
        if yolo_cfg.BLOCK_CONVS < 3 or yolo_cfg.BLOCK_CONVS % 2 == 0:
            raise DGODError(f"DGOD.YOLO.BLOCK_CONVS must be odd and at least 3, not {yolo_cfg.BLOCK_CONVS}.")
        for name, component in get_component_classes(cfg).items():
            if component.uses_target_regions:
                raise DGODError(f"{name} needs region features, which Faster R-CNN and FCOS provide but YOLO does not.")
        neck = PAN(bottom_up, yolo_cfg.IN_FEATURES, yolo_cfg.WIDTH, yolo_cfg.BLOCK_CONVS)
        class_count = cfg.MODEL.ROI_HEADS.NUM_CLASSES
        return {
            "head": YOLOHead(neck.widths, class_count, partial(_build_anchors, cfg), bool(cfg.MODEL.WEIGHTS)),
            "options": dict(yolo_cfg),
            "selection": get_selection_options(cfg, yolo_cfg.NMS_THRESH),
            **cls.build_common_kwargs(cfg, neck, 0),
        }

    def compute_head_losses(self, features: dict[str, Tensor], step: Step) -> None:
        """Add the objectness, class and CIoU box losses to `step`."""
        targets, options = step.batch.targets, self.options
        assert targets is not None
        maps = [features[name][: len(targets.counts)] for name in LEVELS]
        predictions = self.head(maps)
        indices, *masks = assign_anchors(targets, self.head.anchors, maps, options["ANCHOR_THRESH"])
        positive_mask, flat_indices = masks[0], indices.flatten(1)
        boxes = batched_gather(predictions.boxes, flat_indices).unflatten(1, indices.shape[1:])
        logits = batched_gather(predictions.logits, flat_indices).unflatten(1, indices.shape[1:])
        target_boxes = torch.where(positive_mask[..., None], targets.boxes[:, :, None], boxes.detach())
        one_hot = targets.classes[..., None, None] == torch.arange(logits.shape[3], device=logits.device)
        class_losses = F.binary_cross_entropy_with_logits(logits, one_hot.expand_as(logits).float(), reduction="none")

        zeros = torch.zeros_like(predictions.objectness)
        positive, ignored = (zeros.scatter_add(1, flat_indices, mask.flatten(1).float()) > 0 for mask in masks)
        predicted_boxes = predictions.boxes.detach().contiguous()
        iou, _, _ = match_boxes(predicted_boxes, targets.boxes, targets.counts)
        ignored = ignored | targets.gather_ignore_regions().contain_candidates(predicted_boxes)
        scores = positive * (1 - targets.smoothing[:, None] / 2)
        weights = (positive | ((iou <= options["IGNORE_THRESH"]) & ~ignored)).float()
        objectness = F.binary_cross_entropy_with_logits(predictions.objectness, scores, weights, reduction="sum")
        step.losses["loss_objectness"] = objectness / positive.sum().clamp(min=len(positive))
        step.losses["loss_cls"] = masked_mean(class_losses.sum(3), positive_mask)
        box_losses = compute_iou_loss(boxes, target_boxes, "ciou")
        step.losses["loss_box_reg"] = options["BOX_WEIGHT"] * masked_mean(box_losses, positive_mask)

    def predict_boxes(self, features: dict[str, Tensor], sizes: Tensor) -> Detections:
        """Score each anchor by the product of class probability and objectness, and apply NMS."""
        predictions = self.head([features[name] for name in LEVELS])
        scores = predictions.logits.sigmoid() * predictions.objectness.sigmoid()[..., None]
        return select_top_detections(predictions.boxes, scores, sizes, self.selection)


def _build_anchors(cfg: CfgNode) -> Tensor:
    count = len(_STRIDES) * _ANCHORS_PER_LEVEL
    if cfg.DGOD.YOLO.FIT_ANCHORS and cfg.DATASETS.TRAIN:
        return fit_anchors(cfg, count)
    anchors = cfg.DGOD.YOLO.ANCHORS
    if len(anchors) != count or not all(isinstance(p, tuple | list) and len(p) == 2 and min(p) > 0 for p in anchors):
        raise DGODError(f"DGOD.YOLO.ANCHORS must be {count} pairs of a positive width and height, not {anchors}.")
    return torch.tensor(anchors)


def _build_output_conv(channels: int, biases: Sequence[float]) -> nn.Conv2d:
    conv = nn.Conv2d(channels, len(biases) * _ANCHORS_PER_LEVEL, 1)
    nn.init.normal_(conv.weight, std=0.01)
    conv.bias = nn.Parameter(torch.tensor(biases, dtype=torch.float32).repeat_interleave(_ANCHORS_PER_LEVEL))
    return conv
