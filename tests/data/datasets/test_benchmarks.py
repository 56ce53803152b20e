import json
import shutil
from pathlib import Path

import pytest
from detectron2.data import DatasetCatalog, MetadataCatalog

from dgod_d2.data.datasets.benchmarks import BENCHMARKS
from dgod_d2.errors import DGODError
from support.dataset_writers import (
    BOXES_BY_STEM,
    build_dataset_config,
    edit_json,
    read_boxes_by_stem,
    write_air_sarship,
    write_bdd,
    write_cityscapes,
    write_coco,
    write_dota,
    write_hrsc,
    write_image,
    write_kitti,
    write_text_file,
    write_voc,
)

BOX = (1, 1, 9, 9)


def make_boxes_by_stem(name, *stems):
    return {stem: [(name, BOX)] for stem in stems}


def write_voc_splits(root, name, *splits):
    """Each split holds one image, named after it."""
    for split in splits:
        write_voc(root, make_boxes_by_stem(name, split), split)


@pytest.fixture(scope="module")
def downloads(tmp_path_factory):
    """A minimal copy of every benchmark, in the layout of its archive."""
    root = tmp_path_factory.mktemp("datasets")
    for domain in (
        "daytime_clear/daytime_clear",
        "Night-Sunny",
        "dusk_rainy",
        "night_rainy",
        "daytime_foggy",
    ):
        write_voc_splits(root / "Diverse-Weather" / domain / "VOC2007", "bike", "train", "test")
    write_text_file(root / "Diverse-Weather/dusk_rainy/VOC2007/ImageSets/Main/train.txt", "absent\ntrain\n")
    for directory in ("VOCdevkit/VOC2007", "VOCdevkit/VOC2012", "clipart", "watercolor", "comic"):
        write_voc_splits(root / directory, "dog", "train", "val", "trainval", "test", "extra")
    write_voc(root / "sim10k/VOC2012", {"a": [("car", BOX), ("person", BOX)]}, "trainval10k")
    for split in ("train", "val", "test"):
        write_cityscapes(root / "cityscapes", make_boxes_by_stem("car", split), split)
        for beta in (0.005, 0.01, 0.02):
            write_image(root / f"cityscapes/leftImg8bit_foggy/{split}/ulm/{split}_leftImg8bit_foggy_beta_{beta}.png")
        write_dota(root / "DOTA" / split, make_boxes_by_stem("ship", split), "labelTxt-v1.0/labelTxt")
    write_kitti(root / "kitti", {"a": [("Car", BOX), ("Van", BOX), ("Tram", BOX)]})
    write_image(root / "kitti/testing/image_2/a.png")
    weather = ["clear", "overcast", "rainy", "snowy", "foggy", "partly cloudy"]

    def set_conditions(frames):
        for frame, weather_name, time_of_day in zip(
            frames, weather, ["daytime", "night", "dawn/dusk"] * 2, strict=True
        ):
            frame["attributes"] = {"weather": weather_name, "timeofday": time_of_day}

    for split in ("train", "val"):
        edit_json(write_bdd(root / "bdd100k", make_boxes_by_stem("motor", *"abcdef"), split), set_conditions)
    (root / "bdd100k/labels/det_20/det_val.json").rename(root / "bdd100k/labels/bdd100k_labels_images_val.json")
    write_image(root / "bdd100k/images/100k/test/a.jpg")
    write_air_sarship(
        root / "AIR-SARShip-1.0", make_boxes_by_stem("ship", *(f"SARShip-1.0-{n}" for n in (1, 5, 23, 31)))
    )
    write_voc(root / "Official-SSDD-OPEN/BBox_SSDD/voc_style", make_boxes_by_stem("ship", "000001", "000012", "000019"))
    for split in ("train", "test"):
        path = write_coco(root / "scratch", make_boxes_by_stem("ship", split), "images")
        write_text_file(root / f"HRSID_JPG/annotations/{split}2017.json", json.dumps(json.loads(path.read_text())))
    (root / "scratch/images").rename(root / "HRSID_JPG/images")
    splits = ("train", "val", "trainval", "test")
    shutil.copytree(
        write_hrsc(root / "HRSC2016/FullDataSet", make_boxes_by_stem("ship", *splits)), root / "HRSC2016/Train"
    )
    for split in splits:
        write_text_file(root / f"HRSC2016/ImageSets/{split}.txt", split)
    return root


@pytest.fixture
def datasets_root(downloads, monkeypatch):
    monkeypatch.setenv("DETECTRON2_DATASETS", str(downloads))


def test_every_name_reads_its_download(datasets_root):
    for name, benchmark in BENCHMARKS.items():
        records = DatasetCatalog.get(name)
        assert records and all(Path(record["file_name"]).is_file() for record in records), name
        assert all(bool(record.get("annotations")) == bool(benchmark.classes) for record in records), name


@pytest.mark.parametrize(
    ("name", "stems", "ap_definition"),
    [
        ("weather_day_test", ["test"], "voc07"),
        ("weather_night_sunny", ["train"], "voc07"),
        ("weather_day_foggy", ["train"], "voc07"),
        ("voc2012_trainval", ["trainval"], "voc12"),
        ("foggy_cityscapes_val", ["val_leftImg8bit_foggy_beta_0.02"], "coco"),
        (
            "foggy_cityscapes_all_val",
            [f"val_leftImg8bit_foggy_beta_{b}" for b in (0.005, 0.01, 0.02)],
            "coco",
        ),
        ("bdd100k_dawn_dusk_val", ["c", "f"], "coco"),
        ("air_sarship_test", ["SARShip-1.0-31", "SARShip-1.0-5"], None),
        ("air_sarship_last10_train", ["SARShip-1.0-1", "SARShip-1.0-5"], None),
        ("ssdd_test", ["000001", "000019"], "coco"),
        ("ssdd_train", ["000012"], "coco"),
        ("hrsc2016_test", ["test"], "voc07"),
    ],
)
def test_splits_contain_the_images_of_the_published_protocol(name, stems, ap_definition, datasets_root):
    assert list(read_boxes_by_stem(f"dgod_{name}")) == stems
    assert MetadataCatalog.get(f"dgod_{name}").ap_definition == ap_definition


def test_benchmarks_select_the_classes_of_their_protocol(datasets_root):
    assert read_boxes_by_stem("dgod_sim10k_train") == {"a": [("car", BOX)]}
    assert read_boxes_by_stem("dgod_bdd100k_rainy_val") == {"c": [("motorcycle", BOX)]}
    assert [box["iscrowd"] for box in DatasetCatalog.get("dgod_kitti_car_train")[0]["annotations"]] == [0, 1]
    assert len(build_dataset_config(TRAIN=["dgod_voc2007_trainval"], TEST=["dgod_comic_test"]).DGOD.DATA.CLASSES) == 20


def test_a_missing_benchmark_reports_its_expected_path_until_it_exists(tmp_path, monkeypatch):
    monkeypatch.setenv("DETECTRON2_DATASETS", str(tmp_path))
    with pytest.raises(DGODError, match=f"{tmp_path}/clipart/ImageSets/Main/train.txt.*DETECTRON2_DATASETS"):
        read_boxes_by_stem("dgod_clipart_train")
    write_voc(tmp_path / "clipart")
    assert read_boxes_by_stem("dgod_clipart_train") == BOXES_BY_STEM
