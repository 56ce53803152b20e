"""Storing scores so that those of other weights, config values or data never replace them."""

import itertools
import json
import logging
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.utils.events import get_event_storage

from dgod_d2.checkpoint.run_directory import (
    CHECKPOINT_MARKER,
    CONFIG_FILE,
    RESULTS_FILE,
    check_run_files,
    iterate_score_directories,
)
from dgod_d2.checkpoint.run_state import read_run_state
from dgod_d2.config import find_changed_keys, flatten, to_flat_json
from dgod_d2.files import write_json
from dgod_d2.overwrite import get_file_id, read_dumped_config

logger = logging.getLogger(__name__)

# Keys that cannot change a dataset's score. MODEL.WEIGHTS is compared separately.
_IGNORED_KEYS = re.compile(
    r"(DATASETS|DATALOADER|SOLVER)\..+|INPUT\..+_TRAIN|OUTPUT_DIR|SEED"
    r"|MODEL\.(DEVICE|WEIGHTS)|TEST\.EVAL_PERIOD|DGOD\.TIMM\.PRETRAINED|DGOD\.DATA\.LABELED_TARGET"
    r"|DGOD\.(CSDA|LOADER|MEAN_TEACHER|MONITOR|MSDA|OSGAN|RELIGHTING|SELF_TRAINING|SOLVER|STRONG|ZOOM)\..+"
)


def select_score_directory(cfg: CfgNode, results: Mapping[str, Any]) -> Path:
    """
    The first of OUTPUT_DIR, `scores/<weights>`, `scores/<weights>_2`, ... that holds no record of other weights or
    config values than those of `cfg`, and no score that differs from `results`.
    """
    root = Path(cfg.OUTPUT_DIR)
    candidates = itertools.chain([root], iterate_score_directories(root, Path(cfg.MODEL.WEIGHTS).stem or "model"))
    return next(path for path in candidates if _matches_evaluation(path, cfg) and not _has_conflict(path, results))


def store_results(cfg: CfgNode, results: Mapping[str, Any]) -> Path:
    """
    Write `results` to `results.json` in OUTPUT_DIR, and return the directory that holds them.

    Only a running trainer replaces the scores of a run. For any other caller, `select_score_directory` applies.
    """
    directory = Path(cfg.OUTPUT_DIR)
    is_run = (directory / CONFIG_FILE).exists() or read_run_state(directory).checkpoint
    if is_run and not _is_training() and read_results(directory):
        add_results(directory := select_score_directory(cfg, results), results)
        logger.info("Added the results to %s", directory / RESULTS_FILE)
    else:
        write_json(directory / RESULTS_FILE, results, indent=2)
    return directory


def read_results(directory: Path) -> dict[str, Any]:
    """The content of `results.json` in `directory`, or an empty dict if there is none."""
    check_run_files(directory, RESULTS_FILE)
    path = directory / RESULTS_FILE
    return json.loads(path.read_bytes() or "{}") if path.exists() else {}


def add_results(directory: Path, results: Mapping[str, Any]) -> None:
    """Add the entries of `results` to `results.json` in `directory`."""
    write_json(directory / RESULTS_FILE, read_results(directory) | dict(results), indent=2)


def restore_results(run_directory: Path, earlier: Mapping[str, Any], iteration_count: int, same_config: bool) -> None:
    """
    Preserve the `earlier` scores of a finished run that was evaluated again. They return to its `results.json` if
    the config is unchanged and no score differs, and otherwise go to `scores/step_<iteration_count>`.
    """
    if same_config and not _has_conflict(run_directory, earlier):
        add_results(run_directory, dict(earlier) | read_results(run_directory))
    else:
        candidates = iterate_score_directories(run_directory, f"step_{iteration_count}")
        add_results(next(path for path in candidates if read_results(path) in ({}, earlier)), earlier)


def _has_conflict(directory: Path, results: Mapping[str, Any]) -> bool:
    return bool(find_changed_keys(dict(flatten(read_results(directory))), dict(flatten(results))))


def _is_training() -> bool:
    with suppress(AssertionError, IndexError):  # Detectron2 has an event storage only inside `trainer.train()`
        return get_event_storage() is not None
    return False


def _matches_evaluation(directory: Path, cfg: CfgNode) -> bool:
    weights, results_file = os.path.expanduser(cfg.MODEL.WEIGHTS), directory / RESULTS_FILE
    stored_values = read_dumped_config(directory / CONFIG_FILE)
    if (directory / CHECKPOINT_MARKER).exists():
        state = read_run_state(directory)
        is_newest = state.checkpoint is not None and get_file_id(state.checkpoint) == get_file_id(weights)
        has_same_weights = is_newest and results_file.name not in state.stale_files
    elif stored_values:
        has_same_weights = os.path.realpath(os.path.expanduser(stored_values["MODEL.WEIGHTS"])) == os.path.realpath(
            weights
        )
        if results_file.exists() and os.path.exists(weights):  # the file may have been replaced since
            has_same_weights &= os.path.getmtime(weights) <= os.path.getmtime(results_file)
    else:
        has_same_weights = True
    if stored_values is None:  # the config of any existing scores is unknown
        return has_same_weights and not results_file.exists()
    return has_same_weights and all(map(_IGNORED_KEYS.fullmatch, find_changed_keys(stored_values, to_flat_json(cfg))))
