"""BDD100K and Scalabel: one JSON list of frames with `labels[].box2d`, or a file per image with `frames[].objects`."""

from collections.abc import Iterable
from typing import Any

from dgod_d2.data.class_names import normalize_class_name
from dgod_d2.data.dataset import Box, Dataset, Labels, Sample, make_box
from dgod_d2.data.entry import Entry
from dgod_d2.data.formats.box_fields import apply_cvat_rotation, check_pixel_units, has_ignore_flag
from dgod_d2.data.formats.parsing import (
    PARSE_ERRORS,
    convert_parse_errors,
    format_parse_error,
    parse_declared_size,
    parse_floats,
    read_json,
)
from dgod_d2.errors import DGODError

FILTERS = ("weather", "timeofday")

# The benchmark scores each key as an ignore region of the class that it maps to.
_DISTRACTORS = {"other person": "pedestrian", "other vehicle": "car", "trailer": "truck"}


class FrameFilter:
    """Selects frames by the `FILTERS` options of `entry`."""

    def __init__(self, entry: Entry) -> None:
        self._path = entry.path
        self._requested_values = {
            key: set(map(normalize_class_name, entry.get_values(key))) for key in FILTERS if key in entry.options
        }
        self._observed_values: dict[str, set[str]] = {key: set() for key in self._requested_values}

    def accepts_frame(self, frame: dict[str, Any]) -> bool:
        """Whether the `attributes` of `frame` have a requested value for each option."""
        attributes = {key: str((frame.get("attributes") or {}).get(key)) for key in self._requested_values}
        for key, value in attributes.items():
            self._observed_values[key].add(value)
        return all(normalize_class_name(value) in self._requested_values[key] for key, value in attributes.items())

    def check_requested_values(self) -> None:
        """Raise DGODError if no frame so far had one of the requested values."""
        for key, values in self._requested_values.items():
            if unknown_values := values - set(map(normalize_class_name, self._observed_values[key])):
                choices = ", ".join(sorted(self._observed_values[key]))
                raise DGODError(f"No frame of {self._path} has {key} {min(unknown_values)!r}; it has {choices}.")


def has_filters(entry: Entry) -> bool:
    """Whether `entry` selects frames by their attributes."""
    return not entry.options.keys().isdisjoint(FILTERS)


def matches_label_file(content: Any) -> bool:
    """Whether the parsed JSON `content` is the BDD100K file of one image."""
    frames = _get_frames(content) if isinstance(content, dict) and "name" in content else []
    return bool(frames) and isinstance(frames[0], dict) and "objects" in frames[0]


def parse_label_file(path: str) -> Labels:
    """Return the boxes in the file of one image."""
    content = read_json(path)
    with convert_parse_errors(path):
        if len(frames := content["frames"]) != 1:
            raise ValueError(f"the file has {len(frames)} frames, but labels one image")
        return Labels(_parse_boxes(frames[0]["objects"]))


def filter_label_files(entry: Entry, paths: Iterable[str]) -> set[str]:
    """Return the per-image files among `paths` that pass the entry's `FILTERS`."""
    frame_filter, accepted_paths = FrameFilter(entry), set()
    for path in paths:
        with convert_parse_errors(path):
            if frame_filter.accepts_frame(read_json(path)):
                accepted_paths.add(path)
    frame_filter.check_requested_values()
    return accepted_paths


def matches_format(content: Any) -> bool:
    """Whether the parsed JSON `content` is a list of named frames."""
    frames = _get_frames(content)
    return bool(frames) and isinstance(frames[0], dict) and "name" in frames[0]


def read_bdd100k(entry: Entry, content: Any, labeled: bool) -> Dataset:
    """Read the frames of the parsed JSON `content` that pass the entry's `FILTERS`. File names stay unresolved."""
    dataset = Dataset("bdd100k")
    frame_filter = FrameFilter(entry)
    samples: dict[str, Sample] = {}
    for index, frame in enumerate(_get_frames(content)):
        try:
            if not frame_filter.accepts_frame(frame):
                continue
            name = "/".join(filter(None, [frame.get("videoName"), frame["name"].strip()]))
            full_id = f"{name}#{frame['frameIndex']}" if "frameIndex" in frame else name
            if full_id in samples:
                raise ValueError(f"{name} is listed twice")
            size_fields = frame.get("size") or {}
            size = parse_declared_size(size_fields.get("height"), size_fields.get("width"))
            sample = samples[full_id] = Sample(name, frame["name"].strip().rsplit(".", 1)[0], size)
            if labeled:
                sample.boxes = _parse_boxes(frame.get("labels"))
        except PARSE_ERRORS as error:
            dataset.add_error("malformed annotation", f"{entry.path}, frame {index}: {format_parse_error(error)}.")
    frame_filter.check_requested_values()
    dataset.samples = list(samples.values())
    if len({sample.image_id for sample in dataset.samples}) < len(samples):
        for full_id, sample in samples.items():
            sample.image_id = full_id
    dataset.set_classes_from_boxes()
    check_pixel_units(dataset, entry.path, "Multiply box2d by the image's width and height.")
    return dataset


def _get_frames(content: Any) -> list[Any]:
    frames = content.get("frames") if isinstance(content, dict) else content
    return frames if isinstance(frames, list) else []


def _parse_boxes(labels: list[dict[str, Any]] | None) -> list[Box]:
    """Lanes and drivable areas are labels too, but have no box."""
    return [_parse_box(label) for label in labels or () if label.get("box2d")]


def _parse_box(label: dict[str, Any]) -> Box:
    x0, y0, x1, y1 = parse_floats(label["box2d"][key] for key in ("x1", "y1", "x2", "y2"))
    name, attributes = label["category"].strip(), label.get("attributes") or {}
    if not name:
        raise ValueError("a category is empty")
    iscrowd = name in _DISTRACTORS or has_ignore_flag(attributes)
    name, xyxy = _DISTRACTORS.get(name, name), (x0, y0, x1 + 1, y1 + 1)  # the pixel at (x2, y2) belongs to the box
    if polygon := apply_cvat_rotation(xyxy, attributes):
        return make_box(name, polygon=polygon)._replace(iscrowd=iscrowd)
    return Box(name, xyxy, iscrowd)
