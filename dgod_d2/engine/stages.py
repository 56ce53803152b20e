"""The output directories of stages, which let a resumed run skip completed work."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.utils import comm

from dgod_d2.checkpoint.run_directory import STAGE_RECORD_FILE, get_stage_directory
from dgod_d2.checkpoint.serialization import DATA_FINGERPRINTS_KEY
from dgod_d2.config import find_changed_keys, to_flat_json
from dgod_d2.engine.fingerprints import (
    TRAINING_DATA_KEYS,
    compute_fingerprints,
    find_changed_dataset,
    have_equal_content,
)
from dgod_d2.errors import DGODError
from dgod_d2.files import write_json


def prepare_stage_directory(
    cfg: CfgNode,
    name: str,
    depends_on: tuple[str, ...],
    *,
    output_path: Path | None = None,
    input_digests: Mapping[str, str] | None = None,
) -> Path:
    """
    Record the inputs of the stage `name`, and return its directory, `OUTPUT_DIR/stages/<name>`.
    Raises `DGODError` if the stage has outputs that were made from other inputs. Every rank must call this.

    Args:
        depends_on: the config keys and sections that determine the outputs. Datasets among them are compared by
            content, so they may have moved.
        output_path: the output of a stage that writes it outside that directory.
        input_digests: the digests of other input files, by description.
    """
    directory = get_stage_directory(cfg.OUTPUT_DIR, name)
    prefixes = tuple(f"{key}." for key in depends_on)
    values = {key: value for key, value in to_flat_json(cfg).items() if f"{key}.".startswith(prefixes)}
    values |= input_digests or {}
    record_path, stored, fingerprints = directory / STAGE_RECORD_FILE, {}, {}
    if comm.is_main_process():
        fingerprints = compute_fingerprints(cfg, [key for key in TRAINING_DATA_KEYS if key in values])
        if record_path.exists() and (output_path.exists() if output_path else has_stage_outputs(directory)):
            stored = json.loads(record_path.read_bytes())
    stored, fingerprints = broadcast_from_main_rank((stored, fingerprints))
    stored_fingerprints, output = stored.get(DATA_FINGERPRINTS_KEY, {}), output_path or directory
    for key in find_changed_keys(stored, values):
        if re.sub(r"[?&]split=all", "", repr(values[key])) == repr(stored[key]):
            continue  # release 0.1.0 read a directory with several splits as `split=all` does
        if key not in fingerprints or not have_equal_content(stored_fingerprints, fingerprints, key):
            raise DGODError(
                f"{output} was made with {key} {stored[key]!r}, not {values[key]!r}. "
                "Restore that value, or delete it to redo the stage."
            )
    if dataset := find_changed_dataset(cfg, stored_fingerprints, fingerprints):
        raise DGODError(
            f"The images or annotations of the {dataset} have changed since {output} was made. "
            "Restore them, or delete it to redo the stage."
        )
    record = values | {DATA_FINGERPRINTS_KEY: fingerprints}
    if comm.is_main_process() and record != stored:
        write_json(record_path, record, indent=2)
    return directory


def has_stage_outputs(directory: Path) -> bool:
    """Whether `directory` has a file other than a stage record. A stage that failed before writing one is retried."""
    return any(path.is_file() and path.name != STAGE_RECORD_FILE for path in directory.rglob("*"))


def broadcast_from_main_rank(value: Any) -> Any:
    """Return the main rank's `value` on every rank, so that all take the same branch. Every rank must call this."""
    return comm.all_gather(value)[0]
