"""Conversion of the shapes that labeling tools draw to boxes: polygons, ellipses, masks and groups of them."""

import math
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask as mask_utils

from dgod_d2.data.dataset import Box, Size, compute_bounding_box, make_box
from dgod_d2.data.formats.parsing import parse_floats

MAX_MASK_PIXELS = 1 << 28
_ELLIPSE_ANGLES = [math.tau * index / 32 for index in range(32)]


class Shape(NamedTuple):
    """One drawn shape. Shapes with the same class name and the same `group_id` are parts of one object."""

    box: Box
    group_id: Hashable | None
    is_rectangle: bool


def parse_class_name(label: Any) -> str:
    """Return the stripped text of `label`. Raises ValueError if it is empty."""
    if label is None or not (name := str(label).strip()):
        raise ValueError("a label is empty")
    return name


def parse_points(points: Iterable[Iterable[Any]], min_count: int) -> list[float]:
    """Return at least `min_count` (x, y) pairs as `x1, y1, x2, y2, ...`."""
    values = [value for point in points for value in parse_floats(point, 2)]
    if len(values) < 2 * min_count:
        raise ValueError(f"a shape has {len(values) // 2} points, but needs at least {min_count}")
    return values


def make_ellipse_box(name: str | None, cx: float, cy: float, rx: float, ry: float, degrees: float = 0) -> Box:
    """Return the exact bounds of an ellipse rotated clockwise about its center, with an inscribed polygon."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    offsets = [(rx * math.cos(angle), ry * math.sin(angle)) for angle in _ELLIPSE_ANGLES]
    polygon = [value for x, y in offsets for value in (cx + x * cos - y * sin, cy + x * sin + y * cos)]
    half_width, half_height = math.hypot(rx * cos, ry * sin), math.hypot(rx * sin, ry * cos)
    return make_box(name, (cx - half_width, cy - half_height, cx + half_width, cy + half_height), polygon)


def check_mask_size(height: int, width: int) -> None:
    """Raise ValueError if a mask of this size exceeds `MAX_MASK_PIXELS`."""
    if height * width > MAX_MASK_PIXELS:
        raise ValueError(f"a mask of {width}x{height} has more than the limit of {MAX_MASK_PIXELS:,} pixels")


def make_mask_box(name: str | None, mask: np.ndarray, left: int, top: int, size: Size | None) -> Box | None:
    """
    Return the bounds of a mask with its COCO RLE, or None if it has no foreground pixel in the image.

    Args:
        mask: boolean [h, w], whose first pixel is at (`left`, `top`) in the image.
        size: the (height, width) of the image.
    """
    if size is None:
        raise ValueError("a mask needs the height and width of its image")
    height, width = size
    check_mask_size(height, width)
    mask = mask[max(-top, 0) : max(height - top, 0), max(-left, 0) : max(width - left, 0)]
    # Where a run starts or ends, in column-major order. No array of the image's size is allocated.
    xs, ys = np.nonzero(np.diff(mask.T, axis=1, prepend=False, append=False))
    if not len(xs):
        return None
    xs, ys = xs + max(left, 0), ys + max(top, 0)
    counts = np.diff(xs * height + ys, prepend=0, append=height * width).tolist()
    rle = mask_utils.frPyObjects({"size": [height, width], "counts": counts}, height, width)
    xyxy = float(xs.min()), float(ys.min()), float(xs.max() + 1), float(ys.max())
    return Box(name, xyxy, extras={"segmentation": rle | {"counts": rle["counts"].decode()}})


def merge_groups(shapes: Iterable[Shape]) -> list[Box]:
    """Return one box per object. A group with several rectangles relates distinct objects, and is not merged."""
    groups: dict[Hashable, list[Shape]] = {}
    for index, shape in enumerate(shapes):
        groups.setdefault(index if shape.group_id is None else (shape.box.name, shape.group_id), []).append(shape)
    boxes = []
    for group in groups.values():
        if len(group) == 1 or sum(shape.is_rectangle for shape in group) > 1:
            boxes += [shape.box for shape in group]
        else:
            boxes.append(_merge_parts([shape.box for shape in group]))
    return boxes


def _merge_parts(parts: list[Box]) -> Box:
    segmentations = [part.extras["segmentation"] for part in parts if part.extras]
    polygons = [polygon for item in segmentations if isinstance(item, list) for polygon in item]
    segmentation: Any = polygons
    if masks := [item for item in segmentations if isinstance(item, dict)]:
        height, width = masks[0]["size"]
        # Rasterization allocates memory in proportion to the length of an edge.
        limit = 2 * max(height, width)
        polygons = [np.clip(polygon, -limit, limit).tolist() for polygon in polygons]
        rle = mask_utils.merge(masks + (mask_utils.frPyObjects(polygons, height, width) if polygons else []))
        segmentation = rle | {"counts": rle["counts"].decode()}
    xyxy = compute_bounding_box([value for part in parts for value in part.xyxy])
    return Box(parts[0].name, xyxy, any(part.iscrowd for part in parts), {"segmentation": segmentation})
