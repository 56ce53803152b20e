"""Recognizing the files of an earlier export by their content."""

import json
import mmap
import zipfile
from contextlib import suppress
from pathlib import Path

import yaml

from dgod_d2.checkpoint.run_directory import BUNDLE_MANIFEST, CONFIG_FILE, STOCK_CLASSES, STOCK_WEIGHTS
from dgod_d2.overwrite import OutputKind


def _is_exported_config(path: Path) -> bool:
    """An export writes these keys even at their defaults, and names no dataset."""
    content = yaml.safe_load(path.read_bytes())
    has_keys = "VERSION" in content and content["MODEL"].keys() >= {"META_ARCHITECTURE", "PIXEL_MEAN", "PIXEL_STD"}
    return has_keys and not content.keys() & {"_BASE_", "DATASETS"}


def _is_bundle_file(path: Path) -> bool:
    manifest = json.loads(path.with_name(BUNDLE_MANIFEST).read_bytes())
    has_manifest = manifest.keys() >= {"format_version", "classes", "sha256"}
    return has_manifest and (path.name != CONFIG_FILE or _is_exported_config(path))


def _is_stock_file(path: Path) -> bool:
    if path.name == CONFIG_FILE and not _is_exported_config(path):
        return False
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path.with_name(STOCK_WEIGHTS)) as archive:
        pickled = archive.read("archive/data.pkl")
        # A training checkpoint has the "dgod" entry too, and the trainer's state.
        if b"dgod" in pickled and not (b"trainer" in pickled and b"iteration" in pickled):
            return path.name != STOCK_CLASSES or all(name.encode() in pickled for name in json.loads(path.read_text()))
    return False


def _is_onnx_export(path: Path) -> bool:
    """Searches for the keys of `metadata_props` as protobuf encodes them, which needs no ONNX package."""
    with path.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return all(content.rfind(b"\n%c%b\x12" % (len(key), key)) >= 0 for key in (b"classes", b"min_size"))


EXPORT_KINDS = {
    "bundle": OutputKind("part of a bundle", _is_bundle_file, is_record=True),
    "detectron2": OutputKind("part of a Detectron2 export", _is_stock_file, is_record=True),
    "onnx": OutputKind("an ONNX export of dgod_d2", _is_onnx_export),
}
