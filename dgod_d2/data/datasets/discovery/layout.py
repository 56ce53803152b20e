"""Listing of the images and label files of a directory or a split list. No label file is opened here."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from dgod_d2.data.datasets.discovery.split_names import is_split_name
from dgod_d2.data.entry import Entry
from dgod_d2.data.formats import cityscapes
from dgod_d2.data.imaging.images import IMAGE_SUFFIXES
from dgod_d2.errors import DGODError
from dgod_d2.files import drop_duplicates

IMAGE_DIRECTORY = re.compile(r"images|jpegimages|allimages|image_2|leftimg8bit(_foggy)?", re.IGNORECASE)
LABEL_DIRECTORY = re.compile(r"annotations?|labels?|labeltxt(-v1\.0)?|label_2|gtfine", re.IGNORECASE)
IMAGE_ENDINGS = tuple(IMAGE_SUFFIXES)
LABEL_ENDINGS = (".xml", ".txt", cityscapes.LABEL_SUFFIX)
DRAWING_SUFFIX = ".boxes.jpg"  # the output of `dgod predict --draw`, which is never a dataset image
_OTHER_LABEL_ENDINGS = (".csv", ".tsv", ".jsonl", ".ndjson", ".geojson", ".manifest")
# (image directory, label directory) as each format names them, in lowercase.
_DIRECTORY_PAIRS = (
    ("jpegimages", "annotations"),
    ("allimages", "annotations"),
    ("image_2", "label_2"),
    ("leftimg8bit", "gtfine"),
    ("leftimg8bit_foggy", "gtfine"),
)
_YOLO_PAIR = ("images", "labels")
_UNSUPPORTED_ENDINGS = (".avif", ".dng", ".gif", ".heic", ".heif", ".jfif", ".jxl")


@dataclass
class Layout:
    """The files of a dataset. `images` and `labels` map absolute paths to paths relative to the searched directory."""

    images: dict[str, str] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)
    json_files: list[str] = field(default_factory=list)
    other_label_files: list[str] = field(default_factory=list)
    """Files with a suffix that labeling tools export and that no reader accepts."""
    unsupported_images: list[str] = field(default_factory=list)
    other_files: dict[str, str] = field(default_factory=dict)
    """The relative path of each file in an image directory that has no image or label suffix, such as a video."""
    directories: list[str] = field(default_factory=list)

    def search(
        self, directory: str, images: bool = True, labels: bool = True, prefix: str = "", recursive: bool = True
    ) -> None:
        """
        Add the files in `directory`.

        Args:
            images: whether to collect images.
            labels: whether to collect label files.
            prefix: prepended to each relative path.
            recursive: whether to search subdirectories.
        """
        if os.path.realpath(directory) in map(os.path.realpath, Path(directory).parents[: prefix.count("/")]):
            return  # a symbolic link cycle
        self.directories.append(directory)
        subdirectories = []
        for item in _list_directory(directory):
            name = item.name.lower()
            if item.is_dir():
                subdirectories.append(item.name)
            elif name.endswith(IMAGE_ENDINGS):
                if images and not name.endswith(DRAWING_SUFFIX) and not cityscapes.MASK_NAME.search(item.name):
                    self.images[item.path] = prefix + item.name
            elif labels and name.endswith(LABEL_ENDINGS):
                self.labels[item.path] = prefix + item.name
            elif labels and name.endswith(".json"):
                self.json_files.append(item.path)
            elif labels and name.endswith(_OTHER_LABEL_ENDINGS):
                self.other_label_files.append(item.path)
            elif images and name.endswith(_UNSUPPORTED_ENDINGS):
                self.unsupported_images.append(item.path)
            elif images and not name.endswith((*LABEL_ENDINGS, ".json")):
                self.other_files[item.path] = prefix + item.name
        # The siblings of a format's standard directories contain masks, previews and calibration files.
        label_names = list(filter(LABEL_DIRECTORY.fullmatch, subdirectories))
        image_names = list(filter(IMAGE_DIRECTORY.fullmatch, subdirectories))
        if [name.lower() for name in image_names] == ["images"] and not label_names:
            image_names = []  # that name alone does not identify a format
        has_label_directory = label_names and (image_names or not images)
        for name in subdirectories if recursive else ():
            has_images = images and (name in image_names or not image_names)
            has_labels = labels and name != "ImageSets" and (name in label_names or not has_label_directory)
            if has_images or has_labels:
                self.search(os.path.join(directory, name), has_images, has_labels, f"{prefix}{name}/")


def find_layout(entry: Entry, labeled: bool) -> Layout:
    """Return the files of `entry`: a dataset root, an image directory, a label directory or an image list."""
    root = entry.path if os.path.isdir(entry.path) else _get_list_root(Path(entry.path))
    image_directory, label_directory = entry.resolve_path("images"), entry.resolve_path("labels")
    layout = Layout()
    layout.search(root, images=not image_directory, labels=not label_directory)
    image_directories = [image_directory] if image_directory else []
    label_directories = [label_directory] if label_directory else []
    if not image_directory and not layout.images and (layout.labels or layout.json_files):
        image_directories = _find_counterparts(root, IMAGE_DIRECTORY, None, (*_DIRECTORY_PAIRS, _YOLO_PAIR))
        if len(image_directories) > 1:
            choices = " or ".join(image_directories)
            raise DGODError(f"The images of {entry.path} may be in {choices}. Specify one as ?images=DIRECTORY.")
    elif not image_directory and not label_directory:
        # `labels/` implies `images/`, whereas `images/` implies `labels/` only in a dataset with YOLO class names.
        pairs = [*_DIRECTORY_PAIRS, _YOLO_PAIR] if "names" in entry.options else _DIRECTORY_PAIRS
        # Conflicts between several label directories are reported when files are paired with images.
        label_directories = _find_counterparts(
            root, LABEL_DIRECTORY, IMAGE_DIRECTORY, () if "format" in entry.options else pairs
        )
    for directory in image_directories:
        layout.search(directory, labels=False)
    for directory in label_directories if labeled else ():
        layout.search(directory, images=False)
    if not layout.images:
        hint = " Specify the image directory as ?images=DIRECTORY." if layout.labels else ""
        raise DGODError(f"Found no images ({' '.join(sorted(IMAGE_ENDINGS))}) or videos for {entry.path}.{hint}")
    return layout


def find_enclosing_layout(entry: Entry) -> Layout:
    """Return the files of the dataset that encloses an entry such as `images/val` or `val/images`, if any."""
    layout, path = Layout(), Path(entry.path)
    levels = (path, *path.parents[:1]) if path.is_dir() else ()
    if level := next((level for level in levels if IMAGE_DIRECTORY.fullmatch(level.name)), None):
        root = level.parent
        roots = [root]
        with suppress(DGODError):  # a parent directory need not be readable
            if is_split_name(root.name):
                roots = [Path(item.path) for item in _list_directory(str(root.parent)) if is_split_name(item.name)]
            for directory in map(str, filter(Path.is_dir, roots)):
                has_labels = any(LABEL_DIRECTORY.fullmatch(item.name) for item in _list_directory(directory))
                prefix = f"{os.path.basename(directory)}/" if len(roots) > 1 else ""
                layout.search(directory, prefix=prefix, recursive=has_labels)
    return layout


def _get_list_root(path: Path) -> str:
    root = next((directory.parent for directory in path.parents[:2] if directory.name == "ImageSets"), path.parent)
    hrsc_root = root / "FullDataSet"  # its Train and Test directories repeat these files
    return str(hrsc_root if hrsc_root.is_dir() else root)


def _find_counterparts(
    directory: str, pattern: re.Pattern[str], source_pattern: re.Pattern[str] | None, pairs: Sequence[tuple[str, str]]
) -> list[str]:
    """
    `labels/train` for `images/train`, and the reverse: a component that matches `source_pattern` is replaced by
    each sibling that matches `pattern`. A sibling that completes one of `pairs` excludes the others.
    """
    path = Path(directory)
    for level in (path, *path.parents[:2]):
        if source_pattern is None or source_pattern.fullmatch(level.name):
            siblings = [item for item in _list_directory(str(level.parent)) if pattern.fullmatch(item.name)]
            paths = {item.name: Path(item.path, path.relative_to(level)) for item in siblings}
            paths = {name: other for name, other in paths.items() if other != path and other.is_dir()}
            for pair in pairs:
                for name, other in paths.items():
                    if {level.name.lower(), name.lower()} == set(pair):
                        return [str(other)]
            if paths:
                return drop_duplicates(map(str, paths.values()))
    return []


def _list_directory(directory: str) -> list[os.DirEntry[str]]:
    """Return the non-hidden items, sorted so that their order does not depend on the file system."""
    try:
        with os.scandir(directory) as items:
            visible_items = [item for item in items if not item.name.startswith((".", "__MACOSX"))]
    except OSError as error:
        raise DGODError(f"Cannot list {directory}: {error.strerror}.") from error
    return sorted(visible_items, key=lambda item: item.name)
