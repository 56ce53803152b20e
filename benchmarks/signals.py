"""
How well the label-free signals rank trained weights by their true AP.

    python benchmarks/signals.py RUN... --test DATASET... [--unlabeled IMAGES]
"""

import argparse
import json
from pathlib import Path

from scipy.stats import spearmanr
from tabulate import tabulate

from dgod_d2 import DomainEvaluator, Predictor
from dgod_d2.data.datasets.registry import get_canonical_name
from dgod_d2.data.records import sample_evenly
from dgod_d2.engine.build_loader import load_target_records
from dgod_d2.evaluation.unsupervised_metrics import UNSUPERVISED_METRIC_NAMES, UnsupervisedMetrics

SCORES = ("AP50", "AP")


def compute_supervised_scores(run: Path, predictor: Predictor, test: str) -> dict[str, float]:
    """A run directory's stored scores, where it has them."""
    stored = run / "results.json"
    if stored.exists() and test in (results := json.loads(stored.read_bytes())):
        return results[test]["bbox"]
    evaluator = DomainEvaluator(predictor.cfg, test)
    for record, instances in predictor.detect(evaluator.records):
        evaluator.process([record], [{"instances": instances}])
    return evaluator.evaluate()["bbox"]


def compute_unsupervised_metrics(predictor: Predictor, images: str) -> dict[str, float]:
    cfg = predictor.cfg
    cfg.DATASETS.UNLABELED = (images,)
    sample = sample_evenly(load_target_records(cfg, needed_by="This benchmark"), cfg.DGOD.MONITOR.IMAGES)
    return UnsupervisedMetrics(cfg, predictor.model, sample).compute_metrics()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("runs", nargs="+", type=Path, help="run directories or checkpoints")
    parser.add_argument(
        "--test", nargs="+", type=get_canonical_name, required=True, help="labeled sets, for the true AP"
    )
    parser.add_argument("--unlabeled", "--unlabelled", help="images for the signals; each test set's own by default")
    args = parser.parse_args()
    labels, rows = [], []
    for run in args.runs:
        predictor = Predictor(run)
        for test in args.test:
            metrics = compute_supervised_scores(run, predictor, test) | compute_unsupervised_metrics(
                predictor, args.unlabeled or test
            )
            labels.append([run, Path(test).stem])
            # Weights that find nothing have no mean score or agreement, and rank last.
            rows.append([metrics.get(key, 0) for key in (*SCORES, *UNSUPERVISED_METRIC_NAMES)])
    table = [label + row for label, row in zip(labels, rows, strict=True)]
    print(
        tabulate(table, ["weights", "test set", *SCORES, *UNSUPERVISED_METRIC_NAMES.values()], "github", floatfmt=".2f")
    )
    if len(rows) > 2:
        correlations = spearmanr(rows).statistic[len(SCORES) :, : len(SCORES)]
        print(f"\nSpearman's rank correlation over {len(rows)} rows")
        print(
            tabulate(correlations, SCORES, "github", floatfmt=".2f", showindex=list(UNSUPERVISED_METRIC_NAMES.values()))
        )


if __name__ == "__main__":
    main()
