"""Create ML: a JSON list of images whose boxes are a center and a size in pixels. labelImg writes one per image."""

from typing import Any

from dgod_d2.data.dataset import Box, Dataset, Labels, Sample
from dgod_d2.data.entry import Entry
from dgod_d2.data.formats.box_fields import (
    check_pixel_units,
    has_ignore_flag,
    make_corner_labels,
    reject_unknown_rotation,
)
from dgod_d2.data.formats.labeling_tools.shapes import parse_class_name
from dgod_d2.data.formats.parsing import (
    PARSE_ERRORS,
    convert_parse_errors,
    format_parse_error,
    get_records,
    parse_floats,
    read_json,
)

# Apple's documentation has both spellings of each key.
_IMAGE_KEYS = ("image", "imagefilename", "imageFilename")
_ANNOTATION_KEYS = ("annotations", "annotation")


def matches_format(content: Any) -> bool:
    """Whether the parsed JSON `content` is a list of images with Create ML's keys."""
    if not (isinstance(content, list) and content and isinstance(content[0], dict)):
        return False
    return not any(content[0].keys().isdisjoint(keys) for keys in (_IMAGE_KEYS, _ANNOTATION_KEYS))


def matches_label_file(content: Any) -> bool:
    """Whether the parsed JSON `content` is the Create ML file of a single image."""
    return matches_format(content) and len(content) == 1


def read_createml(entry: Entry, content: Any, labeled: bool) -> Dataset:
    """Read the parsed JSON `content`, with its annotations if `labeled`. File names stay unresolved."""
    dataset = Dataset("createml")
    samples: dict[str, Sample] = {}
    for index, record in enumerate(get_records(entry.path, content)):
        try:
            name = _get_value(record, _IMAGE_KEYS).strip()
            if name in samples:
                raise ValueError(f"{name} is listed twice")
            samples[name] = Sample(name, name, boxes=_parse_boxes(record) if labeled else [])
        except PARSE_ERRORS as error:
            dataset.add_error("malformed annotation", f"{entry.path}, image {index}: {format_parse_error(error)}.")
    dataset.samples = list(samples.values())
    dataset.set_classes_from_boxes()
    check_pixel_units(dataset, entry.path, "Multiply the coordinates by the image's width and height.")
    return dataset


def parse_label_file(path: str) -> Labels:
    """Return the boxes in the file of a single image."""
    records = get_records(path, read_json(path))
    with convert_parse_errors(path):
        if len(records) != 1:
            raise ValueError(f"the file lists {len(records)} images instead of 1")
        return make_corner_labels(_parse_boxes(records[0]))


def _get_value(record: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return record[next(filter(record.__contains__, keys), keys[0])]


def _parse_boxes(record: dict[str, Any]) -> list[Box]:
    boxes = []
    for item in _get_value(record, _ANNOTATION_KEYS) or ():
        coordinates = item["coordinates"]
        cx, cy, width, height = parse_floats(coordinates[key] for key in ("x", "y", "width", "height"))
        reject_unknown_rotation(coordinates | item)
        xyxy = cx - width / 2, cy - height / 2, cx + width / 2, cy + height / 2
        boxes.append(Box(parse_class_name(item["label"]), xyxy, has_ignore_flag(item)))
    return boxes
