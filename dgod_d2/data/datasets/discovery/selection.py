"""Selection of the images that an entry denotes, and assignment of their ids. Both are independent of labels."""

import os
import re
import unicodedata
from fnmatch import fnmatchcase

from dgod_d2.data.dataset import Dataset, Sample
from dgod_d2.data.datasets.discovery.layout import IMAGE_DIRECTORY, IMAGE_ENDINGS, LABEL_DIRECTORY, Layout
from dgod_d2.data.datasets.discovery.split_names import find_split_name
from dgod_d2.data.entry import Entry, resolve_local_path
from dgod_d2.data.formats.parsing import read_lines

_CLASS_FLAG = re.compile(r"\s+(-1|0|1)$")  # as in VOC's car_train.txt


def get_pairing_key(relative_path: str, keep_directories: bool) -> str:
    """Return the key common to an image and its label file: `a`, or `train/a`, for `images/train/a.jpg`."""
    # macOS stores accents as separate characters, and lists typed elsewhere do not.
    *directories, stem = unicodedata.normalize("NFC", relative_path.rpartition(".")[0]).split("/")
    if not keep_directories:
        return stem
    names = [name for name in directories if not (IMAGE_DIRECTORY.fullmatch(name) or LABEL_DIRECTORY.fullmatch(name))]
    return "/".join([*names, stem])


def has_repeated_stems(layout: Layout) -> bool:
    """Whether two images of `layout` have the same stem, so that pairing keys need directories."""
    return len({get_pairing_key(path, keep_directories=False) for path in layout.images.values()}) < len(layout.images)


def select_images(entry: Entry, layout: Layout, dataset: Dataset) -> list[Sample]:
    """Return the samples of `entry`. An image id is the stem, or a longer path if stems are not unique."""
    keep_directories = has_repeated_stems(layout)
    ids = {file: get_pairing_key(path, keep_directories) for file, path in layout.images.items()}
    if len(set(ids.values())) < len(ids):
        ids = layout.images
    if not os.path.isdir(entry.path):
        return [Sample(file, ids[file]) for file in list_files(entry, layout, dataset)]
    for file in layout.unsupported_images:
        dataset.add_problem("unsupported image", f"{file} has an unsupported file type.", fatal=entry.needs_all_files)
    return [Sample(file, image_id) for file, image_id in ids.items()]


def filter_by_pattern(entry: Entry, samples: list[Sample]) -> list[Sample]:
    """Return the samples whose file name matches one of the entry's `match` patterns, if it has any."""
    if not (patterns := entry.get_values("match")):
        return samples
    return [sample for sample in samples if any(fnmatchcase(os.path.basename(sample.file_name), p) for p in patterns)]


def list_files(entry: Entry, layout: Layout, dataset: Dataset) -> list[str]:
    """
    Return the images in the list at `entry.path`, and record unresolved lines in `dataset`. A line is an id, as in VOC,
    or a path, as in YOLO, which may be from another machine.
    """
    index = _SuffixIndex(layout)
    files: dict[str, None] = {}
    for line_number, line in enumerate(read_lines(entry.path), start=1):
        if not line:
            continue
        location = f"{entry.path}, line {line_number}"
        exact_path = (
            resolve_local_path(os.path.dirname(entry.path), line) if line.lower().endswith(IMAGE_ENDINGS) else ""
        )
        matches = [exact_path] if exact_path in layout.images else index.find_files(line)
        matches = matches or index.find_files(_CLASS_FLAG.sub("", line))
        matches = [
            file for file in matches if file == exact_path or not _refers_to_other_split(line, layout.images[file])
        ]
        if (
            exact_path
            and os.path.isfile(exact_path)
            and not any(os.path.samefile(exact_path, file) for file in matches)
        ):
            message = (
                f"{location}: {exact_path} is outside the list's directory. Specify ?images=DIRECTORY&labels=DIRECTORY."
            )
            dataset.add_error("image elsewhere", message)
        elif len(matches) > 1:
            dataset.add_error("ambiguous name", f"{location}: {line!r} may be {matches[0]} or {matches[1]}.")
        elif not matches:
            message = f"{location}: there is no image for {line[:120]!r}."
            dataset.add_problem("missing image", message, fatal=entry.needs_all_files)
        elif matches[0] in files:
            dataset.add_warning("repeated image", f"{location}: {line!r} is listed again, and is read once.")
        else:
            files[matches[0]] = None
    return list(files)


def _refers_to_other_split(line: str, relative_path: str) -> bool:
    """Whether `line` is `val/a.jpg` and the file of that stem is `train/a.jpg`, which is another image."""
    split_name = find_split_name(os.path.dirname(relative_path))
    directories = line.replace("\\", "/").split("/")[-3:-1]
    line_splits = set(filter(None, map(find_split_name, directories)))
    return bool(split_name and line_splits) and split_name not in line_splits


class _SuffixIndex:
    """Image files by stem, then by each trailing directory. A level is built when it is first needed."""

    def __init__(self, layout: Layout) -> None:
        self._files_by_stem: dict[str, list[str]] = {}
        self._groups: dict[tuple[str, ...], dict[str, list[str]]] = {}
        for file, path in layout.images.items():
            self._files_by_stem.setdefault(get_pairing_key(path, keep_directories=False), []).append(file)

    def find_files(self, line: str) -> list[str]:
        """Return the files with the stem of `line` that have the most trailing directories in common with it."""
        *directories, name = unicodedata.normalize("NFC", line).replace("\\", "/").split("/")
        key: tuple[str, ...] = (name.rpartition(".")[0] if name.lower().endswith(IMAGE_ENDINGS) else name,)
        files = self._files_by_stem.get(key[0], [])
        while len(files) > 1 and directories:
            if key not in self._groups:
                self._groups[key] = {}
                for file in files:
                    if len(components := file.split(os.sep)) > len(key):
                        self._groups[key].setdefault(components[-len(key) - 1], []).append(file)
            if (directory := directories.pop()) not in self._groups[key]:
                break
            files, key = self._groups[key][directory], (*key, directory)
        return [file for file in files if os.path.basename(file) == name] or files
