import json
import shutil

import pytest
import torch
from detectron2.structures import Boxes, Instances

from dgod_d2.data.catalog import get_dataset_category_ids, labelled_records, load_unlabeled_records
from dgod_d2.data.formats import coco
from dgod_d2.errors import DGODError
from dgod_d2.evaluation import DomainEvaluator
from support.dataset_writers import (
    BOXES_BY_STEM,
    CLASSES,
    HEIGHT,
    WIDTH,
    WRITERS,
    build_dataset_config,
    edit_json,
    format_tags,
    format_voc_xml,
    read_boxes_by_stem,
    read_first_annotations,
    write_bdd,
    write_cityscapes,
    write_coco,
    write_dota,
    write_hrsc,
    write_image,
    write_kitti,
    write_ssdd,
    write_text_file,
    write_voc,
    write_yolo,
)

SHIPS = {stem: [("ship", box) for _, box in boxes] for stem, boxes in BOXES_BY_STEM.items()}


def compute_scores(entry, classes, definition):
    """Score fixed detections: every ground-truth box, shifted by three pixels."""
    cfg = build_dataset_config(TEST=[entry], CLASSES=classes)
    cfg.DGOD.TEST.AP_DEFINITION = definition
    evaluator = DomainEvaluator(cfg, cfg.DATASETS.TEST[0])
    for record, boxes in zip(labelled_records(cfg, entry), BOXES_BY_STEM.values(), strict=True):
        detections = Instances((HEIGHT, WIDTH))
        detections.pred_boxes = Boxes(torch.tensor([box for _, box in boxes]).reshape(-1, 4) + 3.0)
        detections.pred_classes = torch.tensor([CLASSES.index(name) % len(classes) for name, _ in boxes]).long()
        detections.scores = torch.linspace(0.9, 0.6, len(boxes))
        evaluator.process([record], [{"instances": detections}])
    return evaluator.evaluate()["bbox"]


@pytest.mark.parametrize("write", [*WRITERS, write_hrsc])
def test_every_format_gives_the_same_boxes_and_scores(write, tmp_path):
    boxes_by_stem, classes = (SHIPS, ("ship",)) if write is write_hrsc else (BOXES_BY_STEM, CLASSES)
    entry, reference = write(tmp_path / "format", boxes_by_stem), write_coco(tmp_path / "coco", boxes_by_stem)
    assert read_boxes_by_stem(entry) == boxes_by_stem
    for definition in ("coco", "voc07"):
        expected = compute_scores(reference, classes, definition)
        assert 0 < expected["AP50"] < 100
        assert compute_scores(entry, classes, definition) == pytest.approx(expected, nan_ok=True)


@pytest.mark.parametrize(
    ("write", "relative_paths"),
    [
        (write_voc, ["", "JPEGImages", "Annotations", "JPEGImages?labels=../Annotations", ".."]),
        (write_yolo, ["", "labels/train", "data.yaml", "data.yaml?split=train"]),
        (write_kitti, ["", "training/image_2", "training/label_2"]),
        (write_cityscapes, ["", "gtFine/val", "leftImg8bit/val/ulm"]),
        (write_coco, ["", "set.json?images=set", "?format=coco"]),
    ],
)
def test_root_image_and_label_paths_resolve_to_the_same_dataset(write, relative_paths, tmp_path):
    write(tmp_path / "data")
    for relative_path in relative_paths:
        assert read_boxes_by_stem(f"{tmp_path}/data/{relative_path}") == BOXES_BY_STEM, relative_path


@pytest.mark.parametrize("directory", ["train2017", "images/train2017", "images", "annotations", "JPEGImages"])
def test_coco_images_are_located_in_conventional_directories(directory, tmp_path):
    path = write_coco(tmp_path, split="scratch")
    shutil.copytree(tmp_path / "scratch", tmp_path / directory)
    assert (
        read_boxes_by_stem(write_text_file(tmp_path / "annotations/instances_train2017.json", path.read_text()))
        == BOXES_BY_STEM
    )


def test_two_formats_in_one_directory_require_the_format_option(tmp_path):
    write_yolo(tmp_path, split="all")
    for stem in BOXES_BY_STEM:
        write_text_file(tmp_path / f"Annotations/{stem}.xml", format_voc_xml([("dog", (1, 2, 3, 4))]))
    with pytest.raises(DGODError, match=r"\?format=voc or \?format=yolo"):
        read_boxes_by_stem(tmp_path)
    assert read_boxes_by_stem(f"{tmp_path}?format=yolo") == BOXES_BY_STEM
    assert read_boxes_by_stem(f"{tmp_path}?format=voc")["b"] == [("dog", (1, 2, 3, 4))]


def test_splits_and_their_labels_are_never_merged(tmp_path):
    other = {"a": [("car", (8, 8, 16, 16)), ("person", (0, 0, 8, 8))]}
    write_yolo(tmp_path, other, "val")
    write_yolo(tmp_path)
    write_text_file(
        tmp_path / "data.yaml",
        "path: /elsewhere\ntrain: ../images/train\nval: val.txt\nnames: {0: car, 1: person}",
    )
    write_text_file(tmp_path / "val.txt", "C:\\work\\images\\val\\a.jpg\n")
    with pytest.raises(DGODError, match="holds the splits train, val"):
        read_boxes_by_stem(tmp_path)
    with pytest.raises(DGODError, match=r"\?split=NAME. It has: train, val"):
        read_boxes_by_stem(tmp_path / "data.yaml")
    assert read_boxes_by_stem(tmp_path / "data.yaml?split=train") == BOXES_BY_STEM
    assert read_boxes_by_stem(tmp_path / "data.yaml?split=val") == other


def test_a_listed_path_is_not_replaced_by_a_file_of_the_same_name(tmp_path):
    write_yolo(tmp_path / "data")
    image_list = write_text_file(tmp_path / "data/list.txt", str(write_image(tmp_path / "other/a.jpg")))
    with pytest.raises(DGODError, match="outside the list's directory"):
        read_boxes_by_stem(image_list)


def test_voc_parts_are_not_objects_and_difficult_boxes_are_marked(tmp_path):
    entry = write_voc(tmp_path)
    part_xml = (
        f"<part>{format_tags(name='hand', bndbox=format_tags(xmin=5, ymin=5, xmax=9, ymax=9))}</part>"
        + format_tags(difficult=1)
    )
    write_text_file(tmp_path / "Annotations/a.xml", format_voc_xml([("car", (0, 4, 40, 30))], extra=part_xml))
    (box,) = read_first_annotations(entry)
    assert (box["bbox"], box["iscrowd"], box["difficult"]) == ([0, 4, 40, 30], 1, 1)


def test_voc_lists_select_the_images(tmp_path):
    write_voc(tmp_path)
    assert list(read_boxes_by_stem(write_text_file(tmp_path / "ImageSets/Main/car_val.txt", "c -1\na  1\n"))) == [
        "c",
        "a",
    ]


def test_a_rotated_box_keeps_its_polygon(tmp_path):
    assert read_first_annotations(write_ssdd(tmp_path / "ssdd"))[0]["segmentation"] == [[0, 4, 40, 4, 40, 30, 0, 30]]
    write_text_file(write_dota(tmp_path / "dota") / "labelTxt/a.txt", "10 0 20 10 10 20 0 10 small vehicle 1\n")
    (box,) = read_first_annotations(tmp_path / "dota", ["small-vehicle"])
    assert (box["bbox"], box["difficult"]) == ([0, 0, 20, 20], 1)
    assert box["segmentation"] == [[10, 0, 20, 10, 10, 20, 0, 10]]


def test_kitti_ignore_regions_apply_to_every_class(tmp_path):
    boxes_by_stem = {"a": [("Car", (1, 1, 9, 9)), ("Van", (2, 2, 8, 8)), ("DontCare", (3, 3, 7, 7))]}
    entry = write_kitti(tmp_path, boxes_by_stem)

    def summarize_annotations(entry):
        return [(box["bbox"][0], box["category_id"], box["iscrowd"]) for box in read_first_annotations(entry)]

    assert summarize_annotations(entry) == [(1, 0, 0), (2, 1, 0), (3, 0, 1), (3, 1, 1)]
    assert summarize_annotations(f"{entry}?ignore=van") == [(1, 0, 0), (2, 0, 1), (3, 0, 1)]


def test_cityscapes_groups_are_crowds_and_deleted_objects_are_omitted(tmp_path):
    entry = write_cityscapes(tmp_path, {"a": [("cargroup", (1, 1, 9, 9)), ("car", (2, 2, 8, 8))]})
    edit_json(next(tmp_path.rglob("*.json")), lambda content: content["objects"][2].update(deleted=1))
    assert [(box["bbox"], box["iscrowd"]) for box in read_first_annotations(entry)] == [([1, 1, 9, 9], 1)]


def test_bdd_filters_lanes_and_distractors(tmp_path):
    entry = write_bdd(tmp_path)
    assert list(read_boxes_by_stem(f"{entry}?timeofday=daytime")) == ["a", "c"]
    assert list(read_boxes_by_stem(f"{entry}?timeofday=daytime,night&weather=Clear")) == ["b", "c"]
    with pytest.raises(DGODError, match="timeofday 'day'; it has daytime, night"):
        read_boxes_by_stem(f"{entry}?timeofday=day")
    box = {"x1": 1, "y1": 1, "x2": 5, "y2": 5}
    labels = [{"category": "lane", "poly2d": []}, {"category": "other vehicle", "box2d": box}]
    edit_json(entry, lambda frames: frames[0].update(labels=labels))
    assert [(box["category_id"], box["iscrowd"]) for box in read_first_annotations(entry, CLASSES)] == [(0, 1)]


def test_yolo_polygons_confidences_and_absent_label_files(tmp_path):
    entry = write_yolo(tmp_path)
    write_text_file(tmp_path / "labels/train/a.txt", "0 0.25 0.5 0.5 0 0.75 1\n1 0.5 0.5 0.5 0.5 0.93\n")
    (tmp_path / "labels/train/c.txt").unlink()
    assert read_boxes_by_stem(entry) == {
        "a": [("car", (32, 0, 96, 64)), ("person", (32, 16, 96, 48))],
        "b": [],
        "c": [],
    }
    assert read_first_annotations(entry)[0]["segmentation"] == [[32, 32, 64, 0, 96, 64]]


def test_yolo_names_come_from_a_file_or_are_numbers(tmp_path):
    entry = write_yolo(tmp_path)
    write_text_file(tmp_path / "data.yaml", "names: [no, 007]")
    assert build_dataset_config(TRAIN=[entry]).DGOD.DATA.CLASSES == ("no", "007")
    (tmp_path / "data.yaml").unlink()
    assert build_dataset_config(TRAIN=[entry]).DGOD.DATA.CLASSES == ("0", "1")
    write_text_file(tmp_path / "labels/train/classes.txt", "car\nperson\n")
    assert read_boxes_by_stem(entry) == BOXES_BY_STEM


def test_coco_ids_may_be_sparse_text_or_mixed(tmp_path):
    def mix_id_types(content):
        content["categories"] = [{"id": 90, "name": "person"}, {"id": "7", "name": "car"}]
        for image, image_id in zip(content["images"], ["x-1", "002", 500], strict=True):
            image["id"] = image_id
        for box, ids in zip(content["annotations"], [("x-1", 7), ("x-1", "90"), ("500", 90.0)], strict=True):
            box.update(image_id=ids[0], category_id=ids[1], iscrowd="0")

    entry = write_coco(tmp_path)
    edit_json(entry, mix_id_types)
    assert read_boxes_by_stem(entry) == BOXES_BY_STEM
    cfg = build_dataset_config(TRAIN=[entry])
    assert [record["image_id"] for record in labelled_records(cfg, entry)] == ["x-1", "002", 500]
    assert get_dataset_category_ids(cfg, entry) == {0: "7", 1: 90}
    assert [box["iscrowd"] for box in read_first_annotations(entry)] == [0, 0]


@pytest.mark.parametrize("relative", [False, True])
def test_written_coco_reads_back(relative, tmp_path):
    source = write_voc(tmp_path)
    cfg = build_dataset_config(TRAIN=[source])
    records = labelled_records(cfg, source)
    extras = {"score": 0.5, "area": 7.0, "segmentation": [[1, 1, 2, 2, 1, 2]], "keypoints": [3, 4, 2]}
    records[0]["annotations"][0].update(extras, iscrowd=1)
    written = [r | {"file_name": f"JPEGImages/{r['image_id']}.jpg"} for r in records] if relative else records
    path = tmp_path / "out.json"
    coco.write_coco(path, written, CLASSES)
    reloaded_records = labelled_records(cfg, path)
    assert [reloaded_records[0]["annotations"][1].pop("area"), reloaded_records[2]["annotations"][0].pop("area")] == [
        648,
        196,
    ]
    assert reloaded_records == records
    assert [category["id"] for category in json.loads(path.read_text())["categories"]] == [1, 2]


def test_an_image_directory_is_read_recursively(tmp_path):
    for name in ("b/1.jpg", "a/1.jpg", "images/2.PNG", ".thumbnails/3.jpg", "__MACOSX/4.jpg"):
        write_image(tmp_path / name)
    write_text_file(tmp_path / "a/._1.jpg", "resource fork")
    (tmp_path / "a/loop").symlink_to(tmp_path)
    records = load_unlabeled_records(build_dataset_config(UNLABELED=[tmp_path]), tmp_path)
    assert [record["image_id"] for record in records] == ["a/1", "b/1", "2"]
    assert records[0] == {
        "file_name": f"{tmp_path}/a/1.jpg",
        "image_id": "a/1",
        "height": HEIGHT,
        "width": WIDTH,
    }


def test_a_user_defined_cityscapes_label_is_a_class(tmp_path):
    boxes_by_stem = {"a": [("Forklift", (1, 1, 9, 9))]}
    assert read_boxes_by_stem(write_cityscapes(tmp_path, boxes_by_stem)) == boxes_by_stem
