"""Time and memory of reading generated datasets in each format, and of Detectron2's reader on COCO."""

import argparse
import io
import json
import multiprocessing
import os
import random
import resource
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from detectron2.data.datasets import load_coco_json
from PIL import Image
from tabulate import tabulate

from dgod_d2.config import load_config
from dgod_d2.data.catalog import labelled_records, setup_datasets

CLASSES = ("bus", "bike", "car", "motor", "person", "rider", "truck")
WIDTH, HEIGHT = 1280, 720


class Box(NamedTuple):
    name: str
    x: int
    y: int
    width: int
    height: int


def write_images(directory: Path, count: int) -> None:
    """Hard links to a few real JPEG files, which spares the disk and the wait."""
    directory.mkdir(parents=True)
    encoded_image = io.BytesIO()
    Image.new("RGB", (WIDTH, HEIGHT)).save(encoded_image, "JPEG")
    for index in range(count):
        path = directory / f"{index:06}.jpg"
        if index % 1000:
            os.link(directory / f"{index - index % 1000:06}.jpg", path)
        else:
            path.write_bytes(encoded_image.getvalue())


def make_random_boxes(count: int) -> list[Box]:
    """Return `count` boxes that lie inside the image."""
    limits = (WIDTH - 200, HEIGHT - 200, 200, 200)
    return [Box(random.choice(CLASSES), *(random.randint(2, limit) for limit in limits)) for _ in range(count)]


def format_tags(**values: object) -> str:
    return "".join(f"<{tag}>{value}</{tag}>" for tag, value in values.items())


def format_voc(boxes: list[Box]) -> str:
    """No <size>, as in Diverse Weather."""
    objects = (
        format_tags(name=name, bndbox=format_tags(xmin=x, ymin=y, xmax=x + w, ymax=y + h), difficult=0, pose=0)
        for name, x, y, w, h in boxes
    )
    return format_tags(annotation="".join(format_tags(object=item) for item in objects))


def format_hrsc(boxes: list[Box]) -> str:
    objects = (
        format_tags(box_xmin=x, box_ymin=y, box_xmax=x + w, box_ymax=y + h)
        + format_tags(mbox_cx=x + w / 2, mbox_cy=y + h / 2, mbox_w=w, mbox_h=h, mbox_ang=0)
        for _, x, y, w, h in boxes
    )
    return format_tags(HRSC_Image="".join(format_tags(HRSC_Object=item) for item in objects))


def format_yolo(boxes: list[Box]) -> str:
    return "".join(
        f"{CLASSES.index(name)} {(x + w / 2) / WIDTH:f} {(y + h / 2) / HEIGHT:f} {w / WIDTH:f} {h / HEIGHT:f}\n"
        for name, x, y, w, h in boxes
    )


def format_kitti(boxes: list[Box]) -> str:
    return "".join(f"{name} 0 0 0 {x} {y} {x + w} {y + h} 1 2 3 4 5 6 0\n" for name, x, y, w, h in boxes)


def format_dota(boxes: list[Box]) -> str:
    return "".join(f"{x} {y} {x + w} {y} {x + w} {y + h} {x} {y + h} {name} 0\n" for name, x, y, w, h in boxes)


def format_cityscapes(boxes: list[Box]) -> str:
    objects = [{"label": n, "polygon": [(x, y), (x + w, y), (x + w, y + h), (x, y + h)]} for n, x, y, w, h in boxes]
    return json.dumps({"imgHeight": HEIGHT, "imgWidth": WIDTH, "objects": objects})


def format_labelme(boxes: list[Box]) -> str:
    shapes = [{"label": n, "points": [(x, y), (x + w, y + h)], "shape_type": "rectangle"} for n, x, y, w, h in boxes]
    return json.dumps({"version": "5.4.1", "shapes": shapes, "imageHeight": HEIGHT, "imageWidth": WIDTH})


def make_bdd100k_labels(boxes: list[Box]) -> list[dict[str, Any]]:
    return [{"category": n, "box2d": {"x1": x, "y1": y, "x2": x + w, "y2": y + h}} for n, x, y, w, h in boxes]


def format_bdd100k_image(boxes: list[Box]) -> str:
    return json.dumps({"name": "image", "frames": [{"objects": make_bdd100k_labels(boxes)}]})


def format_bdd100k(images: dict[str, list[Box]]) -> str:
    return json.dumps([{"name": name, "labels": make_bdd100k_labels(boxes)} for name, boxes in images.items()])


def format_coco(images: dict[str, list[Box]]) -> str:
    boxes = [(image_id, box) for image_id, image_boxes in enumerate(images.values()) for box in image_boxes]
    annotations = [
        {"id": i, "image_id": image_id, "category_id": CLASSES.index(name) + 1, "bbox": (x, y, w, h)}
        | {"area": w * h, "iscrowd": 0}
        for i, (image_id, (name, x, y, w, h)) in enumerate(boxes)
    ]
    records = [{"id": i, "file_name": name, "width": WIDTH, "height": HEIGHT} for i, name in enumerate(images)]
    categories = [{"id": index, "name": name} for index, name in enumerate(CLASSES, start=1)]
    return json.dumps({"images": records, "annotations": annotations, "categories": categories})


def format_cvat(images: dict[str, list[Box]]) -> str:
    elements = (
        f'<image name="{name}" width="{WIDTH}" height="{HEIGHT}">'
        + "".join(f'<box label="{n}" xtl="{x}" ytl="{y}" xbr="{x + w}" ybr="{y + h}"/>' for n, x, y, w, h in boxes)
        + "</image>"
        for name, boxes in images.items()
    )
    return format_tags(annotations="".join(elements))


def format_label_studio(images: dict[str, list[Box]]) -> str:
    def make_result(box: Box) -> dict[str, Any]:
        name, x, y, w, h = box
        value = {"x": 100 * x / WIDTH, "y": 100 * y / HEIGHT, "width": 100 * w / WIDTH, "height": 100 * h / HEIGHT}
        return {"original_width": WIDTH, "original_height": HEIGHT, "value": value | {"rectanglelabels": [name]}}

    return json.dumps(
        [
            {"data": {"image": f"/data/upload/1/0123abcd-{name}"}, "annotations": [{"result": [*map(make_result, b)]}]}
            for name, b in images.items()
        ]
    )


def format_createml(images: dict[str, list[Box]]) -> str:
    def make_annotation(box: Box) -> dict[str, Any]:
        name, x, y, w, h = box
        return {"label": name, "coordinates": {"x": x + w / 2, "y": y + h / 2, "width": w, "height": h}}

    return json.dumps([{"image": name, "annotations": [*map(make_annotation, b)]} for name, b in images.items()])


def write_dataset_file(suffix: str, serialize: Callable, root: Path, image_count: int, boxes_per_image: int) -> Path:
    """Write one annotation file for the images in `root/set`."""
    images = {f"{index:06}.jpg": make_random_boxes(boxes_per_image) for index in range(image_count)}
    (path := root / f"set{suffix}").write_text(serialize(images))
    return path


def write_label_files(suffix: str, serialize: Callable, root: Path, image_count: int, boxes_per_image: int) -> Path:
    """Write a label file beside each image in `root/set`."""
    (root / "classes.txt").write_text("\n".join(CLASSES))
    for index in range(image_count):
        (root / f"set/{index:06}{suffix}").write_text(serialize(make_random_boxes(boxes_per_image)))
    return root / "set"


WRITERS = {
    "coco": partial(write_dataset_file, ".json", format_coco),
    "bdd100k": partial(write_dataset_file, ".json", format_bdd100k),
    "cvat": partial(write_dataset_file, ".xml", format_cvat),
    "label_studio": partial(write_dataset_file, ".json", format_label_studio),
    "createml": partial(write_dataset_file, ".json", format_createml),
    "labelme": partial(write_label_files, ".json", format_labelme),
    "bdd100k_per_image": partial(write_label_files, ".json", format_bdd100k_image),
    "voc": partial(write_label_files, ".xml", format_voc),
    "hrsc": partial(write_label_files, ".xml", format_hrsc),
    "yolo": partial(write_label_files, ".txt", format_yolo),
    "kitti": partial(write_label_files, ".txt", format_kitti),
    "dota": partial(write_label_files, ".txt", format_dota),
    "cityscapes": partial(write_label_files, "_gtFine_polygons.json", format_cityscapes),
}


def count_boxes(records: list[dict[str, Any]]) -> int:
    return sum(len(record["annotations"]) for record in records)


def read_with_dgod(path: Path) -> int:
    """All that training does before its first step, the checks of the image files included."""
    cfg = load_config(overrides=["DATASETS.TRAIN", path])
    setup_datasets(cfg)
    return count_boxes(labelled_records(cfg, cfg.DATASETS.TRAIN[0]))


def read_stock_coco(path: Path) -> int:
    return count_boxes(load_coco_json(str(path), str(path.with_suffix("")), "stock"))


def time_reader(read: Callable[[Path], int], path: Path) -> tuple[float, float, float, int]:
    """CPU seconds, wall seconds, MiB added to the peak, and the box count."""
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    cpu, wall = time.process_time(), time.perf_counter()
    box_count = read(path)
    cpu, wall = time.process_time() - cpu, time.perf_counter() - wall
    return cpu, wall, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - memory) / 1024, box_count


def run_in_child(function: Callable, *args: object) -> Any:
    """A process of its own, so that no cache or freed memory carries over."""
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(function, args)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", choices=WRITERS, default=list(WRITERS))
    parser.add_argument("--boxes", type=int, nargs="+", default=[50_000, 500_000], help="the dataset sizes")
    parser.add_argument("--boxes-per-image", type=int, default=100)
    parser.add_argument("--repeats", type=int, default=3, help="the run with the least CPU time is shown")
    args = parser.parse_args()
    load_config()  # imports are not part of the timing
    rows = []
    for name in args.formats:
        for image_count in (box_count // args.boxes_per_image for box_count in args.boxes):
            with tempfile.TemporaryDirectory() as directory:
                write_images(Path(directory, "set"), image_count)
                path = run_in_child(WRITERS[name], Path(directory), image_count, args.boxes_per_image)
                for read in [read_with_dgod, read_stock_coco] if name == "coco" else [read_with_dgod]:
                    *measurements, box_count = min(run_in_child(time_reader, read, path) for _ in range(args.repeats))
                    rows.append([name, box_count, "dgod_d2" if read is read_with_dgod else "Detectron2", *measurements])
    print(tabulate(rows, ["format", "boxes", "reader", "CPU s", "wall s", "MiB"], "github", ".2f", ","))


if __name__ == "__main__":
    main()
