import json

import numpy as np
import pytest
from PIL import Image

from dgod_d2.cli.main import main
from support.dataset_writers import (
    BOXES_BY_STEM,
    write_coco,
    write_image,
    write_kitti,
    write_text_file,
    write_voc,
    write_yolo,
)


def run_inspect(capsys, *arguments):
    main(["inspect", *map(str, arguments), "--json"])
    return json.loads(capsys.readouterr().out)


def test_boxes_are_counted_by_class_and_size(tmp_path, capsys):
    entry = write_kitti(tmp_path, BOXES_BY_STEM | {"d": [("DontCare", (1, 1, 5, 5))]})
    report = run_inspect(capsys, entry)
    assert (report["images"], report["boxes"], report["problems"]) == (4, {"car": 1, "person": 2}, [])
    assert (report["format"], report["ignore_regions"], report["images_without_boxes"]) == ("kitti", 1, 1)
    assert report["sizes"]["car"] == {"small": 0, "medium": 1, "large": 0}
    main(["inspect", str(entry)])
    assert "person 2 2 0 0 0 Ignore regions: 1. No problems found." in " ".join(capsys.readouterr().out.split())


@pytest.mark.slow
@pytest.mark.parametrize("write", [write_coco, write_voc])
def test_every_problem_is_reported_in_one_pass(write, tmp_path, capsys):
    boxes_by_image = {stem: [] for stem in ("absent", "text", "cut", "resized", "duplicate")}
    boxes_by_image["boxes"] = [("car", (100, 9, 140, 20)), ("car", (9, 9, 9, 20)), ("car", (20, 9, 9, 20))]
    write(tmp_path, {"duplicate": []}, "test")
    entry = write(tmp_path, boxes_by_image, "train")
    directory = next(tmp_path.rglob("absent.jpg")).parent
    (directory / "absent.jpg").unlink()
    write_text_file(directory / "text.jpg", "not an image")
    write_image(directory / "resized.jpg", (64, 32))
    (directory / "cut.jpg").write_bytes((directory / "cut.jpg").read_bytes()[:-60])
    with pytest.raises(SystemExit, match="1"):
        run_inspect(capsys, entry)
    problems = json.loads(capsys.readouterr().out)["problems"]
    reported = [
        (problem["kind"], stem)
        for problem in problems
        for stem in boxes_by_image
        if f"/{stem}.jpg" in problem["message"] or f"'{stem}'" in problem["message"]
    ]
    assert sorted(reported) == [
        ("box outside the image", "boxes"),
        ("empty box", "boxes"),
        ("inverted box", "boxes"),
        ("missing image", "absent"),
        ("overlap with another split", "duplicate"),
        ("size mismatch", "resized"),
        ("unreadable image", "cut"),
        ("unreadable image", "text"),
    ]


def test_a_renamed_copy_in_another_dataset_is_an_overlap(tmp_path, capsys):
    entry = write_yolo(tmp_path / "data")
    write_image(tmp_path / "other/different.jpg")
    (tmp_path / "other/copy.jpg").write_bytes((entry / "c.jpg").read_bytes())
    (problem,) = run_inspect(capsys, entry, "--against", tmp_path / "other")["problems"]
    assert "c.jpg is also in" in problem["message"] and "copy.jpg" in problem["message"]


def test_the_preview_draws_a_box_at_its_scaled_coordinates(tmp_path, capsys):
    entry = write_coco(tmp_path / "data", {"a": [("car", (32, 16, 96, 48))]})
    run_inspect(capsys, entry, "--sheet", tmp_path / "sheet.png")
    rows, columns = np.nonzero((np.array(Image.open(tmp_path / "sheet.png")) == (255, 0, 0)).all(axis=2))
    assert (columns.min(), columns.max(), rows.max()) == (120, 360, 180)  # 3.75 times the size


def test_saved_detections_among_images_are_not_read_as_labels(tmp_path, capsys):
    Image.new("RGB", (8, 8)).save(tmp_path / "a.png")
    (tmp_path / "detections.json").write_text('[{"image_id": "a", "bbox": [0, 0, 4, 4], "score": 0.9}]')
    main(["inspect", str(tmp_path), "--json"])
    assert json.loads(capsys.readouterr().out)["images"] == 1
