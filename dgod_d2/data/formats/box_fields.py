"""Annotation fields common to several formats: box modes, rotation attributes and ignore flags."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from detectron2.structures import BoxMode

from dgod_d2.data.dataset import Box, Dataset, Labels, Size, compute_bounding_box, compute_rotated_corners
from dgod_d2.data.formats.parsing import is_number, parse_bool, parse_floats

XYXY = tuple[float, float, float, float]

_IGNORE_KEYS = frozenset(
    {"iscrowd", "is_crowd", "crowd", "ignore", "ignored", "difficult", "isGroupOf", "IsGroupOf", "is_group_of"}
)
_ANGLE_KEYS = frozenset({"rotation", "angle", "theta"})


def has_ignore_flag(fields: Mapping[str, Any]) -> bool:
    """Whether `fields` mark the box as a crowd, a group, a difficult object or an ignore region."""
    return any(parse_bool(fields[key]) for key in _IGNORE_KEYS.intersection(fields))


def convert_box(bbox: Any, mode: BoxMode, get_size: Callable[[], Size]) -> tuple[XYXY, list[float] | None]:
    """Return `bbox` as XYXY in pixels, and its polygon if it is rotated. Only relative modes call `get_size`."""
    if mode == BoxMode.XYWHA_ABS:
        cx, cy, box_width, box_height, degrees = parse_floats(bbox, 5)
        # Detectron2's angles are counterclockwise.
        polygon = compute_rotated_corners(cx, cy, box_width, box_height, -math.radians(degrees))
        return compute_bounding_box(polygon), polygon
    x0, y0, x1, y1 = parse_floats(bbox, 4)
    if mode in (BoxMode.XYWH_ABS, BoxMode.XYWH_REL):
        x1, y1 = x0 + x1, y0 + y1
    if mode in (BoxMode.XYXY_REL, BoxMode.XYWH_REL):  # which BoxMode.convert rejects
        height, width = get_size()
        x0, y0, x1, y1 = x0 * width, y0 * height, x1 * width, y1 * height
    return (x0, y0, x1, y1), None


def apply_cvat_rotation(xyxy: XYXY, attributes: Mapping[str, Any]) -> list[float] | None:
    """
    Return the polygon of a rotated CVAT rectangle, or None if it is not rotated. CVAT exports the unrotated
    rectangle, with `attributes["rotation"]` in degrees clockwise about its center.
    """
    degrees = _parse_angle("rotation", attributes.get("rotation"))
    if not degrees % 360:
        return None
    x0, y0, x1, y1 = xyxy
    if x1 < x0 or y1 < y0:
        raise ValueError("the rotated box has a negative width or height")
    return compute_rotated_corners((x0 + x1) / 2, (y0 + y1) / 2, x1 - x0, y1 - y0, math.radians(degrees))


def reject_unknown_rotation(fields: Mapping[str, Any]) -> None:
    """Raise ValueError for a nonzero angle in `fields`: its unit, direction and pivot vary between producers."""
    for key in _ANGLE_KEYS.intersection(fields):
        if angle := _parse_angle(key, fields[key]):
            raise ValueError(
                f"the box has {key} {angle:g}, whose unit, direction and pivot are unknown. Store the corners as a "
                f"polygon, or remove {key!r} if the box already encloses the object"
            )


def _parse_angle(key: str, value: Any) -> float:
    """Return 0 for an unset value, and for an `angle` or `theta` without digits, such as the viewpoint "front"."""
    if is_number(text := str(value or 0).strip()):
        return parse_floats([text])[0]
    if any(map(str.isdigit, text)) or (key == "rotation" and text.lower() not in ("", "none", "unspecified")):
        raise ValueError(f"{key} is {value!r}, not a number. Write the angle, or rename the field if it is no angle")
    return 0


def scale_box(box: Box, height: float, width: float) -> Box:
    """Multiply the coordinates of `box` and of its polygons by `height` and `width`. Other extras are unchanged."""
    x0, y0, x1, y1 = box.xyxy
    if (extras := box.extras) and "segmentation" in extras:
        polygons = [[v * (width, height)[i % 2] for i, v in enumerate(polygon)] for polygon in extras["segmentation"]]
        extras = extras | {"segmentation": polygons}
    return Box(box.name, (x0 * width, y0 * height, x1 * width, y1 * height), box.iscrowd, extras)


def is_normalized(xyxy: XYXY, limit: float = 1.01) -> bool:
    """Whether no coordinate exceeds `limit` and one is fractional, which no box in pixels plausibly satisfies."""
    return max(xyxy) <= limit and any(value % 1 for value in xyxy)


def make_corner_labels(boxes: list[Box], declared_size: Size | None = None) -> Labels:
    """Return the labels of a format that stores corners, which converters write in pixels or normalized."""
    normalized = all(max(box.xyxy) <= 1.01 for box in boxes) and any(is_normalized(box.xyxy) for box in boxes)
    return Labels(boxes, declared_size, normalized)


def check_pixel_units(dataset: Dataset, source: str, remedy: str) -> None:
    """Record an error if all boxes of `dataset` are normalized, although its format specifies pixels."""
    has_fractions = False
    for sample in dataset.samples:
        for box in sample.boxes:
            if max(box.xyxy) > 2:  # the sum of a normalized coordinate and a normalized size
                return
            has_fractions = has_fractions or is_normalized(box.xyxy, limit=2)
    if has_fractions:
        dataset.add_error(
            "malformed annotation", f"{source}: all box coordinates are normalized, not in pixels. {remedy}"
        )
