"""Lookup of the file that names the classes of a directory of YOLO label files."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from dgod_d2.data.datasets.discovery.data_yaml import YAML_SUFFIXES, read_yaml
from dgod_d2.data.datasets.discovery.layout import LABEL_DIRECTORY
from dgod_d2.data.datasets.discovery.split_names import is_split_name
from dgod_d2.data.entry import Entry
from dgod_d2.data.formats import yolo
from dgod_d2.data.formats.parsing import convert_parse_errors, read_lines
from dgod_d2.data.formats.yolo_rows import RowLayout
from dgod_d2.errors import DGODError

_NAMES_FILES = ("data.yaml", "data.yml", "dataset.yaml", "classes.txt", "obj.names", "classes.names")
_MAX_CLASS_COUNT = 100_000


def build_yolo_parsers(entry: Entry, label_files: Iterable[str]) -> dict[str, yolo.Parser]:
    """Return a parser for each directory of `label_files`. Conflicting class names raise DGODError."""
    declared_file = entry.resolve_path("names")
    list_yaml_files = cache(_list_dataset_yaml_files)  # sibling directories share their ancestors
    parsers = {}
    for directory, file in {os.path.dirname(file): file for file in label_files}.items():
        paths = [declared_file] if declared_file else list(_find_names_files(Path(file), list_yaml_files))
        parsers[directory] = _build_parser(entry, paths)
    return parsers


def _build_parser(entry: Entry, paths: list[str]) -> yolo.Parser:
    contents = {path: read_yaml(path) for path in paths if path.lower().endswith(YAML_SUFFIXES)}
    parsers = [
        yolo.Parser(path, _read_names(path, contents.get(path)))
        for path in paths
        if path not in contents or contents[path].get("names")
    ]
    if not parsers:
        parsers = [yolo.Parser(paths[0], _generate_names(paths[0], contents[paths[0]])) if paths else yolo.Parser()]
    parser = parsers[0]
    parser.ignores_last_column = "last_column" in entry.options
    class_names = set(parser.names.values())
    for other in parsers[1:]:
        for index in sorted(parser.names.keys() & other.names.keys()):
            name, other_name = parser.names[index], other.names[index]
            # `Car` and `car` are one class, unless a file lists both.
            if name != other_name and (name.casefold() != other_name.casefold() or other_name in class_names):
                raise DGODError(
                    f"{parser.names_file} and {other.names_file} list different classes: class {index} is "
                    f"{name!r} or {other_name!r}. Specify ?names=FILE."
                )
    if contents:  # the nearest YAML file declares the keypoints, whichever file names the classes
        parser.has_dataset_yaml = True
        parser.layout = RowLayout(has_keypoints=True) if "kpt_shape" in next(iter(contents.values())) else None
    return parser


def _find_names_files(label_file: Path, list_yaml_files: Callable[[Path], list[str]]) -> Iterator[str]:
    """Nearest first. After a match, the search ascends only from `labels/` and split directories."""
    has_match, is_in_dataset = False, True
    for directory in label_file.parents[:3]:
        paths = [str(directory / name) for name in _NAMES_FILES if os.path.isfile(directory / name)]
        if is_in_dataset and not any(path.endswith(YAML_SUFFIXES) for path in paths):
            paths[:0] = list_yaml_files(directory)
        # The nearest file is used even if it is malformed, so that its error is reported.
        for path in paths:
            if not has_match or not path.endswith(YAML_SUFFIXES) or _is_dataset_yaml(path):
                has_match = True
                yield path
        is_nested = LABEL_DIRECTORY.fullmatch(directory.name) or LABEL_DIRECTORY.fullmatch(directory.parent.name)
        is_in_dataset = is_in_dataset and bool(is_nested or is_split_name(directory.name))
        if has_match and not is_in_dataset:
            return


def _list_dataset_yaml_files(directory: Path) -> list[str]:
    return list(filter(_is_dataset_yaml, map(str, sorted(directory.glob("[!.]*.y*ml")))))


def _is_dataset_yaml(path: str) -> bool:
    with suppress(DGODError):  # a YAML file of another program
        content = read_yaml(path) if path.endswith(YAML_SUFFIXES) else {}
        # A model's YAML file has `nc` too, but no splits.
        return "names" in content or ("nc" in content and any(map(is_split_name, content)))
    return False


def _read_names(path: str, yaml_content: dict[str, Any] | None) -> dict[int, str]:
    """The class names by index. `yaml_content` is None for a text file with one name on each line."""
    if yaml_content is None:
        return dict(enumerate(filter(None, read_lines(path))))
    with convert_parse_errors(f"{path}, class names"):
        names = yaml_content["names"]
        pairs = enumerate(names) if isinstance(names, list) else names.items()
        return {int(index): name.strip() for index, name in pairs}


def _generate_names(yaml_path: str, content: dict[str, Any]) -> dict[int, str]:
    """For `nc` without `names`, as Ultralytics generates them."""
    with convert_parse_errors(f"{yaml_path} has no `names`, and its class count"):
        if not 0 < (class_count := int(content["nc"])) <= _MAX_CLASS_COUNT:
            raise ValueError(f"nc={class_count} is not between 1 and {_MAX_CLASS_COUNT:,}")
    return {index: f"class_{index}" for index in range(class_count)}
