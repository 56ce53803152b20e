"""Pascal VOC XML, with the rotated forms of CVAT, DIOR-R, SSDD and roLabelImg and the point lists of AIR-SARShip."""

import math
from typing import Any

from dgod_d2.data.dataset import Box, Labels, compute_rotated_corners, make_box
from dgod_d2.data.formats.box_fields import (
    apply_cvat_rotation,
    has_ignore_flag,
    is_normalized,
    make_corner_labels,
    reject_unknown_rotation,
)
from dgod_d2.data.formats.parsing import (
    PARSE_ERRORS,
    convert_parse_errors,
    format_parse_error,
    get_child_texts,
    parse_bool,
    parse_declared_size,
    parse_floats,
    read_xml,
)
from dgod_d2.errors import DGODError

ROOT_TAG = "annotation"
_CORNERS = ("x1", "y1", "x2", "y2", "x3", "y3", "x4", "y4")
_DIOR_CORNERS = [f"{axis}_{key}" for key in ("left_top", "right_top", "right_bottom", "left_bottom") for axis in "xy"]
_STANDARD_TAGS = frozenset({"name", "bndbox", "pose", "truncated", "occluded", "difficult", "part"})


def parse_label_file(path: str) -> Labels:
    """Return the boxes of one image, converted to 0-based, half-open coordinates."""
    root = read_xml(path, ROOT_TAG)
    boxes = []
    for element in root.iter("object"):
        try:
            boxes.append(_parse_object(element))
        except PARSE_ERRORS as error:
            raise DGODError(f"{path}, <object> at line {element.sourceline}: {format_parse_error(error)}.") from None
    size = get_child_texts(next(root.iterchildren("size"), ()))
    with convert_parse_errors(f"{path}, <size>"):
        return make_corner_labels(boxes, parse_declared_size(size.get("height"), size.get("width")))


def _parse_object(element: Any) -> Box:
    # Direct children only: a nested <part> also has a <name> and a <bndbox>.
    fields = {child.tag: child for child in element}
    if len(fields) < len(element) and len(element.findall("bndbox")) > 1:
        raise ValueError("it has more than one <bndbox>")
    name = fields["possibleresult"].findtext("name") if "possibleresult" in fields else fields["name"].text
    if not name or not name.strip():
        raise ValueError("<name> is empty")
    xyxy = _parse_bndbox(get_child_texts(fields["bndbox"])) if "bndbox" in fields else None
    polygon = _parse_polygon(fields)
    if not xyxy and not polygon:
        raise ValueError("it has no <bndbox>, <rotated_bndbox>, <robndbox> or <points>")
    difficult = "difficult" in fields and parse_bool(fields["difficult"].text)
    if fields.keys() <= _STANDARD_TAGS:
        return make_box(name.strip(), xyxy, polygon, difficult)
    texts = get_child_texts(element)
    attributes = {item.findtext("name"): item.findtext("value") for item in fields.get("attributes", ())}
    if (texts.get("coordinate") or "pixel").strip().lower() != "pixel":
        raise ValueError(f"<coordinate> is {texts['coordinate']!r}, but only pixel coordinates are supported")
    if xyxy and not polygon:
        if polygon := apply_cvat_rotation(xyxy, attributes):
            xyxy = None
        elif "polygon" not in fields:
            reject_unknown_rotation(texts)
    box = make_box(name.strip(), xyxy, polygon, difficult)
    return box._replace(iscrowd=has_ignore_flag(texts) or has_ignore_flag(attributes))


def _parse_bndbox(texts: dict[str, Any]) -> tuple[float, float, float, float]:
    x0, y0, x1, y1 = parse_floats((texts["xmin"], texts["ymin"], texts["xmax"], texts["ymax"]))
    if len(texts) > 4:
        reject_unknown_rotation(texts)
    if x1 < 2 and is_normalized((x0, y0, x1, y1)):
        return x0, y0, x1, y1
    if x0 == y0 == x1 == y1 == 1:
        raise ValueError("the box (1, 1, 1, 1) is a placeholder, so this image belongs in DATASETS.UNLABELED")
    return x0 - 1, y0 - 1, x1, y1  # from 1-based and inclusive


def _parse_polygon(fields: dict[str, Any]) -> list[float] | None:
    if "rotated_bndbox" in fields:
        texts = get_child_texts(fields["rotated_bndbox"])
        return parse_floats(texts[key] for key in _CORNERS)
    if "robndbox" in fields:
        texts = get_child_texts(fields["robndbox"])
        if _DIOR_CORNERS[0] in texts:
            return parse_floats(texts[key] for key in _DIOR_CORNERS)
        cx, cy, width, height, angle = parse_floats(texts[key] for key in ("cx", "cy", "w", "h", "angle"))
        if abs(angle) > math.tau + 0.01:
            raise ValueError(f"<angle> is {angle:g}, but <robndbox> takes radians clockwise, at most 2 pi")
        return compute_rotated_corners(cx, cy, width, height, angle)
    if "points" in fields:
        points = [parse_floats(point.text.split(","), 2) for point in fields["points"]]
        if len(points) < 3:
            raise ValueError("<points> has fewer than three points")
        return [value for point in points for value in point]
    return None
