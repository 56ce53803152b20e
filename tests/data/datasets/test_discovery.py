"""Path resolution: the evidence selects one candidate, or the ambiguity is an error."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from dgod_d2.data.catalog import labelled_records, load_unlabeled_records
from dgod_d2.data.datasets import registry
from dgod_d2.data.imaging.land_mask import compute_land_mask
from dgod_d2.errors import DGODError
from dgod_d2.methods.self_training.external_labels import load_external_labels
from support.dataset_writers import (
    BOXES_BY_STEM,
    HEIGHT,
    WIDTH,
    build_dataset_config,
    edit_json,
    format_voc_xml,
    read_boxes_by_stem,
    write_cityscapes,
    write_coco,
    write_dota,
    write_image,
    write_text_file,
    write_voc,
    write_yolo,
)

YOLO_ROW = "0 0.5 0.5 0.5 0.5\n"
YOLO_BOX = (32, 16, 96, 48)


def write_images(directory, color, size=(WIDTH, HEIGHT)):
    directory.mkdir(parents=True, exist_ok=True)
    for stem in BOXES_BY_STEM:
        Image.new("L", size, color).save(directory / f"{stem}.jpg")


def write_annotation_file(path):
    source = write_coco(path.parent / ".source")
    return write_text_file(path, source.read_text())


def get_image_directory(entry):
    (directory,) = {Path(sample.file_name).parent for sample in registry.read_dataset_uncached(str(entry)).samples}
    return directory


def list_problems(entry):
    return [(problem.kind, problem.fatal) for problem in registry.read_dataset_uncached(str(entry)).problems]


@pytest.mark.parametrize(
    ("name", "directories"),
    [
        ("night_test.json", ["night", "test"]),
        ("foggy_test.json", ["fog", "test"]),
        ("night.json", ["images", "data"]),
        ("annotations/night_val.json", ["images/night", "images/val"]),
    ],
)
def test_two_image_directories_that_fit_are_ambiguous(name, directories, tmp_path):
    path = write_annotation_file(tmp_path / name)
    for index, directory in enumerate(directories):
        write_images(tmp_path / directory, 100 * index)
    with pytest.raises(DGODError, match=r"may be in .*\?images="):
        get_image_directory(path)
    assert get_image_directory(f"{path}?images={tmp_path / directories[0]}") == tmp_path / directories[0]


@pytest.mark.parametrize(
    ("name", "expected", "others"),
    [
        ("night_test.json", "night_test", ["night", "test"]),
        ("night_test.json", "night/test", ["day/test", "test", "night/train"]),
        ("test.json", "test", ["night", "images", "."]),
        ("annotations/instances_val2017.json", "val2017", ["train2017", "images"]),
        ("annotations/night/val.json", "images/night/val", ["val", "images/day/val"]),
        ("night/train.json", "night/images", ["day/images", "train", "images"]),
        ("annotations.json", "images", ["annotations", "masks"]),
        ("export.json", "images", ["masks"]),
    ],
)
def test_the_name_selects_the_image_directory(name, expected, others, tmp_path):
    path = write_annotation_file(tmp_path / name)
    for index, directory in enumerate([expected, *others]):
        write_images(tmp_path / directory, 50 * index)
    assert get_image_directory(path) == tmp_path / expected


def test_declared_sizes_or_identical_content_resolve_the_ambiguity(tmp_path):
    path = write_annotation_file(tmp_path / "night_test.json")
    write_images(tmp_path / "night", 0)
    write_images(tmp_path / "test", 200, size=(32, 32))
    assert get_image_directory(path) == tmp_path / "night"
    write_images(tmp_path / "test", 0)
    assert read_boxes_by_stem(path) == BOXES_BY_STEM


def test_a_missing_image_does_not_select_another_directory(tmp_path):
    path = write_annotation_file(tmp_path / "night.json")
    write_images(tmp_path / "night", 0)
    write_images(tmp_path / "images", 200)
    (tmp_path / "night/a.jpg").unlink()
    assert get_image_directory(path) == tmp_path / "night"


@pytest.mark.parametrize(
    "splits",
    [("Train", "Test"), ("train2017", "val2017"), ("obj_train_data", "obj_Validation_data"), ("trainA", "testset")],
)
@pytest.mark.parametrize("write", [write_voc, write_dota])
def test_split_directories_are_not_merged(splits, write, tmp_path):
    for split in splits:
        write(tmp_path / split, {split: BOXES_BY_STEM["a"]})
    with pytest.raises(DGODError, match="holds the splits"):
        read_boxes_by_stem(tmp_path)
    assert list(read_boxes_by_stem(tmp_path / splits[0])) == [splits[0]]
    assert set(read_boxes_by_stem(f"{tmp_path}?split=all")) == set(splits)


@pytest.mark.parametrize("write", [write_voc, write_yolo, write_dota])
def test_prediction_drawings_are_not_dataset_images(write, tmp_path):
    entry = write(tmp_path)
    for path in list(tmp_path.rglob("a.[jp][pn]g")):
        write_image(path.with_suffix(".boxes.jpg"))
        write_image(path.parent / "drawings" / f"{path.name}.boxes.jpg")
    assert read_boxes_by_stem(tmp_path) == read_boxes_by_stem(entry) == BOXES_BY_STEM
    assert len(load_unlabeled_records(build_dataset_config(UNLABELED=[tmp_path]), tmp_path)) == len(BOXES_BY_STEM)


def test_other_directory_names_are_not_splits(tmp_path):
    for name in ("train", "bus", "latest", "valley", "contest"):
        write_dota(tmp_path / name, {name: BOXES_BY_STEM["a"]})
    assert len(read_boxes_by_stem(tmp_path)) == 5


def test_splits_declared_by_lists_are_not_merged_but_can_be_predicted(tmp_path):
    write_voc(tmp_path, {"a": BOXES_BY_STEM["a"]}, "trainval")
    write_voc(tmp_path, {"c": BOXES_BY_STEM["c"]}, "test")
    with pytest.raises(DGODError, match="holds the splits test, trainval"):
        read_boxes_by_stem(tmp_path)
    assert list(read_boxes_by_stem(tmp_path / "JPEGImages")) == ["a", "c"]
    assert len(registry.load_dataset(str(tmp_path)).samples) == 2


def test_splits_declared_by_data_yaml_are_not_merged(tmp_path):
    for name in ("day", "night"):
        write_yolo(tmp_path, {name: BOXES_BY_STEM["a"]}, name)
    write_text_file(tmp_path / "data.yaml", "train: images/day\nval: images/night\nnames: [car, person]")
    with pytest.raises(DGODError, match=r"data.yaml\?split=train"):
        read_boxes_by_stem(tmp_path)
    write_text_file(tmp_path / "data.yaml", "train: images\nval: images\nnames: [car, person]")
    assert list(read_boxes_by_stem(tmp_path)) == ["day", "night"]


def test_a_listed_image_does_not_resolve_to_another_split(tmp_path):
    write_yolo(tmp_path)
    with pytest.raises(DGODError, match="there is no image for"):
        read_boxes_by_stem(write_text_file(tmp_path / "val.txt", "/content/images/val/a.jpg"))


@pytest.mark.parametrize(
    "declaration",
    [
        "train: [images/train]",
        "train: /content/drive/MyDrive/export/images/train",
        "train: D:\\export\\images\\train",
        "train: boats-1/images/train",
        "path: ../datasets/boats\ntrain: images/train\ntest: null",
        "Train: list.txt\npath: .",
        "batch_1: list.txt\nlicense: MIT",
    ],
)
def test_data_yaml_path_forms(declaration, tmp_path):
    root = tmp_path / "boats-1"
    write_yolo(root)
    write_text_file(root / "list.txt", "".join(f"data/images/train/{stem}.jpg\n" for stem in BOXES_BY_STEM))
    assert (
        read_boxes_by_stem(write_text_file(root / "data.yaml", f"{declaration}\nnames: [car, person]")) == BOXES_BY_STEM
    )


@pytest.mark.parametrize("declaration", ["val: val/images", "val: /a/night/images/train\ntrain: /a/day/images/train"])
def test_an_absent_split_does_not_resolve_to_another(declaration, tmp_path):
    write_yolo(tmp_path)
    path = write_text_file(tmp_path / "data.yaml", f"{declaration}\nnc: 2")
    with pytest.raises(DGODError, match="does not exist"):
        read_boxes_by_stem(f"{path}?split=val")


def test_a_parent_relative_path_that_matches_two_directories_is_ambiguous(tmp_path):
    write_yolo(tmp_path, {"other": BOXES_BY_STEM["a"]})
    write_yolo(tmp_path / "export")
    path = write_text_file(tmp_path / "export/data.yaml", "train: ../images/train\nnames: [car, person]\n")
    with pytest.raises(DGODError, match="may be"):
        read_boxes_by_stem(path)
    assert read_boxes_by_stem(write_text_file(path, path.read_text() + "roboflow: {version: 1}")) == BOXES_BY_STEM


def test_a_split_of_several_directories_with_a_class_count_only(tmp_path):
    for name in ("day", "night"):
        write_image(tmp_path / f"images/{name}/a.jpg")
        write_text_file(tmp_path / f"labels/{name}/a.txt", YOLO_ROW)
    write_image(tmp_path / "images/empty/b.jpg")
    path = write_text_file(tmp_path / "data.yaml", "train: [images/day, images/night, images/empty]\nnc: 2")
    cfg = build_dataset_config(TRAIN=[path])
    assert cfg.DGOD.DATA.CLASSES == ("class_0", "class_1")
    box_counts = {record["image_id"]: len(record["annotations"]) for record in labelled_records(cfg, path)}
    assert box_counts == {"day/a.jpg": 1, "night/a.jpg": 1, "empty/b.jpg": 0}
    write_text_file(tmp_path / "images/empty/b.json", '{"shapes": [{"label": "car"}]}')
    with pytest.raises(DGODError, match="No label file was read"):
        read_boxes_by_stem(path)


def test_data_yaml_with_dota_labels(tmp_path):
    write_dota(tmp_path / "train")
    assert (
        read_boxes_by_stem(write_text_file(tmp_path / "data.yaml", "train: ../train/images\nnames: [car, person]"))
        == BOXES_BY_STEM
    )


def test_conflicting_names_files_are_ambiguous(tmp_path):
    entry = write_yolo(tmp_path)
    write_text_file(tmp_path / "labels/train/classes.txt", "car\nperson\n")
    assert read_boxes_by_stem(entry) == BOXES_BY_STEM
    write_text_file(tmp_path / "labels/train/classes.txt", "person\ncar\n")
    with pytest.raises(DGODError, match=r"class 0 is 'person' or 'car'.*\?names="):
        read_boxes_by_stem(entry)
    assert read_boxes_by_stem(tmp_path / "data.yaml") == BOXES_BY_STEM


def test_each_label_directory_uses_its_nearest_names_file(tmp_path):
    for name, classes in (("a", "car\nbus"), ("b", "bus\ncar")):
        write_image(tmp_path / name / f"{name}.jpg")
        write_text_file(tmp_path / name / f"{name}.txt", YOLO_ROW)
        write_text_file(tmp_path / name / "classes.txt", classes)
    assert read_boxes_by_stem(tmp_path) == {"a": [("car", YOLO_BOX)], "b": [("bus", YOLO_BOX)]}


def test_two_label_directories_must_agree(tmp_path):
    entry = write_yolo(tmp_path)
    shutil.copytree(tmp_path / "labels", tmp_path / "annotations")
    assert read_boxes_by_stem(entry) == BOXES_BY_STEM
    write_text_file(tmp_path / "annotations/train/a.txt", YOLO_ROW)
    with pytest.raises(DGODError, match="label one image"):
        read_boxes_by_stem(entry)


def test_a_label_file_may_keep_the_image_suffix(tmp_path):
    entry = write_yolo(tmp_path)
    (tmp_path / "labels/train/a.txt").rename(tmp_path / "labels/train/a.jpg.txt")
    assert read_boxes_by_stem(entry) == BOXES_BY_STEM


EXPORTS = {
    "images/train/b.json": '{"shapes": [{"label": "car", "points": [[4, 4], [9, 9]]}], "imagePath": "b.jpg"}',
    "annotations.xml": '<annotations><image name="b.jpg"><box label="car" xtl="4"/></image></annotations>',
    "createml.json": '[{"image": "b.jpg", "annotations": [{"label": "car", "coordinates": {}}]}]',
    "project.json": '[{"data": {"image": "/data/upload/1/b.jpg"}, "annotations": [{"result": []}]}]',
    "boxes.csv": "filename,class,xmin,ymin,xmax,ymax\nb.jpg,car,1,2,3,4\n",
}


def test_an_export_in_an_unsupported_format_is_reported(tmp_path):
    write_image(tmp_path / "images/train/b.jpg")
    write_text_file(tmp_path / "boxes.csv", EXPORTS["boxes.csv"])
    assert list_problems(tmp_path) == list_problems(tmp_path / "images") == [("unread labels", False)]
    with pytest.raises(DGODError, match="has no labels"):
        read_boxes_by_stem(tmp_path)


@pytest.mark.parametrize(
    ("name", "text"),
    [*EXPORTS.items(), ("labels/val/b.txt", YOLO_ROW), ("labels/b.txt", YOLO_ROW), ("labels/train/B.txt", YOLO_ROW)],
)
def test_an_image_with_unread_labels_is_not_background(name, text, tmp_path):
    entry = write_yolo(tmp_path)
    (tmp_path / "labels/train/b.txt").unlink()
    assert list_problems(entry) == []
    write_text_file(tmp_path / name, text)
    with pytest.raises(DGODError, match=Path(name).name):
        read_boxes_by_stem(entry)
    assert read_boxes_by_stem(f"{entry}?missing=empty") == BOXES_BY_STEM


def test_a_background_image_may_have_the_name_of_a_labeled_image_in_another_split(tmp_path):
    write_yolo(tmp_path, {"b": BOXES_BY_STEM["a"]}, "val")
    entry = write_yolo(tmp_path)
    (tmp_path / "labels/train/b.txt").unlink()
    write_text_file(tmp_path / "README.txt", "Exported 2024-01-02")
    write_text_file(tmp_path / "detections.json", '[{"file_name": "b.jpg", "bbox": [0, 0, 4, 4], "score": 0.9}]')
    listing = write_text_file(tmp_path / "train.txt", "".join(f"./images/train/{stem}.jpg\n" for stem in BOXES_BY_STEM))
    assert list_problems(entry) == list_problems(listing) == []


def test_background_images_of_a_converted_dataset_are_accepted(tmp_path):
    entry = write_yolo(tmp_path)
    (tmp_path / "labels/train/b.txt").unlink()
    write_annotation_file(tmp_path / "annotations/train.json")
    write_text_file(entry / "b.xml", format_voc_xml([]))
    write_text_file(entry / "b.json", '{"shapes": [], "imagePath": "b.jpg"}')
    assert read_boxes_by_stem(tmp_path / "data.yaml") == BOXES_BY_STEM


def test_a_second_format_is_reported_unless_one_is_specified(tmp_path):
    write_yolo(tmp_path)
    write_text_file(tmp_path / "export.xml", format_voc_xml(BOXES_BY_STEM["a"]))
    assert list_problems(tmp_path) == [("unread labels", False)]
    assert list_problems(f"{tmp_path}?format=yolo") == []


def test_clear_and_foggy_cityscapes_are_not_merged(tmp_path):
    write_cityscapes(tmp_path)
    write_image(tmp_path / "leftImg8bit_foggy/val/ulm/a_leftImg8bit_foggy_beta_0.02.png")
    with pytest.raises(DGODError, match="may label"):
        read_boxes_by_stem(tmp_path)
    assert read_boxes_by_stem(tmp_path / "gtFine/val") == BOXES_BY_STEM


def test_two_nested_benchmark_copies_are_ambiguous(tmp_path, monkeypatch):
    monkeypatch.setenv("DETECTRON2_DATASETS", str(tmp_path))
    write_voc(tmp_path / "clipart/stylized")
    write_voc(tmp_path / "downloads/clipart")
    with pytest.raises(DGODError, match="may be"):
        read_boxes_by_stem("dgod_clipart_train")
    write_voc(tmp_path / "clipart")
    assert read_boxes_by_stem("dgod_clipart_train") == BOXES_BY_STEM


def test_land_mask_lookup(tmp_path):
    scene, points = write_image(tmp_path / "scenes/a.tif"), np.array([[1.0, 1.0]])
    with pytest.raises(DGODError, match="other than the scene itself"):
        compute_land_mask(scene.parent, scene, points)
    for name, value in (("a.bmp", 0), ("a.png", 255)):
        Image.new("L", (8, 8), value).save(tmp_path / name)
    with pytest.raises(DGODError, match=r"may be .*a\.bmp or .*a\.png"):
        compute_land_mask(tmp_path, scene, points)
    Image.new("L", (8, 8), 255).save(tmp_path / "a.tif")
    assert compute_land_mask(tmp_path, scene, points).tolist() == [True]


def count_external_boxes(path, image_directory):
    cfg = build_dataset_config(UNLABELED=[image_directory], CLASSES=["car", "person"])
    records = load_external_labels(cfg, str(path), load_unlabeled_records(cfg, image_directory), 0.5)
    return [len(record["annotations"]) for record in records]


def test_external_labels_do_not_apply_to_other_images_of_the_same_name(tmp_path):
    path = write_coco(tmp_path, split="day")
    write_images(tmp_path / "night", 0)
    shutil.copytree(tmp_path / "day", tmp_path / "copy")
    assert count_external_boxes(path, tmp_path / "copy") == [2, 0, 1]
    with pytest.raises(DGODError, match="no box on any image"):
        count_external_boxes(path, tmp_path / "night")
    shutil.rmtree(tmp_path / "day")
    edit_json(path, lambda content: content["images"][0].update(width=7))
    assert count_external_boxes(path, tmp_path / "copy") == [0, 0, 1]


def test_external_labels_match_repeated_names_by_directory(tmp_path):
    for name in ("day", "night"):
        write_image(tmp_path / "images" / name / "a.jpg")
    detection = {"file_name": "D:\\data\\night\\a.jpg", "bbox": [1, 1, 5, 5], "category_name": "car"}
    assert count_external_boxes(
        write_text_file(tmp_path / "labels.json", json.dumps([detection])), tmp_path / "images"
    ) == [0, 1]
    with pytest.raises(DGODError, match=r"a\.jpg may be"):
        path = write_text_file(tmp_path / "labels.json", json.dumps([detection | {"file_name": "a.jpg"}]))
        count_external_boxes(path, tmp_path / "images")
