"""Moving a run's results and final checkpoint aside once they stop describing its newest weights."""

import filecmp
import logging
from collections.abc import Sequence
from pathlib import Path

from dgod_d2.checkpoint.run_directory import (
    CHECKPOINT_MARKER,
    FINAL_CHECKPOINT,
    iterate_numbered_paths,
    iterate_score_directories,
)
from dgod_d2.checkpoint.run_state import RESULT_FILES, read_iteration_count, read_run_state
from dgod_d2.errors import DGODError
from dgod_d2.files import atomic_write

logger = logging.getLogger(__name__)


def archive_stale_results(run_directory: Path) -> None:
    """Move the result files that do not describe the newest checkpoint to `scores/earlier/`."""
    _move_results(run_directory, read_run_state(run_directory).stale_files, "earlier")


def archive_results(run_directory: Path) -> None:
    """Before newer weights are saved, move the newest checkpoint's result files to `scores/step_<count>/`."""
    if any((run_directory / name).exists() for name in RESULT_FILES):
        state = read_run_state(run_directory)
        _move_results(run_directory, state.stale_files, "earlier")
        _move_results(
            run_directory, RESULT_FILES, f"step_{state.iteration_count}" if state.iteration_count else "earlier"
        )


def archive_final_checkpoint(run_directory: Path) -> None:
    """Rename `model_final.pth` to `model_final_<iteration>.pth`, so that an extended run does not look finished."""
    final_path = run_directory / FINAL_CHECKPOINT
    if final_path.exists():
        is_newest = read_run_state(run_directory).checkpoint == final_path
        iteration = max(read_iteration_count(final_path) - 1, 0)
        candidates = iterate_numbered_paths(run_directory / f"{final_path.stem}_{iteration:07d}", final_path.suffix)
        archived_path = next(path for path in candidates if not path.exists())
        _move_file(final_path, archived_path)
        if is_newest:
            write_checkpoint_marker(archived_path)


def write_checkpoint_marker(checkpoint: Path) -> None:
    """Record `checkpoint` as the newest in its directory."""
    with atomic_write(checkpoint.with_name(CHECKPOINT_MARKER)) as stream:
        stream.write(checkpoint.name.encode())


def _move_results(run_directory: Path, names: Sequence[str], directory_name: str) -> None:
    """Move the files to the first numbered directory that has no other content under any of `names`."""
    names = [name for name in names if (run_directory / name).exists()]
    for directory in iterate_score_directories(run_directory, directory_name):
        existing_names = [name for name in names if (directory / name).exists()]
        if all(filecmp.cmp(run_directory / name, directory / name, shallow=False) for name in existing_names):
            break
    for name in names:
        _move_file(run_directory / name, directory / name)


def _move_file(source: Path, destination: Path) -> None:
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        source.replace(destination)
    except OSError as error:
        raise DGODError(f"Cannot move {source} to {destination}: {error.strerror}") from error
    logger.info("Moved %s to %s: it belongs to earlier weights.", source.name, destination)
