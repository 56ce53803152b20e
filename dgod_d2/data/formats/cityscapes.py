"""Cityscapes and Foggy Cityscapes: a `*_polygons.json` for each scene."""

import re
from typing import Any

import numpy as np

from dgod_d2.data.dataset import Box, Labels
from dgod_d2.data.formats.occlusion import compute_visible_boxes
from dgod_d2.data.formats.parsing import convert_parse_errors, parse_bool, parse_declared_size, read_json

CLASSES = ("person", "rider", "car", "truck", "bus", "train", "motorcycle", "bicycle")
# Regions, and objects that the benchmark does not score. Any other label is a user-defined class.
_UNSCORED_LABELS = {
    *("unlabeled", "ego vehicle", "rectification border", "out of roi", "static", "dynamic", "ground"),
    *("road", "sidewalk", "parking", "rail track", "building", "wall", "fence", "guard rail", "bridge"),
    *("tunnel", "pole", "traffic light", "traffic sign", "vegetation", "terrain", "sky"),
    *("caravan", "trailer", "license plate"),
}
LABEL_SUFFIX = "_polygons.json"
MASK_NAME = re.compile(r"_gt(Fine|Coarse)_")
STEM_SUFFIX = re.compile(r"_(leftImg8bit(_foggy_beta_[\d.]+)?|gt(Fine|Coarse)_polygons)$")
"""The suffix that follows the scene name in the stems of its images and its label file."""


def parse_label_file(path: str) -> Labels:
    """Return the box of each object's visible region. Each polygon occludes those listed before it."""
    content = read_json(path)
    layers: list[tuple[np.ndarray, Box | None]] = []
    with convert_parse_errors(path):
        for item in content["objects"]:
            label = item["label"].strip()
            name = label.removesuffix("group")
            if not name:
                raise ValueError("a label is empty")
            # The benchmark does not rasterize license plates, so they do not occlude their vehicles.
            if parse_bool(item.get("deleted")) or name.lower() == "license plate":
                continue
            if name.lower() not in _UNSCORED_LABELS:
                vertices = _parse_vertices(item)
                # Vertices are pixel indices, and the pixels on the outline belong to the object.
                (x0, y0), (x1, y1) = vertices.min(axis=0).tolist(), vertices.max(axis=0).tolist()
                extras = {"segmentation": [(vertices + 0.5).ravel().tolist()]} if len(vertices) >= 3 else None
                layers.append((vertices, Box(name, (x0, y0, x1 + 1, y1 + 1), name != label, extras)))
            elif layers and item["polygon"]:  # a polygon behind all objects occludes none
                layers.append((_parse_vertices(item), None))
        size = parse_declared_size(content.get("imgHeight"), content.get("imgWidth"))
        return Labels(compute_visible_boxes(layers, size), size)


def _parse_vertices(item: dict[str, Any]) -> np.ndarray:
    """Return the polygon of `item` with shape (N, 2)."""
    vertices = np.array(item["polygon"], float)
    if not vertices.size:
        raise ValueError(f"a {item['label']} has an empty polygon")
    if vertices.shape[1:] != (2,) or not np.isfinite(vertices).all():
        raise ValueError(f"the polygon of a {item['label']} is not a list of finite [x, y] pairs")
    return vertices
