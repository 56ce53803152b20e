"""Datasets with one annotation file for all images: detection of its format, and resolution of its images."""

import os
from typing import Any

from dgod_d2.data.dataset import Dataset
from dgod_d2.data.datasets.discovery.image_root import locate_images, restore_file_names
from dgod_d2.data.datasets.discovery.label_files import detect_json_label_format
from dgod_d2.data.datasets.discovery.layout import IMAGE_ENDINGS, Layout
from dgod_d2.data.datasets.discovery.selection import filter_by_pattern
from dgod_d2.data.datasets.discovery.split_check import select_subset
from dgod_d2.data.datasets.validation import read_sample_size
from dgod_d2.data.entry import Entry
from dgod_d2.data.formats import bdd100k, coco
from dgod_d2.data.formats.box_fields import scale_box
from dgod_d2.data.formats.labeling_tools import createml, cvat, label_studio
from dgod_d2.data.formats.parsing import MAX_DATASET_BYTES, read_json, read_xml_root_tag
from dgod_d2.errors import DGODError

DATASET_FILE_FORMATS = ("coco", "bdd100k", "cvat", "label_studio", "createml")
_TOOL_FORMATS = ("cvat", "label_studio", "createml")


def read_dataset_file(entry: Entry, labeled: bool) -> Dataset:
    """Read the JSON or CVAT XML file at `entry.path`, with its annotations if `labeled`."""
    is_xml = entry.path.lower().endswith(".xml")
    declared_format = entry.options.get("format", "images")
    if declared_format not in (*DATASET_FILE_FORMATS, "images"):
        raise DGODError(f"{entry}: format={declared_format} takes a directory or a list of images, not this file.")
    if declared_format != "images" and is_xml != (declared_format == "cvat"):
        raise DGODError(f"{entry}: format={declared_format} takes {'a JSON' if is_xml else 'an XML'} file.")
    if is_xml:
        dataset = cvat.read_cvat(entry, labeled)
        select_subset(entry, dataset, fatal=labeled)
        dataset.set_classes_from_boxes()
    else:
        dataset = _parse_json(entry, read_json(entry.path, MAX_DATASET_BYTES), labeled)
    return _resolve_images(entry, dataset)


def find_cvat_file(entry: Entry, layout: Layout) -> str | None:
    """Return the CVAT export in the directory `entry`, if it has exactly one."""
    files = [file for file in layout.labels if file.lower().endswith(".xml") and os.path.isdir(entry.path)]
    files = [file for file in files if read_xml_root_tag(file) == cvat.ROOT_TAG]
    return files[0] if len(files) == 1 else None


def read_enclosed_dataset_file(entry: Entry, layout: Layout, labeled: bool) -> Dataset | None:
    """Read the only annotation file in the directory `entry`. Returns None if it has none, or several."""
    declared_format = entry.options.get("format")
    if declared_format in (None, "cvat", "images") and (path := find_cvat_file(entry, layout)):
        dataset = read_dataset_file(_get_file_entry(entry, path), labeled)
    elif declared_format != "cvat" and os.path.isdir(entry.path) and len(layout.json_files) == 1:
        content = read_json(path := layout.json_files[0], MAX_DATASET_BYTES)
        if declared_format not in DATASET_FILE_FORMATS and not _detect_json_format(content):
            return None  # another JSON file in an image directory, such as saved detections
        file_entry = _get_file_entry(entry, path)
        dataset = _resolve_images(file_entry, _parse_json(file_entry, content, labeled))
    else:
        return None
    dataset.inputs += [*layout.directories, path]
    return dataset


def _get_file_entry(entry: Entry, path: str) -> Entry:
    """`images=` is relative to the directory that the user specified, which need not be the file's."""
    image_directory = entry.resolve_path("images")
    return Entry(path, entry.options | ({"images": image_directory} if image_directory else {}))


def _detect_json_format(content: Any) -> str | None:
    # A JSON_MIN task has the user's own keys, which may be those of another format.
    for name, module in (("label_studio", label_studio), ("createml", createml), ("bdd100k", bdd100k)):
        if module.matches_format(content):
            return name
    return "coco" if isinstance(content, dict) and "images" in content else None


def _parse_json(entry: Entry, content: Any, labeled: bool) -> Dataset:
    declared_format = entry.options.get("format")
    format_name = declared_format if declared_format in DATASET_FILE_FORMATS else _detect_json_format(content)
    if format_name is None and (label_format := detect_json_label_format(content)):
        raise DGODError(f"{entry.path} is the {label_format} file of one image. Specify its directory.")
    if format_name == "label_studio":
        return label_studio.read_label_studio(entry, content, labeled, IMAGE_ENDINGS)
    if format_name == "createml":
        return createml.read_createml(entry, content, labeled)
    return (bdd100k.read_bdd100k if format_name == "bdd100k" else coco.read_coco)(entry, content, labeled)


def _resolve_images(entry: Entry, dataset: Dataset) -> Dataset:
    """Make the file names absolute, apply `match=` and `missing=`, and read the sizes that are needed."""
    if dataset.format in ("cvat", "label_studio"):
        restore_file_names(entry, dataset.samples)
    if dataset.format in _TOOL_FORMATS:
        _assign_image_ids(dataset)
    locate_images(entry, dataset.samples)
    dataset.samples = filter_by_pattern(entry, dataset.samples)
    if dataset.format == "cvat":  # a deleted frame is in the range of frames, but has no shapes and no file
        dataset.samples = [
            sample
            for sample in dataset.samples
            if sample.boxes or not cvat.FRAME_NAME.fullmatch(os.path.basename(sample.file_name))
        ]
    if not entry.needs_all_files:
        missing_files = {sample.file_name for sample in dataset.samples if not os.path.isfile(sample.file_name)}
        for file in sorted(missing_files):
            dataset.add_warning("missing image", f"{file} does not exist, and is skipped.")
        dataset.samples = [sample for sample in dataset.samples if sample.file_name not in missing_files]
    is_normalized = dataset.format == "label_studio"
    for sample in dataset.samples:
        if sample.size is None or "size" in entry.options or is_normalized:
            read_sample_size(sample, dataset, trust_image="size" in entry.options)
        if is_normalized:
            sample.boxes = [scale_box(box, *(sample.size or (1, 1))) for box in sample.boxes]
    return dataset


def _assign_image_ids(dataset: Dataset) -> None:
    """An id is the stem, as in a directory of images. If stems repeat, it stays the name in the annotation file."""
    stems = [os.path.splitext(sample.file_name.replace("\\", "/").rpartition("/")[2])[0] for sample in dataset.samples]
    if len(set(stems)) == len(stems):
        for sample, stem in zip(dataset.samples, stems, strict=True):
            sample.image_id = stem
