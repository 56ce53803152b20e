"""Metric writers that list each iteration once in a resumed run, and bounded metric histories."""

import json
from contextlib import suppress
from pathlib import Path

from detectron2.config import CfgNode
from detectron2.engine import hooks
from detectron2.utils.events import CommonMetricPrinter, EventStorage, EventWriter, JSONWriter, TensorboardXWriter

from dgod_d2.checkpoint.run_directory import METRICS_FILE
from dgod_d2.files import atomic_write

_MAX_HISTORY_LENGTH = 1000  # the longest window that Detectron2's writers read


class MetricWriter(hooks.PeriodicWriter):
    """A `PeriodicWriter` that builds the trainer's writers only when `start_iter` is known."""

    def __init__(self, period: int) -> None:
        super().__init__([], period)

    def before_train(self) -> None:
        """Build the writers."""
        self._writers = self.trainer.build_writers()


def build_writers(cfg: CfgNode, start_iter: int) -> list[EventWriter]:
    """Build Detectron2's default writers, after deleting the metrics that a run wrote from `start_iter` on."""
    path = Path(cfg.OUTPUT_DIR, METRICS_FILE)
    lines = path.read_bytes().splitlines() if path.exists() else []
    with atomic_write(path) as stream:
        for line in lines:
            with suppress(ValueError):  # SIGKILL or a full disk can truncate a line
                if json.loads(line)["iteration"] < start_iter:
                    stream.write(line + b"\n")
    return [
        CommonMetricPrinter(cfg.SOLVER.MAX_ITER),
        JSONWriter(str(path)),
        TensorboardXWriter(cfg.OUTPUT_DIR, purge_step=start_iter),
    ]


def truncate_histories(storage: EventStorage) -> None:
    """Delete all but the latest values of each metric. Detectron2 would keep a million."""
    for history in storage.histories().values():
        del history.values()[:-_MAX_HISTORY_LENGTH]
