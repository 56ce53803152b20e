"""Small classification datasets: directories of idx files, or of images with one subdirectory per class."""

import string
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from dgod_d2.data.datasets.benchmarks import get_datasets_root
from dgod_d2.data.formats.idx import read_idx
from dgod_d2.data.imaging.images import IMAGE_SUFFIXES, read_image
from dgod_d2.errors import DGODError

IMAGE_SIZE = 28
_IDX_SPLITS = {"train": ("train",), "test": ("t10k", "test")}


class ImageSet(NamedTuple):
    """The N images of one split, with their class names."""

    images: np.ndarray  # [N, 28, 28, 3] uint8
    labels: list[str]  # each image's class name; "" for an image outside any class directory


def locate_image_set(entry: str) -> Path:
    """Return the directory that `entry` names, as a path or as a name under DETECTRON2_DATASETS."""
    named_directory = get_datasets_root() / entry
    for directory in (Path(entry).expanduser(), named_directory):
        if directory.is_dir():
            return directory
    raise DGODError(f"{entry!r} is not a directory, and neither is {named_directory}. Set DETECTRON2_DATASETS.")


def has_splits(entry: str) -> bool:
    """Whether the dataset `entry` has both a train and a test split."""
    directory = locate_image_set(entry)
    return all(_find_idx_image_files(directory, split) or (directory / split).is_dir() for split in _IDX_SPLITS)


def read_image_set(entry: str, split: str) -> ImageSet:
    """Read the "train" or "test" `split` of `entry`. An image directory with neither split is read entirely."""
    directory = locate_image_set(entry)
    if files := _find_idx_image_files(directory, split):
        return _read_idx_pair(files)
    if any(_find_idx_image_files(directory, other) or (directory / other).is_dir() for other in _IDX_SPLITS):
        if not (directory / split).is_dir():
            raise DGODError(f"{directory} has no {split} split.")
        directory = directory / split
    files = list_image_files(directory)
    images = np.stack([read_resized_image(file) for file in files])
    labels = ["" if file.parent == directory else file.relative_to(directory).parts[0] for file in files]
    return ImageSet(images, labels)


def read_resized_image(file: str | Path) -> np.ndarray:
    """Read `file` as RGB uint8 [28, 28, 3]."""
    return cv2.resize(read_image(file), (IMAGE_SIZE, IMAGE_SIZE), interpolation=cv2.INTER_AREA)


def list_image_files(directory: Path) -> list[Path]:
    """List the non-hidden image files under `directory`, sorted. Raises `DGODError` if there is none."""
    files = [
        file
        for file in sorted(directory.rglob("*"))
        if file.suffix.lower() in IMAGE_SUFFIXES
        and not any(name.startswith((".", "__MACOSX")) for name in file.relative_to(directory).parts)
    ]
    if not files:
        raise DGODError(f"{directory} holds neither idx files nor images.")
    return files


def _find_idx_image_files(directory: Path, split: str) -> list[Path]:
    patterns = (f"{prefix}*{name}-images?idx3-ubyte*" for name in _IDX_SPLITS[split] for prefix in ("", "raw/"))
    paths = (path for pattern in patterns for path in directory.glob(pattern))
    return sorted(path for path in paths if path.is_file() and path.name[0] != ".")


def _read_idx_pair(files: list[Path]) -> ImageSet:
    # EMNIST's download contains six datasets in one directory. The paper uses "letters".
    files = [file for file in files if "letters" in file.name] or files
    if len({file.name.partition("-images")[0] for file in files}) > 1:
        raise DGODError(f"{files[0].parent} holds several sets: {', '.join(f.name for f in files)}. Keep one in it.")
    path = files[0]
    prefix = path.name.partition("-images")[0]
    label_path = min(path.parent.glob(f"{prefix}-labels?idx1-ubyte*"), default=None)
    if label_path is None:
        raise DGODError(f"{path} has no {prefix}-labels-idx1-ubyte in its directory.")
    images, labels = read_idx(path, 3), read_idx(label_path, 1)
    if len(images) != len(labels):
        raise DGODError(f"{path} has {len(images)} images, but {label_path} has {len(labels)} labels.")
    if images.shape[1:] != (IMAGE_SIZE, IMAGE_SIZE):
        raise DGODError(f"{path} has images of {images.shape[1:]}, not {IMAGE_SIZE} x {IMAGE_SIZE}.")
    names = dict(enumerate(map(str, range(256))))
    if prefix.startswith("emnist"):
        images = images.transpose(0, 2, 1)
        if "letters" in prefix:
            names |= dict(enumerate(string.ascii_lowercase, start=1))
    return ImageSet(images[..., None].repeat(3, axis=3), [names[label] for label in labels.tolist()])
