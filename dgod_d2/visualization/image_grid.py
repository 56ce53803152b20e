"""Grids of captioned thumbnails."""

import itertools
from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageOps

_GAP = 4
_COLUMN_COUNT = 4


def add_caption(image: Image.Image, text: str) -> Image.Image:
    """Draw `text` at the bottom left of `image`, in place, and return the image."""
    draw, top = ImageDraw.Draw(image), image.height - 14
    draw.rectangle((0, top, draw.textbbox((4, top), text)[2] + 4, image.height), "black")
    draw.text((4, top), text, "white")
    return image


def make_wrapped_image_grid(images: Sequence[Image.Image], thumbnail_size: int) -> Image.Image:
    """Arrange `images` in rows of four with `make_image_grid`."""
    return make_image_grid(list(itertools.batched(images, _COLUMN_COUNT)), thumbnail_size)


def make_image_grid(rows: Sequence[Sequence[Image.Image]], thumbnail_size: int = 256) -> Image.Image:
    """Paste `rows` of images into one image, each scaled so that its longer edge is `thumbnail_size` pixels."""
    thumbnails = [[ImageOps.contain(image, (thumbnail_size, thumbnail_size)) for image in row] for row in rows]
    x_stride, y_stride = thumbnail_size + _GAP, max(image.height for row in thumbnails for image in row) + _GAP
    grid = Image.new("RGB", (x_stride * max(map(len, rows)) - _GAP, y_stride * len(rows) - _GAP), "white")
    for y, row in enumerate(thumbnails):
        for x, image in enumerate(row):
            grid.paste(image, (x * x_stride, y * y_stride))
    return grid
