"""Counting the test images that a model was trained on, with or without labels."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from detectron2.config import CfgNode

from dgod_d2.checkpoint.run_directory import CONFIG_FILE, RESULTS_FILE
from dgod_d2.config import load_config
from dgod_d2.data.datasets import registry
from dgod_d2.data.datasets.duplicates import find_duplicate_files
from dgod_d2.data.formats.parsing import read_json
from dgod_d2.errors import DGODError

logger = logging.getLogger(__name__)

TRAINING_OVERLAP = "overlap_with_training"
UNLABELED_OVERLAP = "overlap_with_unlabeled"
_DESCRIPTIONS = {
    TRAINING_OVERLAP: "labeled training images (DATASETS.TRAIN, DGOD.DATA.LABELED_TARGET), which inflates the score",
    UNLABELED_OVERLAP: "images in DATASETS.UNLABELED, so the score is not that of held-out images",
}


def count_overlap(cfg: CfgNode, entry: str) -> dict[str, float]:
    """
    The number of images of the test set `entry` that are byte-identical to training images, under the
    keys `TRAINING_OVERLAP` and `UNLABELED_OVERLAP`. A count of zero is absent. The training data is that of `cfg`
    and that of the run whose directory holds MODEL.WEIGHTS.
    """
    test_files = _list_image_files(entry, labeled=True)
    configs = [cfg]
    if cfg.MODEL.WEIGHTS:
        with suppress(DGODError):  # the weights need not be in a run directory
            configs.append(load_config(Path(cfg.MODEL.WEIGHTS).parent / CONFIG_FILE))
    training_entries = {
        TRAINING_OVERLAP: [name for item in configs for name in (*item.DATASETS.TRAIN, *item.DGOD.DATA.LABELED_TARGET)],
        UNLABELED_OVERLAP: [name for item in configs for name in item.DATASETS.UNLABELED],
    }
    counts = {}
    for key, names in training_entries.items():
        training_files, stored_count = [], 0.0
        for name in dict.fromkeys(names):
            try:
                training_files += _list_image_files(name, labeled=key == TRAINING_OVERLAP)
            except (DGODError, OSError):  # evaluation does not require the training data
                logger.info("Cannot read %s to check the test images for overlap; stored counts are kept.", name)
                stored_count = _read_stored_count(cfg, entry, key)
        duplicates = find_duplicate_files(test_files, training_files) if training_files else {}
        if count := max(sum(file in duplicates for file in test_files), stored_count):
            counts[key] = float(count)
    return counts


def format_overlap(scores: Mapping[str, float]) -> list[str]:
    """One sentence for each overlap count in one test set's `scores`."""
    return [
        f"{scores[key]:.0f} test image(s) overlap with {description}."
        for key, description in _DESCRIPTIONS.items()
        if key in scores
    ]


def _list_image_files(entry: str, *, labeled: bool) -> list[str]:
    return [sample.file_name for sample in registry.load_dataset(registry.get_canonical_name(entry), labeled).samples]


def _read_stored_count(cfg: CfgNode, entry: str, key: str) -> float:
    if cfg.MODEL.WEIGHTS:
        with suppress(DGODError, OSError, KeyError):  # the run may have no results, or none for this entry
            return read_json(str(Path(cfg.MODEL.WEIGHTS).parent / RESULTS_FILE))[entry]["bbox"][key]
    return 0
