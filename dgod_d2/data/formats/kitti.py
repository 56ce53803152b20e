"""KITTI: one text file per image, with a class and fourteen numbers on each line."""

from dgod_d2.data.dataset import Box, Labels
from dgod_d2.data.formats.box_fields import make_corner_labels
from dgod_d2.data.formats.parsing import is_number, parse_floats, parse_lines


def matches_format(fields: list[str]) -> bool:
    """Whether the `fields` of a file's first line are a KITTI detection or tracking row."""
    fields = fields[2:] if _is_tracking_row(fields) else fields
    return len(fields) >= 15 and not is_number(fields[0]) and all(map(is_number, fields[-14:]))


def parse_label_file(path: str) -> Labels:
    """Return the boxes of one image. A `DontCare` object is an ignore region of all classes."""
    frame_indices: set[int] = set()

    def parse_row(fields: list[str]) -> Box:
        if not _is_tracking_row(fields):
            return _parse_object(fields)
        frame_indices.add(int(fields[0]))
        if len(frame_indices) > 1:
            raise ValueError("the file has tracking rows of several frames. Split it into one file per image")
        return _parse_object(fields[2:])

    return make_corner_labels(
        parse_lines(path, parse_row, "class truncated occluded alpha x1 y1 x2 y2, then 7 or 8 numbers")
    )


def _is_tracking_row(fields: list[str]) -> bool:
    """Whether a frame index and a track id precede the class."""
    return len(fields) >= 17 and fields[0].isdecimal() and is_number(fields[1]) and not is_number(fields[2])


def _parse_object(fields: list[str]) -> Box:
    start = next((index for index in range(1, len(fields)) if is_number(fields[index])), len(fields))
    name, values = " ".join(fields[:start]), parse_floats(fields[start:])
    if len(values) not in (14, 15):  # result files add a score
        raise ValueError(f"the class is followed by {len(values)} numbers")
    x0, y0, x1, y1 = values[3:7]
    is_ignored = name.lower() == "dontcare"
    return Box(None if is_ignored else name, (x0, y0, x1, y1), is_ignored)
