"""Exporting a trained model for deployment."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dgod_d2.checkpoint.run_directory import CHECKPOINT_MARKER, CONFIG_FILE
from dgod_d2.errors import DGODError
from dgod_d2.files import atomic_write
from dgod_d2.inference.export import bundle, onnx_graph, stock
from dgod_d2.inference.export.recognition import EXPORT_KINDS
from dgod_d2.inference.model_loading import load_run_config
from dgod_d2.overwrite import check_outputs, iterate_config_paths

# Each module has `FILES`, the weights first, and `serialize_files(cfg, directory)`, which returns their bytes.
FORMATS: dict[str, Any] = {"bundle": bundle, "detectron2": stock, "onnx": onnx_graph}


def export_run(
    run: str | Path, format: str, output: str | Path, overrides: Sequence[Any] = (), *, overwrite: bool = False
) -> list[Path]:
    """
    Export a trained model, and return the paths of the written files.

    Args:
        run: a run directory, one of its checkpoints, or a bundle.
        format: "bundle", "detectron2" or "onnx".
        output: the output directory.
        overrides: config `KEY VALUE` pairs, as a flat sequence.
        overwrite: whether an export of other weights in the same `format` may be replaced. No other file ever is.
    """
    if format not in FORMATS:
        raise DGODError(f"The format is one of {', '.join(FORMATS)}, not {format!r}.")
    directory = Path(output).expanduser().absolute()
    paths = [directory / name for name in FORMATS[format].FILES]
    cfg = load_run_config(run, overrides)
    weights = Path(cfg.MODEL.WEIGHTS).absolute()
    is_source = directory.resolve() in (weights.resolve(), weights.parent.resolve())
    is_run = is_source or (directory / CHECKPOINT_MARKER).exists()
    if is_run and directory / CONFIG_FILE in paths and (directory / CONFIG_FILE).exists():
        raise DGODError(f"{directory} holds a run or the bundle being read. Choose another output directory.")
    check_outputs(dict.fromkeys(paths, EXPORT_KINDS[format]), "--output", iterate_config_paths(cfg))
    contents = dict(zip(paths, FORMATS[format].serialize_files(cfg, directory), strict=True))
    # An earlier export may be the only copy of its weights.
    if not overwrite and paths[0].exists() and paths[0].read_bytes() not in (contents[paths[0]], b""):
        raise DGODError(f"{paths[0]} holds another model. Choose another output directory, or add --overwrite.")
    for path, content in contents.items():
        with atomic_write(path) as stream:
            stream.write(content)
    return paths
