"""Encodings, path conventions and defects of saved files: the same boxes, or an error that names the cause."""

import os
import time

import numpy as np
import pytest
from PIL import Image

from dgod_d2.cli.main import main
from dgod_d2.data.catalog import load_unlabeled_records
from dgod_d2.data.formats import parsing
from dgod_d2.errors import DGODError
from support.dataset_writers import (
    BOXES_BY_STEM,
    HEIGHT,
    WIDTH,
    WRITERS,
    WRITERS_WITH_ANY_CLASS,
    build_dataset_config,
    edit_json,
    format_voc_xml,
    read_boxes_by_stem,
    write_bdd,
    write_cityscapes,
    write_coco,
    write_dota,
    write_image,
    write_kitti,
    write_text_file,
    write_voc,
    write_yolo,
)


def reencode_label_files(root, encode):
    for path in root.rglob("*"):
        if path.suffix in (".json", ".xml", ".txt", ".yaml"):
            path.write_bytes(encode(path.read_text(encoding="utf-8")))


@pytest.mark.parametrize("write", WRITERS)
def test_byte_order_marks_crlf_and_blank_lines(write, tmp_path):
    entry = write(tmp_path)
    reencode_label_files(tmp_path, lambda text: ("\n" + text).replace("\n", " \r\n\r\n").encode("utf-8-sig"))
    assert read_boxes_by_stem(entry) == BOXES_BY_STEM


@pytest.mark.parametrize("write", WRITERS)
def test_utf16(write, tmp_path):
    entry = write(tmp_path)
    reencode_label_files(tmp_path, lambda text: text.encode("utf-16"))
    if write in (write_voc, write_yolo, write_kitti, write_dota):  # plain text does not declare its encoding
        with pytest.raises(DGODError, match=r"\.txt is not UTF-8 text"):
            read_boxes_by_stem(entry)
    else:
        assert read_boxes_by_stem(entry) == BOXES_BY_STEM


@pytest.mark.parametrize("write", WRITERS_WITH_ANY_CLASS)
def test_spaces_non_ascii_and_decimals(write, tmp_path):
    boxes_by_stem = {"häfen v1.2 港": [("渔船 café", (1.25, 2.5, 30.75, 40.125))], "[b] 2": []}
    assert read_boxes_by_stem(write(tmp_path / "my données?", boxes_by_stem)) == boxes_by_stem


@pytest.mark.parametrize("write", [write_voc, write_yolo, write_dota])
def test_upper_case_suffixes_and_png_named_jpg(write, tmp_path):
    entry = write(tmp_path)
    for path in [*tmp_path.rglob("[abc].*")]:
        if path.suffix in (".jpg", ".png"):
            write_image(path.with_suffix(".JPG"), format="PNG")
            path.unlink()
        else:
            path.rename(path.with_suffix(path.suffix.upper()))
    assert read_boxes_by_stem(entry) == BOXES_BY_STEM


@pytest.mark.parametrize("prefix", ["set\\", ".\\set\\", "D:\\export\\images\\", "/home/someone/"])
def test_coco_file_names_from_another_machine_are_resolved(prefix, tmp_path):
    entry = write_coco(tmp_path)
    edit_json(entry, lambda c: [image.update(file_name=prefix + image["file_name"]) for image in c["images"]])
    assert read_boxes_by_stem(entry) == BOXES_BY_STEM


@pytest.mark.parametrize("mode", ["L", "P", "RGBA", "CMYK", "I;16", "F"])
def test_every_pixel_mode_is_accepted(mode, tmp_path):
    entry = write_yolo(tmp_path)
    (entry / "a.jpg").unlink()
    Image.new(mode, (WIDTH, HEIGHT)).save(entry / "a.tif")
    assert read_boxes_by_stem(entry) == BOXES_BY_STEM


@pytest.mark.parametrize("write", [write_coco, write_voc, write_yolo])
def test_boxes_are_in_the_frame_of_the_exif_rotated_image(write, tmp_path):
    entry = write(tmp_path)
    exif = Image.Exif()
    exif[0x0112] = 6
    write_image(next(tmp_path.rglob("a.jpg")), (HEIGHT, WIDTH), exif=exif)
    assert read_boxes_by_stem(entry) == BOXES_BY_STEM


@pytest.mark.parametrize("write", [write_coco, write_voc])
def test_labels_that_ignored_the_exif_rotation_are_refused(write, tmp_path):
    entry = write(tmp_path)
    exif = Image.Exif()
    exif[0x0112] = 6
    write_image(next(tmp_path.rglob("a.jpg")), exif=exif)
    with pytest.raises(DGODError, match=r"a.jpg is 64x128, but is annotated as 128x64.*EXIF"):
        read_boxes_by_stem(entry)
    assert read_boxes_by_stem(f"{entry}?size=image") == BOXES_BY_STEM


@pytest.mark.parametrize(
    ("write", "pattern", "old", "new", "message"),
    [
        (write_voc, "a.xml", "<xmax>40", "<xmax>4O", r"a.xml, <object> at line 4: .*'4O'"),
        (write_voc, "a.xml", "<xmax>40", "<xmax>nan", "not finite"),
        (write_voc, "a.xml", "<xmax>40</xmax>", "", "'xmax' is missing"),
        (write_voc, "a.xml", "<xmin>1<", "<xmin>90<", "negative width"),
        (write_voc, "a.xml", "<name>car", "<name>", "<name> is empty"),
        (write_voc, "a.xml", "</bndbox>", "</bndbox><bndbox/>", "more than one <bndbox>"),
        (write_voc, "a.xml", "</annotation>", "", "a.xml is not valid XML"),
        (write_voc, "train.txt", "b", "z", "line 2: there is no image for 'z'"),
        (write_yolo, "a.txt", "0 0.15625", "0 20", "line 1: coordinates are not fractions"),
        (write_yolo, "a.txt", "\n1 ", "\n2 ", "line 2: .*data.yaml has no name for class 2"),
        (write_yolo, "a.txt", ".", ",", "line 1: .*'0,15625'"),
        (write_kitti, "a.txt", " 1 2 3", "", "line 1: the class is followed by 11 numbers"),
        (write_dota, "a.txt", " car 0", "", "line 3: no single class name"),
        (
            write_coco,
            "set.json",
            '"image_id": 3',
            '"image_id": 9',
            r"annotations\[2\]: no image has the id 9",
        ),
        (write_coco, "set.json", '"category_id": 1', '"category_id": 0', "no category has the id 0"),
        (write_coco, "set.json", '"bbox": [', '"bbox": [1,', "5 numbers instead of 4"),
        (write_coco, "set.json", '"id": 2,\n   "file', '"id": 1,\n   "file', "the id 1 is used twice"),
        (write_coco, "set.json", '"categories"', '"classes"', 'no "categories" list'),
        (write_coco, "set.json", "c.jpg", "d.jpg", "d.jpg does not exist"),
        (write_coco, "set.json", "]", "],", "set.json is not valid JSON.*line"),
        (write_bdd, "det_val.json", '"x2"', '"right"', "frame 0: 'x2' is missing"),
        (write_cityscapes, "a_*.json", '"polygon"', '"outline"', "'polygon' is missing"),
    ],
)
def test_a_parse_error_reports_its_location(write, pattern, old, new, message, tmp_path):
    entry = write(tmp_path)
    (path,) = (path for path in tmp_path.rglob(pattern) if "calib" not in path.parts)
    write_text_file(path, path.read_text().replace(old, new))
    with pytest.raises(DGODError, match=message):
        read_boxes_by_stem(entry)


def test_placeholder_boxes_are_not_trained_on(tmp_path):
    entry = write_voc(tmp_path, {"a": [("dog", (0, 0, 1, 1))]})
    with pytest.raises(DGODError, match="placeholder"):
        read_boxes_by_stem(entry)
    assert len(load_unlabeled_records(build_dataset_config(UNLABELED=[entry]), entry)) == 1


def test_missing_files_require_the_missing_option(tmp_path):
    write_voc(tmp_path, BOXES_BY_STEM | {"d": []})
    (tmp_path / "Annotations/b.xml").unlink()
    (tmp_path / "JPEGImages/d.jpg").unlink()
    write_image(tmp_path / "JPEGImages/e.gif")
    with pytest.raises(DGODError, match=r"(?s)e.gif has an unsupported.*d.xml has no image.*b.jpg has no voc label"):
        read_boxes_by_stem(tmp_path)
    assert read_boxes_by_stem(f"{tmp_path}?missing=empty") == BOXES_BY_STEM
    assert list(read_boxes_by_stem(f"{tmp_path}?missing=skip")) == ["a", "c"]


def test_one_label_file_for_two_images_is_refused(tmp_path):
    write_voc(tmp_path)
    write_image(tmp_path / "JPEGImages/a.png")
    with pytest.raises(DGODError, match=r"a\.xml may label"):
        read_boxes_by_stem(tmp_path)


@pytest.mark.parametrize("write", WRITERS)
def test_nothing_is_written_in_the_data_directory(write, tmp_path, monkeypatch):
    entry = write(tmp_path)
    paths = [tmp_path, *tmp_path.rglob("*")]
    for path in paths:
        path.chmod(0o555)
        os.utime(path, (0, 0))  # root bypasses permissions, but any write updates the mtime
    monkeypatch.chdir(tmp_path)
    assert read_boxes_by_stem(entry) == BOXES_BY_STEM
    main(["inspect", str(entry)])
    assert {path.stat().st_mtime for path in paths} == {0}
    for path in paths:
        path.chmod(0o755)


def test_xml_entities_are_not_expanded(tmp_path):
    entry = write_voc(tmp_path)
    secret = write_text_file(tmp_path / "secret.dat", "hunter2")
    nested_entities = "".join(f'<!ENTITY e{i + 1} "{f"&e{i};" * 10}">' for i in range(9))
    for entities, name in [
        ('<!ENTITY e "car">', "&e;"),
        (f'<!ENTITY e SYSTEM "{secret.as_uri()}">', "&e;"),
        (f'<!ENTITY e0 "ha">{nested_entities}', "&e9;"),
    ]:
        write_text_file(
            tmp_path / "Annotations/a.xml", f"<!DOCTYPE a [{entities}]>{format_voc_xml([(name, (1, 1, 9, 9))])}"
        )
        with pytest.raises(DGODError, match=r"(?i)a\.xml .*entit") as caught:
            read_boxes_by_stem(entry)
        assert "hunter2" not in str(caught.value)


def test_size_and_depth_limits_reject_quickly(tmp_path):
    voc, coco = write_voc(tmp_path / "voc"), write_coco(tmp_path / "coco")
    label = tmp_path / "voc/Annotations/a.xml"

    def assert_rejected_quickly(entry, message):
        start = time.process_time()
        with pytest.raises(DGODError, match=message):
            read_boxes_by_stem(entry)
        assert time.process_time() - start < 1

    write_text_file(label, "<annotation>" + "<a>" * 300 + "</a>" * 300 + "</annotation>")
    assert_rejected_quickly(voc, "depth")
    os.truncate(label, parsing.MAX_LABEL_BYTES + 1)
    assert_rejected_quickly(voc, "limit of 64 MiB")
    write_text_file(coco, "[" * 200_000)
    assert_rejected_quickly(coco, "nested too deeply")
    os.truncate(coco, parsing.MAX_DATASET_BYTES + 1)
    assert_rejected_quickly(coco, "limit of 4,096 MiB")


def test_thousands_of_boxes_in_one_image(tmp_path):
    starts = np.random.default_rng(0).integers(0, 50, (5000, 2)).tolist()
    boxes_by_stem = {"a": [("ship", (x, y, x + 9, y + 9)) for x, y in starts]}
    assert read_boxes_by_stem(write_dota(tmp_path, boxes_by_stem)) == boxes_by_stem
