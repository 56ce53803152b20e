"""Checkpoints that are written atomically, record their training data, and are loaded strictly."""

import logging
from pathlib import Path
from typing import Any

import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import CfgNode
from detectron2.utils import comm
from torch import nn

from dgod_d2.checkpoint.archive import (
    archive_final_checkpoint,
    archive_results,
    archive_stale_results,
    write_checkpoint_marker,
)
from dgod_d2.checkpoint.run_state import read_run_state
from dgod_d2.checkpoint.serialization import DATA_FINGERPRINTS_KEY, build_checkpoint_metadata, read_checkpoint
from dgod_d2.checkpoint.weight_loading import check_compatibility, load_for_training, load_strictly
from dgod_d2.engine.fingerprints import compute_fingerprints, find_changed_dataset
from dgod_d2.engine.hooks.ema import ModelEMA
from dgod_d2.engine.stages import broadcast_from_main_rank
from dgod_d2.errors import DGODError
from dgod_d2.files import atomic_write

logger = logging.getLogger(__name__)


class Checkpointer(DetectionCheckpointer):
    """
    Saves Detectron2's checkpoint layout, so that `DetectionCheckpointer` reads the files, with the additional
    entries "dgod", "data_fingerprints" and, if `ema` is not None, "ema". Every rank must construct it.
    """

    def __init__(self, cfg: CfgNode, model: nn.Module, ema: ModelEMA | None, **checkpointables: Any) -> None:
        super().__init__(model, cfg.OUTPUT_DIR, **checkpointables)
        self.cfg, self.ema = cfg, ema
        self.has_unsaved_steps = False  # set by the trainer in each iteration; cleared on the rank that saves
        self.data_fingerprints = broadcast_from_main_rank(compute_fingerprints(cfg) if comm.is_main_process() else None)

    def has_checkpoint(self) -> bool:
        """Whether OUTPUT_DIR has a checkpoint to resume from."""
        return bool(self.get_checkpoint_file())

    def get_checkpoint_file(self) -> str:
        """Return the path of the newest checkpoint in OUTPUT_DIR, or "" if there is none."""
        return str(read_run_state(Path(self.save_dir)).checkpoint or "")

    def save(self, name: str, **extra: Any) -> None:
        """On the main rank, write `<name>.pth` with the `extra` entries, and archive the earlier weights' results."""
        if not self.save_to_disk:
            return
        checkpoint = {"model": self.model.state_dict(), "dgod": build_checkpoint_metadata(self.cfg), **extra}
        checkpoint[DATA_FINGERPRINTS_KEY] = self.data_fingerprints
        checkpoint |= {key: value.state_dict() for key, value in self.checkpointables.items()}
        if self.ema:
            checkpoint["ema"] = self.ema.averaged
        path = Path(self.save_dir, f"{name}.pth")
        if self.has_unsaved_steps:  # first, so that no interruption leaves results beside newer weights
            archive_results(path.parent)
            archive_final_checkpoint(path.parent)
        logger.info("Saving checkpoint to %s", path)  # `read_run_state` searches the log for this message
        save_tensors(path, checkpoint)
        write_checkpoint_marker(path)
        self.has_unsaved_steps = False

    def load(self, path: str, checkpointables: list[str] | None = None) -> dict[str, Any]:
        """Resume from `path`. With `checkpointables=[]`, start a new run from its weights instead."""
        checkpoint: dict[str, Any] = {}
        if path and checkpointables == []:
            load_for_training(self.cfg, self.model, path)
        elif path:
            logger.info("Resuming from %s", path)
            checkpoint = read_checkpoint(path)
            if "dgod" not in checkpoint:
                raise DGODError(f"{path} was not saved by DGODTrainer. Start from it with MODEL.WEIGHTS instead.")
            check_compatibility(self.cfg, checkpoint, path)
            self._check_resumable(checkpoint, path)
            load_strictly(self.model, checkpoint["model"], path)
            for key in checkpointables or self.checkpointables:
                self.checkpointables[key].load_state_dict(checkpoint[key])
            if self.save_to_disk:
                archive_stale_results(Path(self.save_dir))
        if self.ema:
            self.ema.load(self.model.state_dict() | checkpoint.get("ema", {}))
        return checkpoint

    def _check_resumable(self, checkpoint: dict[str, Any], path: str) -> None:
        stored_fingerprints = checkpoint.get(DATA_FINGERPRINTS_KEY, {})
        if dataset := find_changed_dataset(self.cfg, stored_fingerprints, self.data_fingerprints, match_by_name=True):
            raise DGODError(
                f"The images or annotations of the {dataset} have changed since {path} was saved. Restore them to "
                "resume. To continue on the changed data, use another path (a symbolic link is enough) or "
                "registered name in that key, or start a run in another OUTPUT_DIR with MODEL.WEIGHTS "
                f"{path}."
            )
        iteration_count, max_iter = checkpoint.get("iteration", -1) + 1, self.cfg.SOLVER.MAX_ITER
        if iteration_count > max_iter:
            raise DGODError(
                f"{path} was trained for {iteration_count} iterations, more than SOLVER.MAX_ITER {max_iter}. Set it to "
                f"{iteration_count} to finish the run with these weights, or train in another OUTPUT_DIR."
            )


def save_tensors(path: Path, content: Any) -> None:
    """Write `content` to `path` atomically with `torch.save`."""
    with atomic_write(path) as stream:
        try:
            torch.save(content, stream)
        except RuntimeError as error:  # torch wraps the OSError of a failed write in a RuntimeError
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None
