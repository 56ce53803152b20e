"""CPU time of our scoring beside pycocotools and Detectron2's VOC evaluator, on the same detections."""

import argparse
import contextlib
import io
import logging
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from detectron2.data import MetadataCatalog
from detectron2.evaluation import PascalVOCDetectionEvaluator
from detectron2.evaluation.coco_evaluation import instances_to_coco_json
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from tabulate import tabulate

from dgod_d2.data.records import Record
from dgod_d2.evaluation.matching import DetectionMatcher
from dgod_d2.evaluation.metrics import compute_average_precisions, compute_operating_point
from dgod_d2.inference.detection_arrays import DetectionArrays

NAMES = ["bus", "bike", "car", "motor", "person", "rider", "truck"]
SIZE = (720, 1280)


def generate_problem(images: int) -> tuple[list[Record], list[DetectionArrays]]:
    """14 boxes an image, as in Diverse Weather; two loose detections of each, and 14 strays."""
    rng, records, per_image = np.random.default_rng(0), [], []
    for _ in range(images):
        corners, sizes = rng.integers(40, (1100, 560), (28, 2)), rng.integers(12, 150, (28, 2))
        boxes, classes = np.hstack([corners, corners + sizes]), rng.integers(0, len(NAMES), 28)
        pairs = zip(boxes[:14].tolist(), classes[:14].tolist(), strict=True)
        records.append({"annotations": [{"bbox": box, "category_id": index} for box, index in pairs]})
        source_indices = np.r_[:14, :28]
        loose = boxes[source_indices] + np.tile(sizes[source_indices], 2) * rng.uniform(-0.2, 0.2, (42, 4))
        per_image.append(DetectionArrays(loose.astype(np.float32), rng.random(42, np.float32), classes[source_indices]))
    return records, per_image


def score_with_dgod(records: list[Record], per_image: list[DetectionArrays], definition: str) -> float:
    matcher = DetectionMatcher(records, per_image, range(len(NAMES)))
    compute_operating_point(matcher, 0.5, 0.5)
    return compute_average_precisions(matcher, definition, NAMES)["AP50"]


def build_coco_scorer(records: list[Record], per_image: list[DetectionArrays]) -> Callable[[], float]:
    boxes = [(image, item) for image, record in enumerate(records) for item in record["annotations"]]
    ground_truth = COCO()
    ground_truth.dataset = {
        "info": {},
        "images": [{"id": image} for image in range(len(records))],
        "categories": [{"id": index} for index in range(len(NAMES))],
        "annotations": [
            item | {"id": number, "image_id": image, "bbox": [x0, y0, w, h], "area": w * h, "iscrowd": 0}
            for number, (image, item) in enumerate(boxes, 1)
            for x0, y0, x1, y1 in [item["bbox"]]
            for w, h in [(x1 - x0, y1 - y0)]
        ],
    }
    results = [
        result
        for image, detections in enumerate(per_image)
        for result in instances_to_coco_json(detections.to_instances(SIZE), image)
    ]

    def score() -> float:
        ground_truth.createIndex()
        scorer = COCOeval(ground_truth, ground_truth.loadRes(results), "bbox")
        scorer.evaluate()
        scorer.accumulate()
        scorer.summarize()
        return 100 * scorer.stats[1]

    return score


def build_voc_scorer(records: list[Record], per_image: list[DetectionArrays], directory: Path) -> Callable[[], float]:
    (directory / "Annotations").mkdir()
    (directory / "ImageSets/Main").mkdir(parents=True)
    (directory / "ImageSets/Main/test.txt").write_text("\n".join(map(str, range(len(records)))))
    MetadataCatalog.get("generated").set(dirname=str(directory), split="test", year=2007, thing_classes=NAMES)
    evaluator = PascalVOCDetectionEvaluator("generated")
    evaluator.reset()
    for image, (record, detections) in enumerate(zip(records, per_image, strict=True)):
        objects = "".join(
            f"<object><name>{NAMES[item['category_id']]}</name><pose/><truncated>0</truncated>"
            f"<difficult>0</difficult><bndbox><xmin>{x0 + 1}</xmin><ymin>{y0 + 1}</ymin>"
            f"<xmax>{x1}</xmax><ymax>{y1}</ymax></bndbox></object>"
            for item in record["annotations"]
            for x0, y0, x1, y1 in [item["bbox"]]
        )
        (directory / f"Annotations/{image}.xml").write_text(f"<annotation>{objects}</annotation>")
        evaluator.process([{"image_id": image}], [{"instances": detections.to_instances(SIZE)}])
    return lambda: evaluator.evaluate()["bbox"]["AP50"]


def time_scorer(score: Callable[[], float]) -> tuple[float, float]:
    start = time.process_time()
    return score(), time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--coco-images", type=int, default=5_000)
    parser.add_argument("--voc-images", type=int, default=26_000)
    args = parser.parse_args()
    logging.disable()  # iopath logs a traceback for each file, which would be charged to the stock evaluator
    rows = []
    with tempfile.TemporaryDirectory() as directory, contextlib.redirect_stdout(io.StringIO()):
        for definition, images in (("coco", args.coco_images), ("voc07", args.voc_images)):
            problem = generate_problem(images)
            dgod_ap, dgod_time = time_scorer(partial(score_with_dgod, *problem, definition))
            stock = build_coco_scorer(*problem) if definition == "coco" else build_voc_scorer(*problem, Path(directory))
            stock_ap, stock_time = time_scorer(stock)
            rows.append([definition, images, stock_time, dgod_time, stock_time / dgod_time, stock_ap, dgod_ap])
    headers = ["AP", "images", "stock CPU s", "our CPU s", "speed-up", "stock AP50", "our AP50"]
    print(tabulate(rows, headers, "pipe", floatfmt=".2f"))


if __name__ == "__main__":
    main()
