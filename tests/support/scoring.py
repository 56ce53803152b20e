"""Datasets and reference scores for the tests of evaluation."""

import contextlib
import io
import json

import numpy as np
import torch.distributed
from detectron2.modeling import build_model
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from dgod_d2 import load_config, model_zoo
from dgod_d2.data.catalog import setup_datasets
from dgod_d2.evaluation import evaluate
from dgod_d2.inference.detection_arrays import DetectionArrays

CLASS_NAMES = ["a", "b", "c", "absent"]


def generate_problem(seed, *, tied):
    """Crowded images with duplicates, ignored boxes, empty images and a class that has no ground gt_coco."""
    rng = np.random.default_rng(seed)
    records, per_image = [], []
    for box_count in rng.integers(0, 12, 12):
        corners = rng.integers(20, 120, (box_count, 2))
        boxes = np.hstack([corners, corners + rng.integers(8, 140, (box_count, 2))])
        classes = rng.integers(0, 3, box_count)
        annotations = [
            {"bbox": box, "category_id": index, "iscrowd": int(rng.random() < 0.2)}
            for box, index in zip(boxes.tolist(), classes.tolist(), strict=True)
        ]
        sampled_indices = rng.integers(0, max(1, box_count), 2 * box_count)
        jittered_boxes = boxes[sampled_indices] + rng.integers(-3, 4, (2 * box_count, 4))
        random_boxes = np.sort(rng.choice(250, (4, 2, 2), replace=False), axis=1).reshape(4, 4)
        scores = rng.random(2 * box_count + 4)
        records.append({"annotations": annotations})
        per_image.append(
            DetectionArrays(
                np.vstack([jittered_boxes, random_boxes]).astype(np.float32),
                scores.round(1) if tied else scores,
                np.concatenate([classes[sampled_indices], rng.integers(0, 4, 4)]),
            )
        )
    return records, per_image


def convert_to_xywh(box):
    return [box[0], box[1], box[2] - box[0], box[3] - box[1]]


def run_pycocotools(records, per_image):
    annotations = [
        item
        | {"image_id": image, "bbox": convert_to_xywh(item["bbox"]), "area": np.prod(convert_to_xywh(item["bbox"])[2:])}
        for image, record in enumerate(records)
        for item in record["annotations"]
    ]
    results = [
        {"image_id": image, "bbox": convert_to_xywh(box.tolist()), "score": score, "category_id": index}
        for image, detections in enumerate(per_image)
        for box, score, index in zip(*detections, strict=True)
    ]
    with contextlib.redirect_stdout(io.StringIO()):
        gt_coco = COCO()
        gt_coco.dataset = {
            "info": {},
            "images": [{"id": image} for image in range(len(records))],
            "categories": [{"id": index} for index in range(len(CLASS_NAMES))],
            "annotations": [item | {"id": number} for number, item in enumerate(annotations, 1)],
        }
        gt_coco.createIndex()
        scorer = COCOeval(gt_coco, gt_coco.loadRes(results), "bbox")
        scorer.evaluate()
        scorer.accumulate()
        scorer.summarize()
    return scorer


def write_ship_dataset(directory, name, image_count, labeled=True):
    """Each image contains two ships. The annotations have one of them, and one box on the background."""
    (directory / name).mkdir()
    images, annotations = [], []
    for index in range(image_count):
        pixels = np.zeros((200, 240), np.uint8)
        pixels[20:30, 20:50] = 200 - 20 * index
        pixels[170:180, 190:220] = 190 - 20 * index
        Image.fromarray(pixels).save(directory / name / f"{index}.png")
        images.append({"id": 10 - index, "file_name": f"{index}.png", "height": 200, "width": 240})
        for box in ([20, 20, 30, 10], [100, 100, 9, 9]) if labeled else ():
            annotations.append({"id": len(annotations), "image_id": 10 - index, "category_id": 7, "bbox": box})
    content = {"images": images, "annotations": annotations, "categories": [{"id": 7, "name": "Ship"}]}
    (directory / f"{name}.json").write_text(json.dumps(content))
    return str(directory / f"{name}.json")


def build_cfar_config(directory, entries, *overrides):
    options = ["DATASETS.TEST", entries, "OUTPUT_DIR", directory / "out", "DATALOADER.NUM_WORKERS", 0]
    cfg = load_config(model_zoo.get_config_file("progressive/cfar.yaml"), [*options, *overrides])
    setup_datasets(cfg)
    return cfg


def evaluate_as_rank(rank, directory, entries, _arguments):
    """A `Job` command: one of two ranks, which writes its results to `rank<rank>.json`."""
    torch.distributed.init_process_group("gloo", f"file://{directory}/store", rank=rank, world_size=2)
    cfg = build_cfar_config(directory, entries)
    (directory / f"rank{rank}.json").write_text(json.dumps(evaluate(cfg, build_model(cfg))))
    torch.distributed.barrier()
