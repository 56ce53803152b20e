"""Monitoring without target labels: detection images for TensorBoard, and unsupervised metrics after training."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.engine import HookBase
from detectron2.utils import comm
from detectron2.utils.events import get_event_storage
from PIL import Image
from tabulate import tabulate
from torch import nn

from dgod_d2.checkpoint.run_directory import REVIEW_FILE, UNSUPERVISED_METRICS_FILE
from dgod_d2.config import config_section, declare_condition, require_range, scales_with_ranks, step_count
from dgod_d2.data.loading.loader import Streams
from dgod_d2.data.loading.seeding import seed_generators
from dgod_d2.data.records import Record, sample_evenly
from dgod_d2.engine.build_loader import load_target_records
from dgod_d2.engine.hooks.ema import use_ema_weights
from dgod_d2.errors import DGODError
from dgod_d2.evaluation.pseudo_label_files import read_rounds, summarize_rounds
from dgod_d2.evaluation.samples import detect_in_order, draw_thumbnail, filter_by_score, format_record_name
from dgod_d2.evaluation.unsupervised_metrics import UNSUPERVISED_METRIC_NAMES, UnsupervisedMetrics
from dgod_d2.files import write_json, write_png
from dgod_d2.inference.detection_arrays import DetectionArrays
from dgod_d2.modeling.interface import is_detector
from dgod_d2.visualization.image_grid import add_caption, make_wrapped_image_grid

logger = logging.getLogger(__name__)

_REVIEW_IMAGE_COUNT, _TENSORBOARD_IMAGE_COUNT = 16, 4
_THUMBNAIL_SIZE_RANGE = (160, 400)


@config_section
def add_monitor_config(cfg: CfgNode) -> None:
    """Monitoring that needs no target labels and does not affect training."""
    cfg.DGOD.MONITOR = CfgNode()
    # The number of unlabeled images or tiles behind signals.json and review.png. 0 disables both files.
    cfg.DGOD.MONITOR.IMAGES = 100
    cfg.DGOD.MONITOR.PICTURE_PERIOD = 250  # iterations between detection images in TensorBoard; 0 disables them
    scales_with_ranks("DGOD.MONITOR", PICTURE_PERIOD=step_count)
    declare_condition("DGOD.MONITOR", is_detector, "a detector as MODEL.META_ARCHITECTURE")


class MonitorHook(HookBase):
    """
    Runs the detector on a fixed sample of images, so that iterations and runs can be compared.
    It changes neither the weights nor the state of any random number generator.
    """

    def __init__(self, cfg: CfgNode) -> None:
        require_range(cfg, "DGOD.MONITOR", IMAGES="[0, inf)", PICTURE_PERIOD="[0, inf)")
        self.cfg = cfg
        is_enabled = cfg.DATASETS.UNLABELED and any(cfg.DGOD.MONITOR.values())
        records = load_target_records(cfg, needed_by="DGOD.MONITOR") if is_enabled else []
        self.metric_records = sample_evenly(records, cfg.DGOD.MONITOR.IMAGES)
        self._tensorboard_records = sample_evenly(records, _TENSORBOARD_IMAGE_COUNT)

    def before_step(self) -> None:
        """Log detection images every DGOD.MONITOR.PICTURE_PERIOD iterations."""
        period, iteration = self.cfg.DGOD.MONITOR.PICTURE_PERIOD, self.trainer.iter
        if period and iteration and iteration % period == 0:
            self._run_monitor("the TensorBoard images", self._log_detections)

    def after_train(self) -> None:
        """Write `signals.json` and `review.png`, unless training failed: Detectron2 calls this in both cases."""
        if self.trainer.iter >= self.trainer.max_iter and self.metric_records:
            self._run_monitor("the unsupervised metrics", self._write_metrics)

    def _run_monitor(self, description: str, task: Callable[[Any], None]) -> None:
        devices = [] if self.cfg.MODEL.DEVICE == "cpu" else [self.cfg.MODEL.DEVICE]
        with use_ema_weights(self.trainer) as model, seed_generators(0), torch.random.fork_rng(devices):
            try:
                if comm.is_main_process():  # the image count is bounded, so the work is not sharded
                    task(model)
            except Exception as error:  # a user's model may need more inputs than an image, which must not end the run
                logger.warning("Skipping %s: %s", description, error, exc_info=not isinstance(error, DGODError))
        comm.synchronize()

    def _log_detections(self, model: nn.Module) -> None:
        streams = getattr(self.trainer.data_loader, "streams", Streams())
        source_records = sample_evenly(streams.source, _TENSORBOARD_IMAGE_COUNT)
        for domain, records in (("source", source_records), ("target", self._tensorboard_records)):
            if records:
                detections = detect_in_order(self.cfg, model, records, target=domain == "target")
                image_grid = self._draw_image_grid(records, [filter_by_score(self.cfg, item) for item in detections])
                _log_image(f"detections/{domain}", image_grid)

    def _write_metrics(self, model: nn.Module) -> None:
        directory, test_cfg, records = Path(self.cfg.OUTPUT_DIR), self.cfg.DGOD.TEST, self.metric_records
        evaluator = UnsupervisedMetrics(self.cfg, model, records)
        metrics, rounds = evaluator.compute_metrics(), summarize_rounds(read_rounds(directory), test_cfg.IOU_THRESH)
        basis = {"images": len(records), "score_threshold": test_cfg.SCORE_THRESH, "iou_threshold": test_cfg.IOU_THRESH}
        write_json(directory / UNSUPERVISED_METRICS_FILE, basis | metrics | {"rounds": rounds}, indent=2)
        get_event_storage().put_scalars(**{f"signals/{key}": metrics[key] for key in metrics}, smoothing_hint=False)

        mismatch_counts = evaluator.count_flip_mismatches()
        ranking = sorted(range(len(records)), key=lambda index: -mismatch_counts[index])
        displayed_indices = sample_evenly(ranking, _REVIEW_IMAGE_COUNT)
        image_grid = self._draw_image_grid(
            [records[index] for index in displayed_indices],
            [evaluator.detections[index] for index in displayed_indices],
            [f"{mismatch_counts[index]} unmatched: " for index in displayed_indices],
        )
        write_png(directory / REVIEW_FILE, image_grid)
        _log_image("review", image_grid)
        logger.info(  # `read_run_state` searches the log for the first three words
            "Without labels, on %d target images at score >= %g:\n%s\nInspect %s: the metrics miss systematic errors.",
            len(records),
            test_cfg.SCORE_THRESH,
            _format_table(metrics, rounds),
            directory / REVIEW_FILE,
        )
        if not metrics["detections_per_image"]:
            logger.warning("No detection in those images reached DGOD.TEST.SCORE_THRESH.")

    def _draw_image_grid(
        self, records: Sequence[Record], detections: Sequence[DetectionArrays], caption_prefixes: Sequence[str] = ()
    ) -> Image.Image:
        size = int(np.clip(max(max(record["height"], record["width"]) for record in records), *_THUMBNAIL_SIZE_RANGE))
        thumbnails = [
            add_caption(draw_thumbnail(self.cfg, record, boxes, size), prefix + format_record_name(record))
            for record, boxes, prefix in zip(records, detections, caption_prefixes or [""] * len(records), strict=True)
        ]
        return make_wrapped_image_grid(thumbnails, size)


def _log_image(tag: str, image: Image.Image) -> None:
    get_event_storage().put_image(tag, np.asarray(image).transpose(2, 0, 1))


def _format_table(metrics: dict[str, float], rounds: list[dict[str, Any]]) -> str:
    rows = [(name, metrics.get(key)) for key, name in UNSUPERVISED_METRIC_NAMES.items()]
    rows += [(f"agreement of round {row['round']} with the previous, %", row.get("agreement")) for row in rounds[1:]]
    return tabulate(rows, ["metric", "value"], "pipe", floatfmt=".1f", missingval="-")
