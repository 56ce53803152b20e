"""DOTA: one text file per image, with four corners, a class and a difficulty on each line."""

from dgod_d2.data.dataset import Box, Labels, make_box
from dgod_d2.data.formats.box_fields import make_corner_labels
from dgod_d2.data.formats.parsing import is_number, parse_floats, parse_lines

_HEADERS = ("imagesource:", "gsd:", "acquisition")


def matches_format(fields: list[str]) -> bool:
    """Whether the `fields` of a file's first line are a DOTA object or header."""
    is_object = len(fields) > 8 and all(map(is_number, fields[:8])) and not is_number(fields[8])
    return is_object or fields[0].startswith(_HEADERS)


def parse_label_file(path: str) -> Labels:
    """Return the boxes of one image, each with its polygon."""
    return make_corner_labels(parse_lines(path, _parse_row, "x1 y1 x2 y2 x3 y3 x4 y4 class [difficult]"))


def _parse_row(fields: list[str]) -> Box | None:
    if fields[0].startswith(_HEADERS):
        return None
    polygon, words = parse_floats(fields[:8], 8), fields[8:]
    last_value = float(words.pop()) if len(words) > 1 and is_number(words[-1]) else 0
    difficult = last_value >= 1  # a value below 1 is a confidence, or -1 for an unknown difficulty
    if not words or is_number(words[0]) or any(map(is_number, words[1:][-8:-1])):
        raise ValueError("no single class name follows the corners")
    return make_box(" ".join(words), polygon=polygon, difficult=difficult)
