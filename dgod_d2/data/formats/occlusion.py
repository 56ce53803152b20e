"""The visible regions of polygons that are drawn over one another."""

from collections.abc import Sequence

import cv2
import numpy as np
from PIL import Image, ImageDraw

from dgod_d2.data.dataset import Box, Size

_MAX_PIXEL_COUNT = 1 << 28


def compute_visible_boxes(layers: Sequence[tuple[np.ndarray, Box | None]], size: Size | None) -> list[Box]:
    """
    Rasterize polygons with Pillow, as cityscapesScripts does for the benchmark's instance masks. Detectron2's JSON
    loader subtracts exact polygons instead, so its boxes also enclose slivers that contain no pixel.

    Args:
        layers: (vertices, box) from back to front. `vertices` has shape (N, 2) and holds pixel indices (x, y);
            pixels on the outline belong to the polygon. `box` is None for a polygon that only occludes.
        size: the (height, width) of the image, if known.

    Returns:
        The boxes in the same order. A partly occluded one has the bounds and the outer contours of its visible
        pixels in the image, and a fully occluded one is omitted.
    """
    if len(layers) < 2:
        return [box for _, box in layers if box]
    width, height = (int(value) + 2 for value in abs(np.concatenate([layer[0] for layer in layers])).max(axis=0))
    if width * height > _MAX_PIXEL_COUNT:
        raise ValueError(f"the polygons span more than the limit of {_MAX_PIXEL_COUNT:,} pixels")
    index_image = Image.new("I", (min(width, size[1]), min(height, size[0])) if size else (width, height), -1)
    objects = []
    for index, (vertices, box) in enumerate(layers):
        polygon = vertices.round().astype(int)
        # Pillow requires two vertices.
        ImageDraw.Draw(index_image).polygon(polygon.ravel().tolist() * (1 if len(polygon) > 1 else 2), fill=index)
        if box:
            x0, y0, x1, y1 = np.clip([polygon.min(0), polygon.max(0) + 1], 0, index_image.size).ravel().tolist()
            bounds = x0, y0, x1, y1
            objects.append((index, box, bounds, np.count_nonzero(np.asarray(index_image.crop(bounds)) == index)))
    boxes = []
    for index, box, bounds, pixel_count in objects:
        visible_mask = np.asarray(index_image.crop(bounds)) == index
        if np.count_nonzero(visible_mask) == pixel_count:
            boxes.append(box)
        elif visible_mask.any():
            boxes.append(_fit_box_to_mask(box, visible_mask.view(np.uint8), float(bounds[0]), float(bounds[1])))
    return boxes


def _fit_box_to_mask(box: Box, mask: np.ndarray, left: float, top: float) -> Box:
    x, y, width, height = cv2.boundingRect(mask)
    x0, y0, x1, y1 = left + x, top + y, left + x + width, top + y + height
    contours, _ = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    offset = np.array([left, top]) + 0.5
    polygons = [(contour + offset).ravel().tolist() for contour in contours if len(contour) >= 3]
    segmentation = polygons or [[x0, y0, x1, y0, x1, y1, x0, y1]]  # a region of 1 pixel in width has no contour
    return box._replace(xyxy=(x0, y0, x1, y1), extras={"segmentation": segmentation})
