import base64
import io
import os
import resource
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as mask_utils

from dgod_d2.data.catalog import labelled_records
from dgod_d2.data.datasets.reading import read_dataset
from dgod_d2.data.datasets.validation import raise_on_errors
from dgod_d2.data.entry import FORMATS, Entry
from dgod_d2.data.formats import parsing
from dgod_d2.errors import DGODError
from support import dataset_writers as writers
from support.dataset_writers import (
    BOXES_BY_STEM,
    HEIGHT,
    WIDTH,
    edit_json,
    format_cvat_box,
    format_cvat_image,
    make_label_studio_annotation,
    make_label_studio_region,
    read_boxes_by_stem,
    write_image,
    write_json_file,
    write_text_file,
)

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")  # in pycocotools
PATCH = np.array([[0, 0, 0], [0, 1, 1], [0, 1, 0]], bool)


def load_dataset(entry, labeled=True):
    dataset = read_dataset(Entry.parse(str(entry)), labeled)
    raise_on_errors(str(entry), dataset)
    return dataset


def list_boxes(entry):
    boxes = load_dataset(entry).samples[0].boxes
    return [(box.name, *(round(value, 3) for value in box.xyxy), box.iscrowd) for box in boxes]


def list_stems(entry, labeled=True):
    return [Path(sample.file_name).stem for sample in load_dataset(entry, labeled).samples]


def write_labelme_shapes(root, *shapes):
    write_image(root / "a.jpg")
    write_text_file(root / "a.json", writers.format_labelme_json([{"label": "car"} | shape for shape in shapes]))
    return root


def write_cvat_elements(root, elements):
    return write_text_file(root / "annotations.xml", f"<annotations>{elements}</annotations>")


def write_cvat_shapes(root, shapes):
    write_image(root / "images/a.jpg")
    return write_cvat_elements(root, format_cvat_image("a.jpg", shapes))


def write_label_studio_regions(root, *regions):
    write_image(root / "a.jpg")
    task = {"data": {"image": "a.jpg"}, "annotations": [make_label_studio_annotation(regions)]}
    return write_json_file(root / "project.json", [task])


def encode_png(mask):
    stream = io.BytesIO()
    Image.fromarray(mask.astype(np.uint8)).save(stream, "PNG")
    return base64.b64encode(stream.getvalue()).decode()


def test_one_dataset_gives_identical_records_in_every_format(tmp_path):
    ships = {stem: [("ship", box) for _, box in boxes] for stem, boxes in BOXES_BY_STEM.items()}
    records_by_writer, formats = {}, {"images"}
    for write in [*writers.WRITERS, writers.write_hrsc]:
        entry = write(tmp_path / write.__name__, ships)
        formats.add(load_dataset(entry).format)
        records_by_writer[write.__name__] = [
            # The directory, the suffix and the id of an image, and the polygon of a box, are specific to a format.
            (
                Path(record["file_name"]).stem.removesuffix("_leftImg8bit"),
                record["height"],
                record["width"],
                [
                    ([round(value, 6) for value in box["bbox"]], box["bbox_mode"], box["category_id"], box["iscrowd"])
                    for box in record["annotations"]
                ],
            )
            for record in labelled_records(writers.build_dataset_config(TRAIN=[entry]), entry)
        ]
    assert formats == set(FORMATS)
    assert [len(record[-1]) for record in records_by_writer["write_coco"]] == [2, 0, 1]
    assert records_by_writer == dict.fromkeys(records_by_writer, records_by_writer["write_coco"])


@pytest.mark.parametrize("write", writers.TOOL_WRITERS)
def test_the_root_directory_of_an_export_is_read_without_problems(write, tmp_path):
    format_name = load_dataset(write(tmp_path)).format
    for entry in (tmp_path, f"{tmp_path}?format={format_name}"):
        assert read_boxes_by_stem(entry) == BOXES_BY_STEM
        assert load_dataset(entry).problems == []


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ({"shape_type": "rectangle", "points": [[30, 5], [10, 20]]}, (10, 5, 30, 20)),
        ({"shape_type": "rectangle", "points": [[10, 5], [30, 5], [30, 20], [10, 20]]}, (10, 5, 30, 20)),
        ({"points": [[10, 5], [30, 9], [12, 20]]}, (10, 5, 30, 20)),
        ({"shape_type": "circle", "points": [[20, 20], [23, 24]]}, (15, 15, 25, 25)),
        ({"shape_type": "oriented_rectangle", "points": [[20, 5], [30, 15], [25, 20], [15, 10]]}, (15, 5, 30, 20)),
        ({"shape_type": "rotation", "direction": 0.8, "points": [[9, 5], [14, 9], [9, 14], [4, 9]]}, (4, 5, 14, 14)),
        ({"shape_type": "mask", "points": [[10, 20], [12, 22]], "mask": encode_png(PATCH)}, (11, 21, 13, 23)),
    ],
)
def test_labelme_shapes(shape, expected, tmp_path):
    point = {"shape_type": "point", "points": [[1, 1]]}
    assert list_boxes(write_labelme_shapes(tmp_path, shape, point)) == [("car", *expected, False)]


def test_labelme_groups_and_ignore_regions(tmp_path):
    left, right = [[0, 0], [9, 0], [9, 9]], [[20, 0], [29, 0], [29, 19]]
    parts = [{"points": points, "group_id": 0} for points in (left, right)]
    rectangles = [{"points": points, "group_id": 1, "shape_type": "rectangle"} for points in (left, right)]
    assert list_boxes(write_labelme_shapes(tmp_path, *parts, *rectangles, {"label": "__ignore__", "points": left})) == [
        ("car", 0, 0, 29, 19, False),
        ("car", 0, 0, 9, 9, False),
        ("car", 20, 0, 29, 19, False),
        (None, 0, 0, 9, 9, True),
    ]


def test_labelme_files_are_paired_and_checked_as_other_label_files(tmp_path):
    for split in ("train", "val"):
        writers.write_labelme(tmp_path / split)
    with pytest.raises(DGODError, match="several splits"):
        load_dataset(tmp_path)
    assert [len(sample.boxes) for sample in load_dataset(f"{tmp_path}?split=all").samples] == [2, 0, 1] * 2
    with pytest.raises(DGODError, match="labelme file of one image"):
        load_dataset(tmp_path / "val/a.json")
    (tmp_path / "val/a.json").unlink()
    with pytest.raises(DGODError, match=r"a\.jpg has no labelme label file"):
        load_dataset(tmp_path / "val")


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        (format_cvat_box((10, 20, 50, 30), 'label="car" rotation="90.00"'), (25, 5, 35, 45)),
        ('<polygon label="car" points="10.00,5.00;30.00,9.00;12.00,20.00"/>', (10, 5, 30, 20)),
        ('<ellipse label="car" cx="30" cy="30" rx="7" ry="1" rotation="45"/>', (25, 25, 35, 35)),
        ('<mask label="car" rle="4, 2, 1, 1, 1" left="10" top="20" width="3" height="3"/>', (11, 21, 13, 23)),
    ],
)
def test_cvat_shapes(shapes, expected, tmp_path):
    entry = write_cvat_shapes(tmp_path, shapes + '<tag label="day"/><polyline label="lane" points="0,0;9,9"/>')
    assert list_boxes(entry) == [("car", *expected, False)]


def test_grouped_cvat_masks_are_one_object_and_are_clipped_to_the_image(tmp_path):
    mask = '<mask label="car" group_id="1" rle="4, 2, 1, 1, 1" left="{}" top="{}" width="3" height="3"/>'
    entry = write_cvat_shapes(tmp_path, mask.format(10, 20) + mask.format(WIDTH - 2, HEIGHT - 3))
    (box,) = load_dataset(entry).samples[0].boxes
    expected = np.zeros((HEIGHT, WIDTH), bool)
    expected[20:23, 10:13], expected[-3:, -2:] = PATCH, PATCH[:, :2]
    assert box.xyxy == (11, 21, WIDTH, HEIGHT)
    assert np.array_equal(mask_utils.decode(box.extras["segmentation"]), expected)


def test_cvat_tracks_label_the_exported_frames(tmp_path):
    for frame in (10, 12, 14, 18):  # frame 16 was deleted
        write_image(tmp_path / f"images/frame_{frame:06}.PNG")
    meta = "<meta><task><mode>{}</mode><start_frame>10</start_frame><stop_frame>18</stop_frame>"
    meta += "<frame_filter>step=2</frame_filter></task></meta>"
    boxes = (format_cvat_box((n, 1, 30, 9), f'frame="{n}" outside="{int(n == 14)}"') for n in (10, 12, 14))
    track = f'<track id="0" label="car">{"".join(boxes)}</track>'
    entry = write_cvat_elements(tmp_path, meta.format("interpolation") + track)
    expected = {f"frame_{n:06}": [("car", (n, 1, 30, 9))] if n < 14 else [] for n in (10, 12, 14, 18)}
    assert read_boxes_by_stem(entry) == expected
    assert list_stems(entry, labeled=False) == list(expected)
    (tmp_path / "images/frame_000012.PNG").unlink()
    with pytest.raises(DGODError, match="frame_000012 does not exist"):
        load_dataset(entry)
    with pytest.raises(DGODError, match="CVAT for images"):
        load_dataset(write_cvat_elements(tmp_path, meta.format("annotation") + track))


def test_the_subsets_of_a_cvat_project_are_not_merged(tmp_path):
    images = ""
    for subset, x1 in (("Train", 20), ("Validation", 30)):
        write_image(tmp_path / f"images/{subset}/a.jpg")
        images += format_cvat_image("a.jpg", format_cvat_box((1, 1, x1, 9), 'label="car"'), f'subset="{subset}"')
    for entry in (write_cvat_elements(tmp_path, images), tmp_path):
        with pytest.raises(DGODError, match="subsets Train, Validation"):
            load_dataset(entry)
        assert list_boxes(f"{entry}?split=val") == [("car", 1, 1, 30, 9, False)]
        (sample,) = load_dataset(f"{entry}?split=val", labeled=False).samples
        assert sample.file_name == str(tmp_path / "images/Validation/a.jpg")
        assert len({sample.image_id for sample in load_dataset(f"{entry}?split=all").samples}) == 2


@pytest.mark.parametrize(
    ("region", "expected"),
    [
        ({"x": 50, "y": 25, "width": 25, "height": 12.5, "rotation": 90}, (56, 16, 64, 48)),
        ({"x": 50, "y": 50, "radiusX": 12.5, "radiusY": 12.5, "rotation": 90}, (56, 16, 72, 48)),
        ({"points": [[25, 25], [50, 30], [30, 50]]}, (32, 16, 64, 32)),
    ],
)
def test_label_studio_regions(region, expected, tmp_path):
    keypoint = {"x": 5, "y": 5, "width": 0.3, "keypointlabels": ["nose"]}
    regions = region, region | {"labels": ["car"]}, region | {"choices": ["red"]}, keypoint, {"choices": ["day"]}
    assert list_boxes(write_label_studio_regions(tmp_path, *regions)) == [("car", *expected, False)]


def test_label_studio_reads_one_submitted_annotation_per_image(tmp_path):
    def annotate(name, day, **fields):
        region = make_label_studio_region(name, (0, 0, 32, 32))
        return make_label_studio_annotation([region], updated_at=f"2025-01-0{day}T00:00:00Z", **fields)

    fields_by_stem = {
        "latest": {"annotations": [annotate("new", 2), annotate("old", 1), annotate("no", 3, was_cancelled=True)]},
        "truth": {"annotations": [annotate("truth", 1, ground_truth=True), annotate("new", 2)]},
        "cancelled": {"annotations": [annotate("no", 1, was_cancelled=True)]},
        "predicted": {"annotations": [], "predictions": [annotate("no", 1)], "drafts": [annotate("no", 1)]},
    }
    tasks = [{"data": {"img": write_image(tmp_path / f"{stem}.jpg").name}} | f for stem, f in fields_by_stem.items()]
    entry = write_json_file(tmp_path / "project.json", tasks)
    assert read_boxes_by_stem(entry) == {"latest": [("new", (0, 0, 32, 32))], "truth": [("truth", (0, 0, 32, 32))]}
    assert list_stems(entry, labeled=False) == list_stems(f"{entry}?missing=empty") == list(fields_by_stem)


def test_label_studio_uploads_resolve_to_the_stored_or_the_original_file(tmp_path):
    entry = writers.write_label_studio_min(tmp_path, {"my car (1)": BOXES_BY_STEM["a"], "b": []})
    (tmp_path / "b.jpg").rename(tmp_path / "00000002-b.jpg")
    assert list_stems(entry) == ["my car (1)", "00000002-b"]
    edit_json(entry, lambda tasks: tasks.append(tasks[0] | {"image": "/data/upload/1/ffffffff-my_car_1.jpg"}))
    with pytest.raises(DGODError, match=r"ffffffff-my_car_1\.jpg does not exist"):
        load_dataset(entry)


def test_images_beside_a_label_studio_export_take_precedence(tmp_path):
    write_image(tmp_path / "other/a.jpg", quality=5)
    entry = write_label_studio_regions(tmp_path / "label_studio", make_label_studio_region("car", (0, 0, 9, 9)))
    assert load_dataset(entry).samples[0].file_name == str(tmp_path / "label_studio/a.jpg")


def test_label_studio_brush_masks_do_not_become_background(tmp_path):
    with pytest.raises(DGODError, match="brush masks"):
        load_dataset(write_label_studio_regions(tmp_path, {"format": "rle", "rle": [0], "brushlabels": ["car"]}))


def test_createml_has_two_spellings_of_its_keys(tmp_path):
    entry = writers.write_createml(tmp_path)
    entry.write_text(entry.read_text().replace('"image"', '"imagefilename"').replace('"annotations"', '"annotation"'))
    assert read_boxes_by_stem(entry) == BOXES_BY_STEM


def test_bdd100k_filters_apply_to_files_per_image(tmp_path):
    for entry in (writers.write_bdd_per_image(tmp_path), tmp_path / "images/100k/val"):
        assert list_stems(f"{entry}?timeofday=daytime") == list_stems(f"{entry}?timeofday=daytime", False) == ["a", "c"]
        with pytest.raises(DGODError, match="it has daytime, night"):
            load_dataset(f"{entry}?timeofday=dusk")


@contextmanager
def limit_added_memory(byte_count):
    limits = resource.getrlimit(resource.RLIMIT_AS)
    address_space_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (address_space_bytes + byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


def assert_refused_quickly(entry, message):
    if not Path("/proc/self/statm").exists():
        pytest.skip("the memory limit needs Linux")
    start = time.process_time()
    with limit_added_memory(48 << 20), pytest.raises(DGODError, match=message):
        load_dataset(entry)
    assert time.process_time() - start < 1


@pytest.mark.parametrize("write", writers.TOOL_WRITERS)
def test_size_and_nesting_limits(write, tmp_path):
    entry = write(tmp_path)
    path, limit = (entry / "a.json", parsing.MAX_LABEL_BYTES) if entry.is_dir() else (entry, parsing.MAX_DATASET_BYTES)
    path.write_text("<annotations>" + "<a>" * 500_000 if path.suffix == ".xml" else "[" * 2_000_000)
    assert_refused_quickly(entry, "Excessive depth|nested too deeply")
    os.truncate(path, limit + 1)
    assert_refused_quickly(entry, f"limit of {limit >> 20:,} MiB")


def test_limits_of_masks_frames_and_entities(tmp_path):
    mask = f'<mask label="car" rle="0, {10**10}" left="0" top="0" width="100000" height="100000"/>'
    assert_refused_quickly(write_cvat_shapes(tmp_path, mask), "limit of 268,435,456 pixels")
    entry = write_cvat_elements(tmp_path, f"<meta><task><stop_frame>{10**12}</stop_frame></task></meta>")
    assert_refused_quickly(entry, "limit of 1,000,000")
    entry.write_text('<!DOCTYPE a [<!ENTITY e "a.jpg">]><annotations><image name="&e;"/></annotations>')
    assert_refused_quickly(entry, "declares XML entities")
