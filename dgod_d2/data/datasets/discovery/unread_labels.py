"""Detection of label files that were not read, so that annotated images are never treated as background."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from dgod_d2.data.dataset import Dataset
from dgod_d2.data.datasets.discovery.layout import IMAGE_ENDINGS, Layout, find_enclosing_layout
from dgod_d2.data.datasets.discovery.split_names import find_split_name
from dgod_d2.data.entry import Entry
from dgod_d2.data.formats.parsing import MAX_DATASET_BYTES, read_bytes
from dgod_d2.errors import DGODError

_CLASS_LIST_NAME = "notes.json"  # in a YOLO export of Label Studio; it has `categories` but no boxes
_HEADER_BYTES = 1 << 16
_MAX_PROBES_PER_DIRECTORY = 20
_ANNOTATION_SYNTAX = re.compile(
    rb'"(?:annotations?|bbox|box2d|bounding_?box(?:es)?|boxes|categories|file_name|objects|regions|shapes)"'
    rb"\s*:(?!\s*\[\s*\])"
    rb"|<(?:annotations|\w*bndbox|box|points|HRSC_Object)[\s>]|\b(?:x_?min|xtl|bbox_x|region_shape_attributes)\b"
    rb"|rectanglelabels|polygonlabels",
    re.IGNORECASE,
)
_COORDINATE_ROW = re.compile(rb"(?:[ \t,;]+-?\d[\d.e-]{0,30}){4}")
_DETECTION_LIST = re.compile(rb'\s*\[\s*\{[^{}]*"score"')
_FILE_NAME = re.compile(rb'[^/\\"<>,;\t\r\n]+')


def check_unread_labels(entry: Entry, layout: Layout, dataset: Dataset, labeled_files: Collection[str]) -> None:
    """
    Record the label files that are not in `dataset.inputs`. One that annotates a sample outside `labeled_files` is
    an error, unless the entry has `missing=empty` or no labels at all, which training refuses anyway.
    """
    unlabeled_files = [sample.file_name for sample in dataset.samples if sample.file_name not in labeled_files]
    is_explicit = not entry.options.keys().isdisjoint(("labels", "format"))
    layouts = [layout]
    if unlabeled_files and "labels" not in entry.options:
        layouts.append(find_enclosing_layout(entry))
    images = {file: path for item in layouts for file, path in item.images.items()}
    relative_paths = {file: path for item in layouts for file, path in item.labels.items()}
    files = [file for item in layouts for file in (*item.labels, *item.json_files, *item.other_label_files)]
    unread_files = sorted(set(files).difference(dataset.inputs))
    if not unread_files:
        return

    unlabeled_by_stem = {_normalize_stem(file): file for file in unlabeled_files}
    sample_files = {sample.file_name for sample in dataset.samples}
    sample_stems, image_stems = set(map(_normalize_stem, sample_files)), set(map(_normalize_stem, images))
    # The label file of an image with the same stem in another split or sequence is not a sample's.
    other_images = {_get_pairing_key(file, path) for file, path in images.items() if file not in sample_files}
    fatal = dataset.format != "images" and "missing" not in entry.options
    probe_counts: Counter[tuple[str, str]] = Counter()
    for file in unread_files:
        stem, image = _normalize_stem(file), None
        if stem in image_stems:
            if stem not in sample_stems or _get_pairing_key(file, relative_paths.get(file, file)) in other_images:
                continue
            image = unlabeled_by_stem.get(stem)
        elif _is_for_other_split(file, entry):
            continue
        group = os.path.dirname(file), Path(file).suffix
        if image is None and (stem in image_stems or file.endswith(".txt")):
            probe_counts[group] += 1  # a few per-image files represent their directory
            if probe_counts[group] > _MAX_PROBES_PER_DIRECTORY:
                continue
        if (os.path.basename(file) == _CLASS_LIST_NAME and stem not in image_stems) or not _contains_annotations(file):
            continue
        if stem not in image_stems and dataset.format != "images":
            image = _find_mentioned_image(file, unlabeled_by_stem, sample_stems)
        if image:
            dataset.add_problem("unread labels", f"{file} annotates {image}, but was not read.", fatal)
        elif not is_explicit:
            dataset.add_warning("unread labels", f"{file} appears to hold annotations, but was not read.")


def _normalize_stem(file: str) -> str:
    """`a` for `A.jpg`, `a.txt` and `a.jpg.json`."""
    stem = os.path.splitext(unicodedata.normalize("NFC", os.path.basename(file)).strip().casefold())[0]
    return (os.path.splitext(stem)[0] if stem.endswith(IMAGE_ENDINGS) else stem).strip()


def _get_pairing_key(file: str, relative_path: str) -> tuple[str | None, str]:
    return find_split_name(os.path.dirname(relative_path)), _normalize_stem(file)


def _is_for_other_split(file: str, entry: Entry) -> bool:
    """Whether `file` is, for example, `annotations/val.json` or `val/boxes.csv` and the entry is `images/train`."""
    root = os.path.commonpath([file, entry.path])
    split_names = {find_split_name(os.path.relpath(path, root)) for path in (file, entry.path)}
    return len(split_names - {None}) > 1


def _contains_annotations(file: str) -> bool:
    """Whether the first bytes of `file` have annotation syntax. Results of `dgod predict` do not count."""
    header = b""
    with suppress(OSError), open(file, "rb") as stream:
        header = stream.read(_HEADER_BYTES)
    if file.lower().endswith((".txt", ".csv", ".tsv")) and _COORDINATE_ROW.search(header):
        return True
    return bool(_ANNOTATION_SYNTAX.search(header)) and not _DETECTION_LIST.match(header)


def _find_mentioned_image(file: str, unlabeled_by_stem: dict[str, str], sample_stems: set[str]) -> str | None:
    """
    An unlabeled image that is named in `file`, which annotates an entire dataset. None if `file` names a labeled image
    too: the labels were then converted from it, and it lists background images as well.
    """
    image = None
    with suppress(DGODError):
        content = read_bytes(file, MAX_DATASET_BYTES) if unlabeled_by_stem else b""
        for match in _FILE_NAME.finditer(content):
            text = match[0].decode(errors="replace")
            for name in (text, *text.split()[:1]):
                if name.lower().endswith(IMAGE_ENDINGS) and (stem := _normalize_stem(name)) in sample_stems:
                    if stem not in unlabeled_by_stem:
                        return None
                    image = image or unlabeled_by_stem[stem]
    return image
