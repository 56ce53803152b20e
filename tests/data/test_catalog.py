import logging
import shutil

import pytest
from detectron2.data import DatasetCatalog, DatasetMapper, MetadataCatalog, get_detection_dataset_dicts
from detectron2.data.datasets import register_coco_instances, register_pascal_voc
from detectron2.structures import BoxMode

from dgod_d2.config import load_config
from dgod_d2.data.catalog import get_dataset_category_ids, labelled_records, load_unlabeled_records, setup_datasets
from dgod_d2.data.datasets import registry
from dgod_d2.errors import DGODError
from support.dataset_writers import (
    BOXES_BY_STEM,
    CLASSES,
    HEIGHT,
    WIDTH,
    WRITERS,
    build_dataset_config,
    format_voc_xml,
    read_boxes_by_stem,
    read_first_annotations,
    write_coco,
    write_image,
    write_text_file,
    write_voc,
)

BOX = (1, 1, 9, 9)


@pytest.fixture
def propagated_caplog(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("dgod_d2"), "propagate", True)
    return caplog


@pytest.fixture
def name():
    yield "user_dataset"
    DatasetCatalog.pop("user_dataset", None)
    MetadataCatalog.pop("user_dataset", None)


def write_coco_with_classes(root, *names):
    return write_coco(root, {"a": [(name, BOX) for name in names]})


def test_setup_makes_paths_absolute_and_counts_classes(tmp_path, monkeypatch):
    write_coco(tmp_path)
    monkeypatch.chdir(tmp_path)
    cfg = load_config(overrides=["DATASETS.TRAIN", "set.json", "DATASETS.UNLABELED", "./set/"])
    cfg.freeze()
    setup_datasets(cfg)
    assert ((f"{tmp_path}/set.json",), (f"{tmp_path}/set",)) == (cfg.DATASETS.TRAIN, cfg.DATASETS.UNLABELED)
    assert cfg.DGOD.DATA.CLASSES == CLASSES
    assert cfg.MODEL.ROI_HEADS.NUM_CLASSES == cfg.MODEL.RETINANET.NUM_CLASSES == 2
    first = cfg.dump()
    setup_datasets(cfg)
    assert cfg.is_frozen() and cfg.dump() == first


def test_detectron2_loaders_accept_the_registered_paths(tmp_path):
    cfg = build_dataset_config(TRAIN=[write_voc(tmp_path)], UNLABELED=[tmp_path / "JPEGImages"])
    sample = DatasetMapper(cfg, is_train=True)(get_detection_dataset_dicts(cfg.DATASETS.TRAIN)[0])
    assert sample["instances"].gt_classes.tolist() == [0, 1]
    assert len(get_detection_dataset_dicts(cfg.DATASETS.UNLABELED)) == 3


def test_a_file_is_cached_until_it_changes(tmp_path, monkeypatch):
    read_calls = []
    read = registry.read_dataset_uncached
    monkeypatch.setattr(registry, "read_dataset_uncached", lambda *args: read_calls.append(args) or read(*args))
    entry = write_coco(tmp_path)
    cfg = build_dataset_config(TRAIN=[entry], TEST=[entry], UNLABELED=[entry])
    labelled_records(cfg, entry)[0]["annotations"][0]["bbox"][0] = 99
    assert read_boxes_by_stem(entry) == BOXES_BY_STEM
    assert read_boxes_by_stem(entry, ["person"])["a"] == BOXES_BY_STEM["a"][1:]
    assert len(read_calls) == 1
    write_coco_with_classes(tmp_path, "dog")
    assert read_boxes_by_stem(entry) == {"a": [("dog", BOX)]}
    assert MetadataCatalog.get(str(entry)).thing_classes == ["dog"]


def test_an_edited_label_file_is_read_again(tmp_path):
    entry = write_voc(tmp_path)
    read_boxes_by_stem(entry)
    write_text_file(tmp_path / "Annotations/b.xml", format_voc_xml([("dog", BOX)]))
    assert read_boxes_by_stem(entry)["b"] == [("dog", BOX)]


def test_classes_match_by_name_and_excluded_boxes_are_counted(tmp_path, propagated_caplog):
    entry = write_coco_with_classes(tmp_path, "Pedestrian", "Traffic_Light", "dog")
    cfg = build_dataset_config(TEST=[entry], CLASSES=["traffic light", "bus", "person"])
    assert [box["category_id"] for box in labelled_records(cfg, entry)[0]["annotations"]] == [2, 0]
    assert get_dataset_category_ids(cfg, entry) == {0: 2, 2: 1}
    assert MetadataCatalog.get(str(entry)).thing_classes == ["Pedestrian", "Traffic_Light", "dog"]
    assert "excluded 1 boxes of other classes (dog 1)" in propagated_caplog.text


def test_an_alias_never_merges_distinct_model_classes(tmp_path):
    entry = write_coco_with_classes(tmp_path, "car", "van")
    aliases = [("van", "car")]
    assert get_dataset_category_ids(build_dataset_config(TRAIN=[entry], ALIASES=aliases), entry) == {0: 1, 1: 2}
    cfg = build_dataset_config(TRAIN=[entry], ALIASES=aliases, CLASSES=["car"])
    assert [box["category_id"] for box in labelled_records(cfg, entry)[0]["annotations"]] == [0, 0]
    assert get_dataset_category_ids(cfg, entry) == {0: 1}


def test_classes_are_the_union_of_the_training_datasets(tmp_path):
    first, second = (
        write_coco_with_classes(tmp_path / "1", "person"),
        write_coco_with_classes(tmp_path / "2", "bus", "pedestrian"),
    )
    test = write_coco_with_classes(tmp_path / "3", "bus", "dog")
    assert build_dataset_config(TRAIN=[first], LABELED_TARGET=[second], TEST=[test]).DGOD.DATA.CLASSES == (
        "person",
        "bus",
    )


def test_invalid_dataset_config_raises(tmp_path):
    entry, other = write_coco(tmp_path), write_coco_with_classes(tmp_path / "other", "ship")
    for keys, message in [
        ({"TRAIN": [entry], "TEST": [other]}, "has no class in common.*It has ship; the model has car, person"),
        ({"TRAIN": [tmp_path / "absent.json"]}, "absent.json does not exist"),
        ({"TRAIN": ["dgod_cityscape_train"]}, "Did you mean dgod_cityscapes_train"),
        ({"TRAIN": [tmp_path / "set"]}, "has no labels"),
        ({"TRAIN": [f"{entry}?fromat=coco"]}, "Options: format"),
        ({"TRAIN": [f"{entry}?weather=clear"]}, "BDD100K JSON file only"),
        ({"TRAIN": [f"{entry}?match=*.png"]}, "has no images"),
        ({"UNLABELED": [write_text_file(tmp_path / "empty/notes.md", "").parent]}, "Found no images"),
        ({"UNLABELED": [write_text_file(tmp_path / "bad/a.jpg", "text").parent]}, "Cannot read image"),
        ({"TEST": [entry]}, "Set DGOD.DATA.CLASSES"),
        ({"TEST": [entry], "CLASSES": ["car", "car"]}, "contains a class twice"),
        ({"TRAIN": [entry], "ALIASES": ["van", "car"]}, "takes pairs"),
    ]:
        with pytest.raises(DGODError, match=message):
            build_dataset_config(**keys)


@pytest.mark.parametrize("write", WRITERS)
def test_unlabeled_images_do_not_depend_on_labels(write, tmp_path):
    entry = write(tmp_path / "data")
    before = load_unlabeled_records(build_dataset_config(UNLABELED=[entry]), entry)
    assert [set(record) for record in before] == [{"file_name", "image_id", "height", "width"}] * 3
    shutil.rmtree(tmp_path / "data")
    write(tmp_path / "data", {"a": [], "b": [("car", (9, 9, 1, 1))], "c": []})
    for path in (*tmp_path.rglob("a.xml"), *tmp_path.rglob("a.txt")):
        path.unlink()
    assert load_unlabeled_records(build_dataset_config(UNLABELED=[entry]), entry) == before


def test_registered_records_are_read_in_any_box_mode(name, tmp_path):
    boxes = {
        BoxMode.XYXY_ABS: [32, 16, 96, 32],
        BoxMode.XYWH_ABS: [32, 16, 64, 16],
        BoxMode.XYXY_REL: [0.25, 0.25, 0.75, 0.5],
        BoxMode.XYWH_REL: [0.25, 0.25, 0.5, 0.25],
        BoxMode.XYWHA_ABS: [64, 24, 16, 64, 90],
    }
    objects = [{"bbox": box, "bbox_mode": mode, "category_id": 1} for mode, box in boxes.items()]
    objects.append({"bbox": [50, 30, 40, 10, 30], "bbox_mode": BoxMode.XYWHA_ABS, "category_id": 0})
    DatasetCatalog.register(name, lambda: [{"file_name": write_image(tmp_path / "a.png"), "annotations": objects}])
    with pytest.raises(DGODError, match="thing_classes"):
        read_boxes_by_stem(name)
    MetadataCatalog.get(name).thing_classes = ["ship", "car"]
    assert read_boxes_by_stem(name, ["car"]) == {"a": [("car", (32, 16, 96, 32))] * 5}
    (polygon,) = read_first_annotations(name, ["ship"])[0]["segmentation"]
    assert max(zip(polygon[::2], polygon[1::2], strict=True))[1] < 30  # counterclockwise rotation raises the right end
    (record,) = load_unlabeled_records(build_dataset_config(UNLABELED=[name]), name)
    assert (record["height"], record["width"]) == (HEIGHT, WIDTH)


def test_register_coco_instances_keeps_boxes_and_category_ids(name, tmp_path):
    register_coco_instances(name, {}, str(write_coco(tmp_path)), str(tmp_path / "set"))
    assert read_boxes_by_stem(name) == BOXES_BY_STEM
    assert get_dataset_category_ids(build_dataset_config(TRAIN=[name]), name) == {0: 1, 1: 2}


def test_register_pascal_voc_keeps_difficult_flags(name, tmp_path):
    write_voc(tmp_path)
    write_text_file(tmp_path / "Annotations/a.xml", format_voc_xml([("car", BOX)], extra="<difficult>1</difficult>"))
    register_pascal_voc(name, str(tmp_path), "train", 2007, ("person", "car"))
    assert [(box["category_id"], box["iscrowd"]) for box in read_first_annotations(name)] == [(1, 1)]
    assert MetadataCatalog.get(name).ap_definition == "voc07"
