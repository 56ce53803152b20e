"""
The columns of a YOLO row. After the class index, Ultralytics writes a box, a box with keypoints, or a polygon
(an oriented box is one), then optionally a confidence, then optionally a track id. One row can be valid in
several of these layouts, so the layout is inferred from a sample of the dataset's rows.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from dgod_d2.data.dataset import Box, make_box
from dgod_d2.data.formats.parsing import parse_floats

Row = Sequence[str]
"""The fields that follow the class index."""

MIN_POLYGON_LENGTH = 6
_MAX_COORDINATE = 1.5  # a box may extend beyond the image
_BOX_MARGIN = 0.1  # of the box size; annotated keypoints may be slightly outside their box
_MIN_POSE_FRACTION = 0.9
_MIN_TRACK_LENGTH = 3
_MIN_SCORE_THRESHOLD = 0.2  # below the detectors' default thresholds; that of Ultralytics is 0.25
_MIN_RECURRING_ID_FRACTION = 0.2


@dataclass(frozen=True)
class RowLayout:
    """How to parse the rows that have `MIN_POLYGON_LENGTH` or more values."""

    has_keypoints: bool = False
    has_trailing_columns: bool = False
    """Whether such rows end with a confidence, a track id or both."""
    ambiguity: str | None = None
    """The error message, if the rows are valid in two layouts."""


def infer_layout(rows: Sequence[Row], has_dataset_yaml: bool) -> RowLayout:
    """
    Return the layout that fits `rows`, or one with an `ambiguity` message if several fit.

    Args:
        rows: a sample of numeric rows with at least `MIN_POLYGON_LENGTH` values.
        has_dataset_yaml: whether the dataset has a YAML file, which then has no `kpt_shape`.
    """
    values = [parse_floats(row) for row in rows]
    lengths = set(map(len, rows))
    if min(lengths) > MIN_POLYGON_LENGTH and max(lengths) - min(lengths) <= 1 and not all(map(_is_obb, values)):
        is_pose = sum(map(_has_keypoints_in_box, values)) >= _MIN_POSE_FRACTION * len(values)
        has_visibility = all(set(row[6::3]) <= {0, 1, 2} for row in values)
        if has_visibility and (is_pose or any(2 in row[6:-1:3] for row in values)):
            return RowLayout(has_keypoints=True)
        if is_pose and not (has_dataset_yaml and all(length % 2 == 0 for length in lengths)):
            return RowLayout(
                ambiguity="the rows are valid both as polygons and as boxes with keypoints. Specify ?names=data.yaml, "
                "with `kpt_shape` for keypoints, or without it for polygons that have no confidence column"
            )
    even_rows = [row for row in rows if len(row) % 2 == 0]
    if not all(map(_ends_with_track_id, even_rows)):
        return RowLayout()
    if len(even_rows) < len(rows) or any(
        row[-1] not in (0, 1) or (row[-1] == 1 and len(row) == MIN_POLYGON_LENGTH) for row in values
    ):
        return RowLayout(has_trailing_columns=True)
    # Every row ends with 0 or 1. That is the y coordinate of an image edge, or the first track id, written as "1".
    if any(row[-1] != "1" or "1" in row[1:-1:2] for row in rows):
        return RowLayout()
    if len(rows) >= _MIN_TRACK_LENGTH:
        return RowLayout(has_trailing_columns=True)
    return RowLayout(
        ambiguity="the last two values are valid both as a vertex and as a confidence with a track id. "
        "Write the coordinate as 1.0, or remove both columns"
    )


def is_confidence_or_track_id(value: float) -> bool:
    """Whether `value` is in [0, 1] or is an integer id. Some trackers write -1 for no track."""
    return 0 <= value <= 1 or (value.is_integer() and value >= -1)


def is_angle_column(files: Sequence[Sequence[tuple[str, float]]]) -> bool:
    """
    Whether the values of the sixth column are more typical of angles than of confidences or track ids.

    A confidence is positive, and is either sorted within a file and class, as Ultralytics writes it, or above a
    score threshold. A track id recurs in consecutive files, or increases. Neither is always a multiple of 5 degrees.

    Args:
        files: for consecutive label files, the (class, last value) of each row with six columns.
    """
    values = {value for rows in files for _, value in rows}
    if any(value % 1 for value in values):
        columns = [[value for key, value in rows if key == name and value % 1] for rows in files for name in dict(rows)]
        is_sorted = any(all(c == sorted(c, reverse=reverse) for c in columns) for reverse in (True, False))
        are_round_angles = all(abs(math.remainder(value, math.radians(5))) < 5e-5 for value in values)
        return 0 in values or are_round_angles or (not is_sorted and min(values) < _MIN_SCORE_THRESHOLD)
    if not 1 < max(values, default=0) <= 360:
        return False
    id_sets = [{value for _, value in rows} for rows in files if rows]
    recurring_count = sum(len(first & second) for first, second in pairwise(id_sets))
    is_track = recurring_count >= _MIN_RECURRING_ID_FRACTION * sum(map(len, id_sets[1:]))
    is_track = is_track or len(id_sets) < _MIN_TRACK_LENGTH or all(min(a) <= min(b) for a, b in pairwise(id_sets))
    return not is_track or all(value % 5 == 0 for value in values)


def parse_row(name: str, row: Row, layout: RowLayout) -> Box:
    """Return the normalized box of class `name`. `layout` applies from `MIN_POLYGON_LENGTH` values up."""
    values = parse_floats(row)
    if len(values) >= MIN_POLYGON_LENGTH and layout.ambiguity:
        raise ValueError(layout.ambiguity)
    if layout.has_keypoints and len(values) >= MIN_POLYGON_LENGTH:
        values = values[:4]
    elif layout.has_trailing_columns and len(values) % 2:
        if not is_confidence_or_track_id(last_value := values.pop()):
            raise ValueError(f"the last value, {last_value:g}, is neither a confidence nor a track id")
    elif len(values) >= MIN_POLYGON_LENGTH and _ends_with_track_id(row):
        values = values[:-2] if layout.has_trailing_columns or values[-1] > 1 else values
    if len(values) < 4 or len(values) % 2:
        raise ValueError(f"the class is followed by {len(row)} numbers")
    if max(values) > _MAX_COORDINATE:
        raise ValueError("coordinates are not fractions of the image size")
    if len(values) > 4:
        return make_box(name, polygon=values)
    cx, cy, width, height = values
    return Box(name, (cx - width / 2, cy - height / 2, cx + width / 2, cy + height / 2))


def _ends_with_track_id(row: Row) -> bool:
    """Whether the last two values can be a confidence and a track id."""
    confidence, track_id = parse_floats(row[-2:])
    if not (0 < confidence <= 1 and track_id.is_integer() and track_id >= -1):
        return False
    return len(row) > MIN_POLYGON_LENGTH or track_id > 1 or _is_box_in_image(parse_floats(row))


def _is_box_in_image(values: Sequence[float]) -> bool:
    return all(size > 0 and abs(center - 0.5) + size / 2 <= 0.52 for center, size in (values[0:4:2], values[1:4:2]))


def _is_obb(values: Sequence[float]) -> bool:
    """Whether the row has four vertices whose diagonals bisect each other."""
    return 8 <= len(values) <= 10 and all(
        abs(values[axis] + values[axis + 4] - values[axis + 2] - values[axis + 6]) < 0.005 for axis in (0, 1)
    )


def _has_keypoints_in_box(values: Sequence[float]) -> bool:
    """Whether the row is a box followed by (x, y) or (x, y, visibility) keypoints inside it or at (0, 0)."""
    cx, cy, width, height = values[:4]
    scale = 0.5 + _BOX_MARGIN
    keypoints = values[4:-1] if values[-1] >= 1 else values[4:]  # without a track id
    return _is_box_in_image(values) and any(
        all(
            x == y == 0 or (abs(x - cx) <= width * scale and abs(y - cy) <= height * scale)
            for x, y in zip(keypoints[::stride], keypoints[1::stride], strict=False)
        )
        for stride in (2, 3)
    )
