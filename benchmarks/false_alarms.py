"""
False alarms of trained runs on object-free crops of a labeled test set, at the scale they test at.

    python benchmarks/false_alarms.py DATASET RUN...
"""

import argparse
import itertools
from collections.abc import Iterator

import numpy as np
from detectron2.config import CfgNode
from detectron2.data.transforms import ResizeShortestEdge
from tabulate import tabulate

from dgod_d2 import Predictor
from dgod_d2.data.catalog import labelled_records
from dgod_d2.data.imaging.tiles import read_record

CROP_SIZE = 128
CLEARANCE = 8  # pixels between a crop and any box, since a bright ship extends past its box


def generate_empty_crops(cfg: CfgNode, dataset: str) -> Iterator[np.ndarray]:
    """Crops on a grid over each resized image that are at least `CLEARANCE` pixels from every box."""
    resize = ResizeShortestEdge(cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST)
    for record in labelled_records(cfg, dataset):
        image = read_record(cfg, record)
        transform = resize.get_transform(image)
        image = transform.apply_image(image)
        boxes = transform.apply_box(np.array([box["bbox"] for box in record["annotations"]]).reshape(-1, 4))
        for top, left in itertools.product(
            *(range(0, length - CROP_SIZE + 1, CROP_SIZE) for length in image.shape[:2])
        ):
            corner = np.array([left, top])
            near = (boxes[:, :2] < corner + CROP_SIZE + CLEARANCE) & (boxes[:, 2:] > corner - CLEARANCE)
            if not near.all(1).any():
                yield image[top : top + CROP_SIZE, left : left + CROP_SIZE]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("dataset")
    parser.add_argument("runs", nargs="+", help="run directories or checkpoints; the first sets the scale")
    args = parser.parse_args()
    crops = list(generate_empty_crops(Predictor(args.runs[0]).cfg, args.dataset))
    rows = []
    for run in args.runs:
        predictor = Predictor(run, ["INPUT.MIN_SIZE_TEST", 0])  # the crops are at the right scale already
        threshold = predictor.cfg.DGOD.TEST.SCORE_THRESH
        alarms = np.array([int((detections.scores >= threshold).sum()) for detections in predictor.predict(crops)])
        rows.append([run, threshold, 100 * alarms.mean(), 100 * (alarms > 0).mean()])
    print(f"{len(crops)} crops of {CROP_SIZE} x {CROP_SIZE} pixels")
    print(tabulate(rows, ["run", "score", "alarms in 100 crops", "% of crops with one"], "github", floatfmt=".1f"))


if __name__ == "__main__":
    main()
