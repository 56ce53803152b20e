"""CVAT XML 1.1, both "CVAT for images" (<image> elements) and "CVAT for video" (<track> elements)."""

import copy
import re
from collections import defaultdict
from typing import Any

import numpy as np

from dgod_d2.data.dataset import Box, Dataset, Sample, Size, compute_bounding_box, make_box
from dgod_d2.data.entry import Entry
from dgod_d2.data.formats.box_fields import apply_cvat_rotation, has_ignore_flag
from dgod_d2.data.formats.labeling_tools import shapes
from dgod_d2.data.formats.parsing import (
    PARSE_ERRORS,
    convert_parse_errors,
    format_parse_error,
    iterate_xml_children,
    parse_bool,
    parse_declared_size,
    parse_floats,
)
from dgod_d2.errors import DGODError

ROOT_TAG = "annotations"
FRAME_NAME = re.compile(r"frame_\d{6,}")
MAX_FRAME_COUNT = 1_000_000
_TAGS_WITHOUT_AREA = frozenset({"tag", "points", "polyline", "skeleton", "attribute"})
_CUBOID_KEYS = [f"{axis}{corner}{face}" for face in "12" for corner in ("tl", "bl", "tr", "br") for axis in "xy"]


def read_cvat(entry: Entry, labeled: bool) -> Dataset:
    """
    Read the file at `entry.path`, with its shapes if `labeled`. File names stay unresolved: those of a project start
    with the subset's directory, and those of video frames have no suffix. A sample's `extras` holds its `subset`.
    """
    dataset = Dataset("cvat")
    samples: dict[str, Sample] = {}
    shapes_by_frame: defaultdict[int, list[shapes.Shape]] = defaultdict(list)
    meta, frame_size, has_images = None, None, False
    for element in iterate_xml_children(entry.path, ROOT_TAG, ("meta", "image", "track")):
        try:
            if element.tag == "meta":
                meta = copy.deepcopy(element)
                frame_size = parse_declared_size(*(meta.findtext(f".//original_size/{k}") for k in ("height", "width")))
            elif element.tag == "image":
                has_images = True
                sample = _parse_image(element, labeled)
                if samples.setdefault(sample.file_name, sample) is not sample:
                    raise ValueError(f"{sample.file_name} is listed twice")
            else:
                # CVAT exports the interpolated shape of every frame. An `outside` shape marks the end of a track.
                for child in element.iterfind("*[@frame]"):
                    frame_shapes = shapes_by_frame[int(child.attrib["frame"])]
                    if labeled and not parse_bool(child.get("outside")):
                        frame_shapes += _parse_shape(child, element, frame_size)
        except PARSE_ERRORS as error:
            location = f"{entry.path}, <{element.tag}> at line {element.sourceline}"
            dataset.add_error("malformed annotation", f"{location}: {format_parse_error(error)}.")
    if has_images and shapes_by_frame:
        raise DGODError(f'{entry.path} has both <image> and <track> elements. Export it as "CVAT for images".')
    dataset.samples = list(samples.values())
    if not has_images:
        with convert_parse_errors(f"{entry.path}, <meta>"):
            directory, frames = _parse_video(meta)
        for frame in sorted({*frames, *shapes_by_frame}):
            name = f"{directory}frame_{frame:06}"
            dataset.samples.append(Sample(name, name, frame_size, shapes.merge_groups(shapes_by_frame.pop(frame, ()))))
    return dataset


def _parse_image(element: Any, labeled: bool) -> Sample:
    subset = element.get("subset")
    name = "/".join(filter(None, [subset, element.attrib["name"].strip()]))
    size = parse_declared_size(element.get("height"), element.get("width"))
    boxes = shapes.merge_groups(s for child in element for s in _parse_shape(child, child, size)) if labeled else []
    return Sample(name, name, size, boxes, {"subset": subset} if subset else None)


def _parse_video(meta: Any) -> tuple[str, range]:
    """Return the directory prefix and the numbers of the exported frames, which include those without objects."""
    tasks = [] if meta is None else meta.xpath("task | job | project/tasks/task")
    if len(tasks) > 1 or (tasks and tasks[0].findtext("mode") == "annotation"):
        raise ValueError('the export does not name its images, and is not of one video. Export it as "CVAT for images"')
    if not tasks:
        return "", range(0)
    task = tasks[0]
    start = int(task.findtext("start_frame") or 0)
    step = int((task.findtext("frame_filter") or "").partition("step=")[2] or 1)
    stop = int(task.findtext("stop_frame") or start + (int(task.findtext("size") or 0) - 1) * step)
    if len(frames := range(start, stop + 1, step)) > MAX_FRAME_COUNT:
        raise ValueError(f"the video has {len(frames):,} frames, more than the limit of {MAX_FRAME_COUNT:,}")
    return f"{task.findtext('subset') or 'default'}/" if task.getparent() is not meta else "", frames


def _parse_shape(element: Any, owner: Any, size: Size | None) -> list[shapes.Shape]:
    """Return one shape, or none if `element` has no area. `owner` has the label and the group: itself, or a track."""
    if element.tag in _TAGS_WITHOUT_AREA:
        return []
    box = _parse_geometry(shapes.parse_class_name(owner.get("label")), element.tag, element.attrib, size)
    if box is None:
        return []
    if len(element) and has_ignore_flag({item.get("name"): item.text for item in element}):
        box = box._replace(iscrowd=True)
    return [shapes.Shape(box, int(owner.get("group_id") or 0) or None, element.tag == "box")]


def _parse_geometry(name: str, tag: str, fields: Any, size: Size | None) -> Box | None:
    if tag == "box":
        x0, y0, x1, y1 = parse_floats((fields["xtl"], fields["ytl"], fields["xbr"], fields["ybr"]))
        polygon = apply_cvat_rotation((x0, y0, x1, y1), fields) if "rotation" in fields else None
        return make_box(name, polygon=polygon) if polygon else Box(name, (x0, y0, x1, y1))
    if tag == "polygon":
        points = (point.split(",") for point in fields["points"].split(";") if point.strip())
        return make_box(name, polygon=shapes.parse_points(points, 3))
    if tag == "ellipse":
        values = [*(fields[key] for key in ("cx", "cy", "rx", "ry")), fields.get("rotation") or 0]
        return shapes.make_ellipse_box(name, *parse_floats(values))
    if tag == "cuboid":
        return Box(name, compute_bounding_box(parse_floats(fields[key] for key in _CUBOID_KEYS)))
    if tag == "mask":
        return shapes.make_mask_box(name, _decode_mask(fields), int(fields["left"]), int(fields["top"]), size)
    raise ValueError(f"<{tag}> is not a supported shape")


def _decode_mask(fields: Any) -> np.ndarray:
    """Return boolean [h, w]. `rle` holds row-major run lengths, the first of which is background."""
    counts = [int(count) for count in fields["rle"].split(",")]
    height, width = int(fields["height"]), int(fields["width"])
    if sum(counts) == (height + 1) * (width + 1):  # early releases omitted the last row and column from the size
        height, width = height + 1, width + 1
    shapes.check_mask_size(height, width)
    if sum(counts) != height * width or min(counts) < 0:
        raise ValueError(f"the rle of a mask is not run lengths that sum to {height} x {width}")
    return np.repeat(np.arange(len(counts)) % 2 == 1, counts).reshape(height, width)
