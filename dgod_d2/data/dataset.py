"""The result of every reader: images, boxes with the dataset's class names, and the problems detected."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

Size = tuple[int, int]
"""(height, width)"""


class Box(NamedTuple):
    """One annotated object, with its class name as the dataset spells it."""

    name: str | None
    """None for a region in which every class is ignored."""
    xyxy: tuple[float, float, float, float]
    """0-based and half-open."""
    iscrowd: bool = False
    extras: dict[str, Any] | None = None
    """Additional keys of the annotation, such as `segmentation`."""


class Labels(NamedTuple):
    """The content of one image's label file."""

    boxes: list[Box]
    declared_size: Size | None = None
    normalized: bool = False
    """Whether coordinates are fractions of the image's width and height."""


@dataclass(slots=True)
class Sample:
    """One image and its boxes. `extras` holds additional keys of its record."""

    file_name: str
    image_id: int | str
    size: Size | None = None
    boxes: list[Box] = field(default_factory=list)
    extras: dict[str, Any] | None = None
    size_verified: bool = False
    """Whether reading the size from the image file has been attempted."""


class Problem(NamedTuple):
    """A defect of a dataset. `kind` groups messages; a `fatal` problem is an error, any other a warning."""

    kind: str
    message: str
    fatal: bool


@dataclass
class Dataset:
    """A parsed dataset. `format` is the name of its reader, or `images` if it has no labels."""

    format: str
    samples: list[Sample] = field(default_factory=list)
    category_ids: dict[str, int | str] = field(default_factory=dict)
    """The id of each class name, in the dataset's order. A format without ids repeats the name."""
    problems: list[Problem] = field(default_factory=list)
    excluded_box_counts: Counter[str] = field(default_factory=Counter)
    """The box count of each class that the entry's `classes=` option excludes."""
    inputs: list[str] = field(default_factory=list)
    """The files and directories whose modification invalidates a cached copy of this dataset."""

    def add_problem(self, kind: str, message: object, fatal: bool) -> None:
        """Record a problem. Readers continue after one, so that a single pass reports all of them."""
        self.problems.append(Problem(kind, str(message), fatal))

    def add_error(self, kind: str, message: object) -> None:
        """Record a problem that makes the dataset unusable."""
        self.add_problem(kind, message, fatal=True)

    def add_warning(self, kind: str, message: object) -> None:
        """Record a problem that leaves the dataset usable."""
        self.add_problem(kind, message, fatal=False)

    def set_classes_from_boxes(self) -> None:
        """Set `category_ids` to the sorted class names of the boxes, for a format that declares no classes."""
        names = {box.name for sample in self.samples for box in sample.boxes}
        self.category_ids = {name: name for name in sorted(filter(None, names))}


def compute_bounding_box(polygon: Sequence[float]) -> tuple[float, float, float, float]:
    """Return the axis-aligned XYXY box of the polygon `x1, y1, x2, y2, ...`."""
    xs, ys = polygon[::2], polygon[1::2]
    return min(xs), min(ys), max(xs), max(ys)


def compute_rotated_corners(cx: float, cy: float, width: float, height: float, angle: float) -> list[float]:
    """Return the polygon of a box rotated by `angle` radians, clockwise with the y axis pointing down."""
    cos, sin = math.cos(angle), math.sin(angle)
    offsets = [(sx * width / 2, sy * height / 2) for sx, sy in ((-1, -1), (1, -1), (1, 1), (-1, 1))]
    return [value for x, y in offsets for value in (cx + x * cos - y * sin, cy + x * sin + y * cos)]


def make_box(
    name: str | None, xyxy: Sequence[float] | None = None, polygon: list[float] | None = None, difficult: bool = False
) -> Box:
    """Return a box with the bounds `xyxy`, or else those of `polygon`. A `difficult` box is also a crowd."""
    extras: dict[str, Any] = {"segmentation": [polygon]} if polygon else {}
    if difficult:
        extras["difficult"] = 1
    x0, y0, x1, y1 = xyxy or compute_bounding_box(polygon or ())
    return Box(name, (x0, y0, x1, y1), difficult, extras or None)
