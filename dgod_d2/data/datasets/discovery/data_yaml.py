"""The splits of a YOLO `data.yaml`, as Ultralytics, Roboflow, FiftyOne and CVAT write it."""

import os
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from dgod_d2.data.datasets.discovery.layout import IMAGE_DIRECTORY
from dgod_d2.data.datasets.discovery.split_names import find_split_name, tokenize_name
from dgod_d2.data.entry import Entry, resolve_local_path
from dgod_d2.data.formats.parsing import read_bytes
from dgod_d2.errors import DGODError

YAML_SUFFIXES = (".yaml", ".yml")
_MAX_YAML_BYTES = 1 << 20
_RESERVED_KEYS = ("path", "names", "nc", "download", "kpt_shape", "flip_idx", "channels")


def read_yaml(path: str) -> dict[str, Any]:
    """Return the mapping in `path`. Scalars stay strings, so a class called `no` or `007` keeps its name."""
    try:
        content = _parse_yaml(read_bytes(path, _MAX_YAML_BYTES))
    except (yaml.YAMLError, RecursionError) as error:
        raise DGODError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(content, dict):
        raise DGODError(f"{path} is not a YOLO dataset file: it has no `names:` key.")
    return content


@lru_cache(maxsize=8)
def _parse_yaml(source: bytes) -> Any:
    """Cached, because the file is read for each label directory. Callers must not modify the result."""
    return yaml.load(source, yaml.BaseLoader)


def resolve_split(entry: Entry) -> list[Entry]:
    """Return an entry for each directory or image list of `data.yaml?split=NAME`."""
    content = read_yaml(entry.path)
    splits = list_splits(entry.path, content)
    requested = entry.options.get("split")
    keys = [key for key in splits if requested in (None, key)]
    keys = keys or [key for key in splits if tokenize_name(key) == tokenize_name(requested or "")]
    if len(keys) != 1:
        raise DGODError(f"Specify a split of {entry.path} as ?split=NAME. It has: {', '.join(splits) or 'none'}.")
    options = {"names": entry.path} | {key: value for key, value in entry.options.items() if key != "split"}
    entries = []
    for declared_path in splits[keys[0]]:
        paths = find_paths(entry.path, content, declared_path)
        if not paths:
            expected_path = resolve_local_path(_get_declared_root(entry.path, content), declared_path)
            raise DGODError(f"{entry.path} declares {keys[0]} at {expected_path}, which does not exist.")
        if len(paths) > 1:
            raise DGODError(f"{entry.path}: {declared_path} may be {paths[0]} or {paths[1]}. Specify one by its path.")
        entries.append(Entry(paths[0], options))
    return entries


def list_splits(yaml_path: str, content: dict[str, Any]) -> dict[str, list[str]]:
    """Return the declared paths of each split. A key is a split if it has a split name, or its paths exist."""
    splits = {}
    for key, value in content.items():
        values = value if isinstance(value, list) else [value]
        paths = [item for item in values if isinstance(item, str) and item not in ("", "null", "~")]
        if key in _RESERVED_KEYS or not paths:
            continue
        if find_split_name(key) or all(find_paths(yaml_path, content, path) for path in paths):
            splits[key] = paths
    return splits


def find_paths(yaml_path: str, content: dict[str, Any], declared_path: str) -> list[str]:
    """Return the existing paths that match `declared_path` equally well. More than one is an ambiguity."""
    directory, root = os.path.dirname(yaml_path), _get_declared_root(yaml_path, content)
    declared_path = declared_path.replace("\\", "/")
    # Roboflow writes ../train for a directory beside the file.
    variants = [declared_path.removeprefix("../"), declared_path]
    has_external_root = os.path.isdir(root) and not Path(directory).is_relative_to(root)
    for base in [root] if has_external_root else [root, directory]:
        candidates = (resolve_local_path(base, variant) for variant in variants)
        paths = {os.path.realpath(path): path for path in candidates if os.path.exists(path)}
        if paths:
            return list(paths.values())[: 1 if "roboflow" in content else None]
    relocated_path = None if has_external_root else _find_relocated_path(directory, declared_path)
    if not relocated_path:
        return []
    suffix = os.path.relpath(relocated_path, directory)
    # Dropping `day/` and `night/` must not give two declared paths one directory.
    other_paths = (
        item.replace("\\", "/")
        for key, value in content.items()
        if key not in _RESERVED_KEYS
        for item in (value if isinstance(value, list) else [value])
        if isinstance(item, str)
    )
    is_shared = any(
        os.path.normpath(path).endswith(suffix)
        and PurePosixPath(path) != PurePosixPath(declared_path)
        and _find_relocated_path(directory, path) == relocated_path
        for path in other_paths
    )
    return [] if is_shared else [relocated_path]


def _get_declared_root(yaml_path: str, content: dict[str, Any]) -> str:
    root = content.get("path", "")
    if not isinstance(root, str):
        raise DGODError(f"{yaml_path}: `path` must be one directory, not {root!r}.")
    return resolve_local_path(os.path.dirname(yaml_path), root)


def _find_relocated_path(directory: str, declared_path: str) -> str | None:
    """The longest suffix of another machine's path that exists in `directory` and still identifies the split."""
    components = [name for name in declared_path.split("/") if name not in ("", ".", "..")]
    for start in range(len(components)):
        suffix = components[start:]
        if start and components[start - 1] != os.path.basename(directory):
            # `val/images` must not become `images`, nor `night/train` become `train` where `night/` exists.
            if all(map(IMAGE_DIRECTORY.fullmatch, suffix)) and find_split_name(components[start - 1]):
                return None
            if os.path.isdir(os.path.join(directory, components[start - 1])):
                return None
        if os.path.exists(path := os.path.join(directory, *suffix)):
            return path
    return None
