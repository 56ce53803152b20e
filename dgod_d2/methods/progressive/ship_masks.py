"""Ship masks, decoded from a box's segmentation or estimated from its contrast with the surrounding water."""

from typing import Any

import cv2
import numpy as np
from pycocotools import mask as rle

from dgod_d2.data.records import Record

Window = tuple[slice, slice]

_MARGIN = 3  # pixels of water around a box, used to estimate the water's color and to feather the edge


def append_ship_channel(image: np.ndarray, record: Record) -> np.ndarray:
    """Append a channel to the RGB `image` that rises from 0 at each ship's outline to 255 at its center line."""
    ships = np.zeros(image.shape[:2], np.uint8)
    for annotation in record.get("annotations", ()):
        window, mask = extract_ship_mask(image, annotation) or _threshold_at_median(image, annotation)
        depth = cv2.distanceTransform(np.pad(mask.astype(np.uint8), 1), cv2.DIST_L2, 3)[1:-1, 1:-1]
        ships[window] = np.maximum(ships[window], 255 * depth / depth.max(initial=1))
    return np.dstack([image, ships])


def extract_ship_mask(image: np.ndarray, annotation: dict[str, Any]) -> tuple[Window, np.ndarray] | None:
    """Return a window around the box and the ship's mask in it, or None if the ship cannot be segmented."""
    limits = np.tile(image.shape[1::-1], 2)
    box = np.round(annotation["bbox"]).astype(int).clip(0, limits)
    left, top, right, bottom = np.add(box, (-_MARGIN, -_MARGIN, _MARGIN, _MARGIN)).clip(0, limits)
    window = np.s_[top:bottom, left:right]
    mask: np.ndarray | None
    if segmentation := annotation.get("segmentation"):
        mask = _decode_segmentation(segmentation, *image.shape[:2])[window]
    else:
        mask = _estimate_mask(image[window], box - (left, top, left, top))
    return (window, mask) if mask is not None and mask.any() else None


def _estimate_mask(patch: np.ndarray, box: np.ndarray) -> np.ndarray | None:
    """The convex hull of the pixels that differ from the water around `box`, or None unless they span the box."""
    x0, y0, x1, y1 = box
    inside = np.zeros(patch.shape[:2], bool)
    inside[y0:y1, x0:x1] = True
    if inside.all() or not inside.any():
        return None
    distance = np.abs(patch - np.median(patch[~inside], axis=0)).max(2).astype(np.uint8)
    values = distance[inside]
    threshold, _ = cv2.threshold(values, 0, 1, cv2.THRESH_OTSU)
    # Half the midpoint of Otsu's two class means: the midpoint itself keeps only a hull's brightest pixels.
    groups = values[values <= threshold], values[values > threshold]
    is_foreground = distance > sum(group.mean() for group in groups if group.size) / 4
    if is_foreground[~inside].mean() > 0.25:  # a quay or another ship, not water
        return None
    joined = cv2.morphologyEx((is_foreground & inside).astype(np.uint8), cv2.MORPH_CLOSE, np.ones((3, 3), np.uint8))
    count, label_map, statistics, _ = cv2.connectedComponentsWithStats(joined)
    if count < 2:
        return None
    largest = 1 + statistics[1:, cv2.CC_STAT_AREA].argmax()
    if (statistics[largest, 2:4] < 0.7 * np.array([x1 - x0, y1 - y0])).any():
        return None
    hull = cv2.convexHull(cv2.findNonZero((label_map == largest).astype(np.uint8)))
    return cv2.fillConvexPoly(np.zeros_like(joined), hull, 1) * inside


def _threshold_at_median(image: np.ndarray, annotation: dict[str, Any]) -> tuple[Window, np.ndarray]:
    """A coarse mask for a ship at a quay: adequate for the radar model, but not for composites."""
    left, top, right, bottom = np.round(annotation["bbox"]).astype(int).clip(0)
    gray = image[top:bottom, left:right].mean(2)
    return np.s_[top:bottom, left:right], gray >= (np.median(gray) if gray.size else 0)


def _decode_segmentation(segmentation: Any, height: int, width: int) -> np.ndarray:
    if isinstance(segmentation, list):
        segmentation = rle.merge(rle.frPyObjects(segmentation, height, width))
    elif isinstance(segmentation["counts"], list):
        segmentation = rle.frPyObjects(segmentation, height, width)
    return rle.decode(segmentation)
