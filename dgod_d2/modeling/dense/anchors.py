"""YOLO's anchors: (width, height) pairs, compared and fitted by the IoU of concentric boxes."""

import logging

import torch
from detectron2.config import CfgNode
from detectron2.data.transforms import ResizeShortestEdge
from detectron2.structures import BoxMode
from torch import Tensor

from dgod_d2.data.catalog import labelled_records
from dgod_d2.data.imaging.tiles import tile_records
from dgod_d2.errors import DGODError

logger = logging.getLogger(__name__)


def compute_shape_iou(sizes: Tensor, anchors: Tensor) -> Tensor:
    """Return the IoU [..., A] of concentric boxes with (width, height) `sizes` [..., 2] and `anchors` [A, 2]."""
    intersection_area = sizes[..., None, :].minimum(anchors).prod(-1)
    return intersection_area / (sizes.prod(-1, keepdim=True) + anchors.prod(-1) - intersection_area)


def cluster_sizes(sizes: Tensor, anchor_count: int, iteration_count: int = 50) -> Tensor:
    """
    Return anchors [anchor_count, 2] by ascending area, from YOLOv2's IoU k-means on `sizes` [N, 2].

    The centroids start at quantiles of the area, so the result needs no seed.
    """
    sizes = sizes[sizes.prod(1).argsort(stable=True)]
    anchors = sizes[((torch.arange(anchor_count) + 0.5) / anchor_count * len(sizes)).long()]
    for _ in range(iteration_count):
        assignments = compute_shape_iou(sizes, anchors).argmax(1)
        member_counts = torch.bincount(assignments, minlength=anchor_count)[:, None]
        size_sums = torch.zeros_like(anchors).index_add(0, assignments, sizes)
        anchors = torch.where(member_counts > 0, size_sums / member_counts, anchors)
    return anchors[anchors.prod(1).argsort(stable=True)]


def fit_anchors(cfg: CfgNode, anchor_count: int) -> Tensor:
    """Return anchors [anchor_count, 2] for the boxes of DATASETS.TRAIN, resized to the mean INPUT.MIN_SIZE_TRAIN."""
    records = [record for entry in cfg.DATASETS.TRAIN for record in labelled_records(cfg, entry)]
    short_edge = sum(cfg.INPUT.MIN_SIZE_TRAIN) // len(cfg.INPUT.MIN_SIZE_TRAIN)
    sizes = []
    for record in tile_records(cfg, records, target=False):
        height, width = record["height"], record["width"]
        scale = ResizeShortestEdge.get_output_shape(height, width, short_edge, cfg.INPUT.MAX_SIZE_TRAIN)[1] / width
        for box in record["annotations"]:
            *_, box_width, box_height = BoxMode.convert(box["bbox"], box["bbox_mode"], BoxMode.XYWH_ABS)
            if not box.get("iscrowd") and min(box_width, box_height) > 0:
                sizes.append((box_width * (scale or 1), box_height * (scale or 1)))  # a size of 0 disables resizing
    if not sizes:
        raise DGODError("DGOD.YOLO.FIT_ANCHORS needs boxes, but DATASETS.TRAIN has none.")
    anchors = cluster_sizes(torch.tensor(sizes), anchor_count)
    mean_iou = compute_shape_iou(torch.tensor(sizes), anchors).amax(1).mean()
    logger.info("Fitted anchors %s to %d boxes: mean IoU %.2f", anchors.round().int().tolist(), len(sizes), mean_iou)
    return anchors
