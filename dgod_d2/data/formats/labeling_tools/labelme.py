"""labelme, and the tools that extend its format, such as X-AnyLabeling: one JSON file of `shapes` per image."""

import base64
import io
import math
from typing import Any

import numpy as np
from PIL import Image

from dgod_d2.data.dataset import Box, Labels, Size, compute_bounding_box, make_box
from dgod_d2.data.formats.box_fields import has_ignore_flag, make_corner_labels
from dgod_d2.data.formats.labeling_tools import shapes
from dgod_d2.data.formats.parsing import convert_parse_errors, parse_declared_size, read_json

_POLYGON_TYPES = ("polygon", "oriented_rectangle", "rotation", "quadrilateral")  # the points are already rotated
_TYPES_WITHOUT_AREA = ("point", "points", "line", "linestrip")
_BACKGROUND_LABEL, _IGNORE_LABEL = "_background_", "__ignore__"


def matches_label_file(content: Any) -> bool:
    """Whether the parsed JSON `content` is the labelme file of an image."""
    return isinstance(content, dict) and "shapes" in content and not content.keys().isdisjoint(("imagePath", "version"))


def parse_label_file(path: str) -> Labels:
    """Return the boxes of one image. Points and lines have no box."""
    content = read_json(path)
    with convert_parse_errors(path):
        size = parse_declared_size(content.get("imageHeight"), content.get("imageWidth"))
        items = list(content["shapes"])
    parsed_shapes = []
    for index, item in enumerate(items):
        with convert_parse_errors(f"{path}, shapes[{index}]"):
            shape_type, label = item.get("shape_type") or "polygon", shapes.parse_class_name(item["label"])
            if shape_type in _TYPES_WITHOUT_AREA or label == _BACKGROUND_LABEL:
                continue
            if box := _parse_geometry(None if label == _IGNORE_LABEL else label, shape_type, item, size):
                if box.name is None or has_ignore_flag(item) or has_ignore_flag(item.get("flags") or {}):
                    box = box._replace(iscrowd=True)
                group_id = None if item.get("group_id") in (None, "") else str(item["group_id"])
                parsed_shapes.append(shapes.Shape(box, group_id, shape_type == "rectangle"))
    return make_corner_labels(shapes.merge_groups(parsed_shapes), size)


def _parse_geometry(name: str | None, shape_type: str, item: dict[str, Any], size: Size | None) -> Box | None:
    points = shapes.parse_points(item["points"], 3 if shape_type in _POLYGON_TYPES else 2)
    if shape_type in _POLYGON_TYPES:
        return make_box(name, polygon=points)
    if shape_type == "rectangle":  # the corners are in the order in which they were drawn
        return Box(name, compute_bounding_box(points))
    if shape_type == "circle":  # the center, and a point on the circle
        radius = math.dist(points[:2], points[2:])
        return shapes.make_ellipse_box(name, points[0], points[1], radius, radius)
    if shape_type == "mask":
        return shapes.make_mask_box(name, _decode_mask(item["mask"]), round(points[0]), round(points[1]), size)
    raise ValueError(f"shape_type {shape_type!r} is not supported. Convert the shape to a polygon")


def _decode_mask(text: str) -> np.ndarray:
    """Return the base64-encoded PNG image `text` as boolean [h, w]."""
    try:
        with Image.open(io.BytesIO(base64.b64decode(text)), formats=["PNG"]) as image:
            shapes.check_mask_size(image.height, image.width)
            return np.asarray(image.convert("L")) > 0
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"the mask cannot be decoded as a PNG image ({error})") from None
