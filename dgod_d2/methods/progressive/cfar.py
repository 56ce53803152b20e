"""Gaussian CFAR, the non-learning baseline of Shi et al. (TGRS 2022, Table I)."""

from statistics import NormalDist
from typing import Any

import cv2
import numpy as np
from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY, detector_postprocess
from detectron2.structures import Instances
from torch import nn

from dgod_d2.config import config_section, require_range
from dgod_d2.errors import DGODError
from dgod_d2.inference.detection_arrays import DetectionArrays
from dgod_d2.modeling.interface import declare_architecture_condition


@config_section
def add_cfar_config(cfg: CfgNode) -> None:
    """GaussianCFAR, a constant false alarm rate detector for radar images, which has no weights."""
    cfar_cfg = cfg.DGOD.CFAR = CfgNode()
    cfar_cfg.FALSE_ALARM_RATE = 1e-6  # the probability that a pixel of Gaussian clutter exceeds the threshold
    cfar_cfg.GUARD_SIZE = 101  # the odd size in pixels of the window excluded from the clutter; longer than a ship
    cfar_cfg.CLUTTER_SIZE = 141  # the odd outer side length in pixels of the ring that estimates the clutter
    cfar_cfg.JOIN_SIZE = 5  # the odd dilation size in pixels that joins bright pixels into one detection
    cfar_cfg.MIN_AREA = 20  # the minimum number of bright pixels in a detection
    declare_architecture_condition("DGOD.CFAR", "GaussianCFAR")


@META_ARCH_REGISTRY.register()
class GaussianCFAR(nn.Module):
    """
    Detects clusters of pixels that exceed the surrounding clutter's mean by a multiple of its standard deviation.

    Each cluster is a box of class 0. Its score is 0.5 at the threshold and approaches 1 with brightness. The arguments
    are the keys of DGOD.CFAR in lower case.
    """

    @configurable
    def __init__(
        self, *, false_alarm_rate: float, guard_size: int, clutter_size: int, join_size: int, min_area: int
    ) -> None:
        super().__init__()
        sizes = (guard_size, clutter_size, join_size)
        if guard_size >= clutter_size or not all(size > 0 and size % 2 for size in sizes):
            raise DGODError(f"DGOD.CFAR's sizes {sizes} must be odd and positive, with GUARD_SIZE under CLUTTER_SIZE.")
        self.threshold = -NormalDist().inv_cdf(false_alarm_rate)
        self.guard_size, self.clutter_size, self.join_size = sizes
        self.min_area = min_area

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        """Return the constructor arguments for `cfg`."""
        require_range(cfg, "DGOD.CFAR", FALSE_ALARM_RATE="(0, 0.5)")
        return {key.lower(): value for key, value in cfg.DGOD.CFAR.items()}

    def forward(self, batched_inputs: list[dict[str, Any]]) -> list[dict[str, Instances]]:
        """Run inference in Detectron2's input and output format. Raises `DGODError` in training mode."""
        if self.training:
            raise DGODError("GaussianCFAR has nothing to train. Score it with --eval-only.")
        results = []
        for item in batched_inputs:
            gray = item["image"].numpy(force=True).mean(axis=0, dtype=np.float32)
            instances = self.cluster_pixels(self.compute_z_scores(gray)).to_instances(gray.shape)
            size = item.get("height", gray.shape[0]), item.get("width", gray.shape[1])
            results.append({"instances": detector_postprocess(instances, *size)})
        return results

    def compute_z_scores(self, gray: np.ndarray) -> np.ndarray:
        """Return how many standard deviations each pixel of `gray` [H, W] lies above its clutter mean."""
        count = self._sum_ring(np.ones_like(gray))
        mean, mean_square = (
            # An image no larger than the guard window has no ring, so all its pixels are the clutter.
            np.divide(self._sum_ring(values), count, out=np.full_like(gray, values.mean()), where=count > 0)
            for values in (gray, gray * gray)
        )
        # The variance is at least 1, or any outlier on a constant background would have an infinite z-score.
        return (gray - mean) / np.sqrt(np.maximum(mean_square - mean * mean, 1))

    def cluster_pixels(self, z_scores: np.ndarray) -> DetectionArrays:
        """Return one detection per connected component of `z_scores` [H, W] above the threshold."""
        is_bright = z_scores > self.threshold
        joined = cv2.dilate(is_bright.astype(np.uint8), np.ones((self.join_size,) * 2, np.uint8))
        count, label_map = cv2.connectedComponents(joined)
        y, x = np.divmod(np.flatnonzero(is_bright), is_bright.shape[1])
        labels, points = label_map[y, x].astype(int), np.column_stack([x, y])
        top_left, bottom_right = np.full((count, 2), max(is_bright.shape)), np.zeros((count, 2), int)
        np.minimum.at(top_left, labels, points)
        np.maximum.at(bottom_right, labels, points + 1)
        area = np.bincount(labels, minlength=count)
        keep = area >= max(1, self.min_area)
        brightness = np.bincount(labels, z_scores[y, x], count)[keep] / area[keep]
        scores = 1 - 0.5 * self.threshold / brightness
        boxes = np.hstack([top_left, bottom_right])[keep].astype(np.float32)
        return DetectionArrays(boxes, scores.astype(np.float32), np.zeros(len(boxes), np.int64)).sort_by_score()

    def _sum_ring(self, values: np.ndarray) -> np.ndarray:
        outer, guard = (
            cv2.boxFilter(values, -1, (size, size), normalize=False, borderType=cv2.BORDER_CONSTANT)
            for size in (self.clutter_size, self.guard_size)
        )
        return outer - guard
