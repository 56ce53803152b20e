"""Common exports are read without false problems, and in time linear in their number of directories."""

import json
from pathlib import Path
from unittest.mock import patch

import pytest
import yaml

from dgod_d2.data.datasets.registry import load_dataset
from dgod_d2.errors import DGODError
from support.dataset_writers import (
    BOXES_BY_STEM,
    edit_json,
    write_coco,
    write_image,
    write_json_file,
    write_label_studio,
    write_text_file,
)


def write_yolo_sample(root, directory=""):
    write_text_file(root / "labels" / directory / "1.txt", "0 0.5 0.5 0.5 0.5\n")
    return str(write_image(root / "images" / directory / "1.jpg"))


def test_label_studio_file_has_unannotated_tasks_as_unlabeled_after_labeled_load(tmp_path):
    path = write_label_studio(tmp_path)
    edit_json(path, lambda tasks: tasks[0].update(annotations=[]))
    stems = list(BOXES_BY_STEM)
    for labeled, expected_stems in [(True, stems[1:]), (False, stems), (True, stems[1:])]:
        assert [Path(sample.file_name).stem for sample in load_dataset(str(path), labeled).samples] == expected_stems


def test_label_studio_yolo_export_has_no_unread_labels(tmp_path):
    write_yolo_sample(tmp_path)
    write_text_file(tmp_path / "classes.txt", "car\n")
    write_json_file(tmp_path / "notes.json", {"categories": [{"id": 0, "name": "car"}], "info": {}})
    assert load_dataset(str(tmp_path)).problems == []


def test_names_files_may_differ_in_case_unless_case_distinguishes_classes(tmp_path):
    write_yolo_sample(tmp_path)
    write_text_file(tmp_path / "data.yaml", "names: [k, bus]\n")
    write_text_file(tmp_path / "labels/classes.txt", "K\nBus\n")
    assert list(load_dataset(str(tmp_path)).category_ids) == ["K", "Bus"]
    write_text_file(tmp_path / "data.yaml", "names: [k, K]\n")
    write_text_file(tmp_path / "labels/classes.txt", "K\nk\n")
    with pytest.raises(DGODError, match="list different classes"):
        load_dataset(str(tmp_path))


def test_drawn_predictions_are_not_a_candidate_image_directory(tmp_path):
    path = write_json_file(tmp_path / "result.json", json.loads(write_coco(tmp_path / ".source").read_text()))
    for stem in BOXES_BY_STEM:
        write_image(tmp_path / f"images/{stem}.jpg")
        write_image(tmp_path / f"predictions/{stem}.jpg", quality=5)
    assert {Path(sample.file_name).parent.name for sample in load_dataset(str(path)).samples} == {"images"}


def test_sequences_resolve_by_path_suffix_and_share_one_yaml_lookup(tmp_path):
    files = [write_yolo_sample(tmp_path, f"sequence{index}") for index in range(20)][::-1]
    write_text_file(tmp_path / "data.yaml", f"names: [car]  # {tmp_path}\n")
    path = write_text_file(tmp_path / "list.txt", "\n".join(file.replace(str(tmp_path), "/other") for file in files))
    with (
        patch.object(yaml, "load", wraps=yaml.load) as load_yaml,
        patch.object(Path, "glob", autospec=True, side_effect=Path.glob) as glob,
    ):
        assert [sample.file_name for sample in load_dataset(str(path)).samples] == files
    assert load_yaml.call_count == 1
    assert [call.args[0] for call in glob.call_args_list].count(tmp_path / "labels") == 1


def test_data_yaml_reads_labels_directory_beside_source_annotations(tmp_path):
    write_yolo_sample(tmp_path / "train")
    write_text_file(tmp_path / "train/annotations/1.txt", "1,2,30,30,1,4,0,0\n")  # as VisDrone ships them
    path = write_text_file(tmp_path / "data.yaml", "train: train/images\nnames: [car]\n")
    (sample,) = load_dataset(str(path)).samples
    assert [(box.name, box.xyxy) for box in sample.boxes] == [("car", (32, 16, 96, 48))]
