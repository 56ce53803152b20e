"""Label Studio's JSON and JSON_MIN exports: a list of tasks whose regions are in percent of the image's size."""

import math
from typing import Any, NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

from dgod_d2.data.dataset import Box, Dataset, Sample, Size, make_box
from dgod_d2.data.entry import Entry
from dgod_d2.data.formats.box_fields import scale_box
from dgod_d2.data.formats.labeling_tools import shapes
from dgod_d2.data.formats.parsing import (
    PARSE_ERRORS,
    format_parse_error,
    get_records,
    parse_bool,
    parse_declared_size,
    parse_floats,
)

_LABEL_KEYS = ("rectanglelabels", "polygonlabels", "ellipselabels", "labels")
_MASK_KEYS = frozenset({"rle", "imageDataURL"})


class _Annotation(NamedTuple):
    priority: tuple[bool, str]
    """(is marked as ground truth, time of the last update). The highest is read."""
    regions: list[dict[str, Any]]


def matches_format(content: Any) -> bool:
    """Whether the parsed JSON `content` is a list of tasks, in the full or the minimal form."""
    if not (isinstance(content, list) and content and isinstance(content[0], dict)):
        return False
    return isinstance(content[0].get("data"), dict) or not content[0].keys().isdisjoint(("annotation_id", "annotator"))


def read_label_studio(entry: Entry, content: Any, labeled: bool, image_suffixes: tuple[str, ...]) -> Dataset:
    """
    Read the parsed JSON `content`, with its annotations if `labeled`. Boxes are normalized to [0, 1], and file names
    stay unresolved. Predictions, drafts and cancelled annotations are not labels.

    Args:
        image_suffixes: the lowercase suffixes that identify the image among the data fields of a task.
    """
    dataset = Dataset("label_studio")
    # JSON_MIN repeats a task for each of its annotations.
    annotations_by_name: dict[str, list[_Annotation]] = {}
    for index, task in enumerate(get_records(entry.path, content)):
        try:
            is_full = isinstance(task.get("data"), dict)
            name = _find_image_name(task["data"] if is_full else task, image_suffixes)
            annotations = annotations_by_name.setdefault(name, [])
            if labeled:
                annotations += _list_full_annotations(task) if is_full else _list_minimal_annotations(task)
        except PARSE_ERRORS as error:
            dataset.add_error("malformed annotation", f"{entry.path}, task {index}: {format_parse_error(error)}.")
    for name, annotations in annotations_by_name.items():
        sample, location = Sample(name, name), f"{entry.path}, {name}"
        if annotations:
            try:
                _read_regions(sample, max(reversed(annotations), key=lambda item: item.priority).regions)
            except PARSE_ERRORS as error:
                dataset.add_error("malformed annotation", f"{location}: {format_parse_error(error)}.")
        elif labeled and entry.options.get("missing") != "empty":
            dataset.add_warning("missing labels", f"{location}: the task has no submitted annotation. It is skipped.")
            continue
        if len(annotations) > 1:
            message = f"{location}: of {len(annotations)} annotations, the ground truth or else the latest is read."
            dataset.add_warning("several annotations", message)
        if any(box.name is None for box in sample.boxes):
            dataset.add_warning("region without a label", f"{location}: a region without a label is an ignore region.")
        dataset.samples.append(sample)
    dataset.set_classes_from_boxes()
    return dataset


def _find_image_name(data: dict[str, Any], image_suffixes: tuple[str, ...]) -> str:
    paths = {key: _convert_url_to_path(value) for key, value in data.items() if isinstance(value, str) and "." in value}
    paths = {key: path for key, path in paths.items() if path.lower().endswith(image_suffixes)}
    if "image" not in paths and len(paths) != 1:
        raise ValueError(f"the task has {len(paths)} image fields, and needs one, or one with the key 'image'")
    return paths.get("image") or next(iter(paths.values()))


def _convert_url_to_path(text: str) -> str:
    """Return the relative path in an upload, local-files or storage URL. Nothing is downloaded."""
    text = text.strip()
    if "://" not in text and not text.startswith("/data/"):
        return text
    url = urlsplit(text)
    if url.path.rstrip("/").endswith("/data/local-files"):
        return parse_qs(url.query.replace("+", "%2B")).get("d", [""])[0]
    return unquote(url.path).removeprefix("/data/").lstrip("/")


def _get_priority(annotation: dict[str, Any]) -> tuple[bool, str]:
    timestamp = annotation.get("updated_at") or annotation.get("created_at") or ""
    return parse_bool(annotation.get("ground_truth")), str(timestamp)


def _is_cancelled(annotation: dict[str, Any]) -> bool:
    return parse_bool(annotation.get("was_cancelled")) or parse_bool(annotation.get("skipped"))


def _list_full_annotations(task: dict[str, Any]) -> list[_Annotation]:
    return [
        _Annotation(_get_priority(item), [result | result.get("value", {}) for result in item["result"] or ()])
        for item in task.get("annotations") or task.get("completions") or ()
        if not _is_cancelled(item)
    ]


def _list_minimal_annotations(task: dict[str, Any]) -> list[_Annotation]:
    """The regions are in one list per control tag, whose name is the key."""
    regions = [item for value in task.values() if isinstance(value, list) for item in value if isinstance(item, dict)]
    is_submitted = regions or task.get("annotation_id") not in (None, "") or task.get("annotator")
    return [_Annotation(_get_priority(task), regions)] if is_submitted and not _is_cancelled(task) else []


def _read_regions(sample: Sample, regions: list[dict[str, Any]]) -> None:
    """Set the boxes and the declared size. Each control tag of a region repeats its geometry in another result."""
    unlabeled_boxes: dict[Any, Box] = {}
    for region in regions:
        if not _MASK_KEYS.isdisjoint(region):
            raise ValueError('brush masks are not supported. Export the project as "Brush labels to COCO"')
        size = parse_declared_size(region.get("original_height"), region.get("original_width"))
        if size and size != (1, 1):  # the size that is saved if the image had not loaded
            sample.size = size
        if box := _parse_geometry(region, sample.size):
            if labels := next(filter(None, map(region.get, _LABEL_KEYS)), None):
                labels = [labels] if isinstance(labels, str) else labels
                sample.boxes += [Box(shapes.parse_class_name(label), box.xyxy, False, box.extras) for label in labels]
            else:
                unlabeled_boxes[box.xyxy] = box._replace(iscrowd=True)
    labeled_bounds = {box.xyxy for box in sample.boxes}
    sample.boxes += [box for xyxy, box in unlabeled_boxes.items() if xyxy not in labeled_bounds]


def _parse_geometry(region: dict[str, Any], size: Size | None) -> Box | None:
    """Return the normalized box without a name, or None for a keypoint or a result that is not a region."""
    if "points" in region:
        return make_box(None, polygon=[value / 100 for value in shapes.parse_points(region["points"], 3)])
    is_ellipse = "radiusX" in region
    if not is_ellipse and "height" not in region and "rectanglelabels" not in region:
        return None
    keys = ("x", "y", "radiusX", "radiusY") if is_ellipse else ("x", "y", "width", "height")
    x, y, width, height = (value / 100 for value in parse_floats(region[key] for key in keys))
    degrees = parse_floats([region.get("rotation") or 0])[0] % 360
    if not degrees and not is_ellipse:  # a rectangle that is drawn leftward or upward may have a negative size
        return Box(None, (min(x, x + width), min(y, y + height), max(x, x + width), max(y, y + height)))
    if degrees and size is None:
        raise ValueError("a rotated region needs original_width and original_height")
    # Angles apply to pixels, not to normalized coordinates.
    image_height, image_width = size or (1, 1)
    x, y, width, height = x * image_width, y * image_height, width * image_width, height * image_height
    if is_ellipse:
        box = shapes.make_ellipse_box(None, x, y, width, height, degrees)
    else:  # rotated clockwise about (x, y), its top-left corner
        cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
        offsets = (0, 0), (width, 0), (width, height), (0, height)
        polygon = [value for dx, dy in offsets for value in (x + dx * cos - dy * sin, y + dx * sin + dy * cos)]
        box = make_box(None, polygon=polygon)
    return scale_box(box, 1 / image_height, 1 / image_width)
