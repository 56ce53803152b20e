"""Accuracy on real target images, compared with a source-only classifier and an oracle."""

import logging
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.evaluation import DatasetEvaluator, inference_context
from detectron2.utils import comm
from tabulate import tabulate
from torch import nn

from dgod_d2.checkpoint.run_directory import RESULTS_FILE, check_run_files
from dgod_d2.evaluation.score_records import store_results
from dgod_d2.methods.cocogan.batches import get_class_indices
from dgod_d2.methods.cocogan.classifiers import fit_classifier, predict_probabilities
from dgod_d2.methods.cocogan.domains import render_domain
from dgod_d2.methods.cocogan.image_sets import has_splits, read_image_set

logger = logging.getLogger(__name__)

_METRIC_NAMES = {"target": "accuracy", "generated_only": "generated_only", "source": "source_only"}

Scores = dict[str, dict[str, float]]


class ClassificationEvaluator(DatasetEvaluator):
    """
    Computes accuracies on `inputs`, this rank's shard of the test split of `entry` in the target domain.

    Only this class renders the relevant task in the target domain. Its oracle classifier is discarded after scoring.
    """

    def __init__(self, cfg: CfgNode, entry: str) -> None:
        self.cfg, self.entry = cfg, entry
        self.images, self.labels = self._load_target_images("test")
        shard = range(comm.get_rank(), len(self.labels), comm.get_world_size())
        self.inputs = [{"image": self.images[index], "label": int(self.labels[index])} for index in shard]
        self.reset()

    def reset(self) -> None:
        """Discard the processed outputs."""
        self._hits: list[dict[str, bool]] = []

    def process(self, inputs: Sequence[dict[str, Any]], outputs: Sequence[dict[str, Any]]) -> None:
        """Record whether each classifier's probabilities [K] in `outputs` peak at the input's label."""
        for sample, output in zip(inputs, outputs, strict=True):
            self._hits.append({name: int(scores.argmax()) == sample["label"] for name, scores in output.items()})

    def evaluate(self) -> Scores:
        """Return the accuracies in percent on the main rank, and an empty dict on the others."""
        shards = comm.gather(self._hits)
        if not comm.is_main_process():
            return {}
        hits = [hit for shard in shards for hit in shard]
        scores = {score: fmean(hit[name] for hit in hits) for name, score in _METRIC_NAMES.items() if name in hits[0]}
        if has_splits(self.entry):
            oracle = fit_classifier(self.cfg, *self._load_target_images("train"))
            predictions = predict_probabilities(oracle, self.images).argmax(1)
            scores["oracle"] = (predictions == self.labels).double().mean().item()
        return {"classification": {name: 100 * fraction for name, fraction in scores.items()}}

    def _load_target_images(self, split: str) -> tuple[torch.Tensor, torch.Tensor]:
        images, labels = read_image_set(self.entry, split)
        # The seeds are fixed, so that every run is evaluated on the same images.
        rendered = render_domain(self.cfg, images, self.cfg.DGOD.COCOGAN.TARGET_DOMAIN, seed=int(split == "train"))
        return rendered, get_class_indices(self.cfg, self.entry, labels)


def evaluate_classifiers(cfg: CfgNode, model: nn.Module) -> dict[str, Scores]:
    """Score every entry of DATASETS.TEST, log the table and write results.json. Every rank must call this."""
    check_run_files(cfg.OUTPUT_DIR, RESULTS_FILE)
    results = {}
    for entry in cfg.DATASETS.TEST:
        evaluator = ClassificationEvaluator(cfg, entry)
        if evaluator.inputs:
            with inference_context(model):
                evaluator.process(evaluator.inputs, model(evaluator.inputs))
        results[entry] = evaluator.evaluate()
    if not comm.is_main_process():
        return {}
    rows = [{"test set": entry} | scores["classification"] for entry, scores in results.items()]
    table = tabulate(rows, "keys", "pipe", floatfmt=".1f")
    logger.info("Accuracy in the %s domain, in percent:\n%s", cfg.DGOD.COCOGAN.TARGET_DOMAIN, table)
    store_results(cfg, results)
    return results
