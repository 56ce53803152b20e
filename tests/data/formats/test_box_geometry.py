"""Fields and columns that change the position or the meaning of a box. Images are 128 x 64."""

import json

import numpy as np
import pytest
from detectron2.data import detection_utils
from pycocotools import mask as mask_utils

from dgod_d2.data.formats import cityscapes
from dgod_d2.errors import DGODError
from support.dataset_writers import (
    HEIGHT,
    WIDTH,
    edit_json,
    format_tags,
    format_voc_xml,
    read_first_annotations,
    write_bdd,
    write_coco,
    write_dota,
    write_image,
    write_kitti,
    write_text_file,
    write_voc,
)

BOX = (20, 25, 80, 35)
SCENES = {"a": [("ship", BOX)]}
ROTATED_90 = (45, 0, 55, 60)
ROTATED_30 = (21.52, 10.67, 78.48, 49.33)  # half sizes: 30 cos + 5 sin, 30 sin + 5 cos
YOLO_BOX = (48, 24, 80, 40)
YOLO_ROW = "0 0.5 0.5 0.25 0.25"
YOLO_OBB = "0 0.5 0.375 0.625 0.5 0.5 0.625 0.375 0.5"


def read_boxes(entry):
    return [tuple(round(value, 2) for value in annotation["bbox"]) for annotation in read_first_annotations(entry)]


def write_coco_fields(root, **fields):
    entry = write_coco(root, SCENES)
    edit_json(entry, lambda content: content["annotations"][0].update(fields))
    return entry


def write_voc_fields(root, extra):
    entry = write_voc(root, SCENES)
    write_text_file(root / "Annotations/a.xml", format_voc_xml(SCENES["a"], extra))
    return entry


def write_voc_object(root, **fields):
    write_image(root / "a.jpg")
    return write_text_file(
        root / "a.xml", format_tags(annotation=format_tags(object=format_tags(name="ship", **fields)))
    ).parent


def write_yolo_rows(root, *rows):
    write_image(root / "images/train/a.jpg")
    write_text_file(root / "labels/train/a.txt", "\n".join(rows))
    return root / "images/train"


def format_cvat_attribute(name, value):
    return format_tags(attributes=format_tags(attribute=format_tags(name=name, value=value)))


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"attributes": {"rotation": 0.0}}, BOX),
        ({"attributes": {"rotation": ""}}, BOX),
        ({"angle": "front"}, BOX),
        ({"attributes": {"rotation": "90"}}, ROTATED_90),
        ({"attributes": {"rotation": 90.0}, "segmentation": []}, ROTATED_90),
        ({"attributes": {"rotation": 30}}, ROTATED_30),
        ({"attributes": {"rotation": 90}, "segmentation": [[20, 25, 80, 25, 80, 35, 20, 35]]}, ROTATED_90),
        ({"attributes": {"rotation": 90}, "segmentation": [[20, 30, 50, 25, 80, 30, 50, 35]]}, BOX),
        ({"bbox": BOX, "bbox_mode": 0}, BOX),
        ({"bbox": BOX, "bbox_mode": 0.0}, BOX),
        ({"bbox_mode": "BoxMode.XYWH_ABS"}, BOX),
        ({"bbox": [0.375, 0.375, 0.25, 0.25], "bbox_mode": 3}, YOLO_BOX),
        ({"bbox": [50, 30, 60, 10, 30], "bbox_mode": 4}, ROTATED_30),
        ({"bbox": [50, 30, 60, 10, 1.57], "segmentation": [[45, 0, 55, 0, 55, 60, 45, 60]]}, ROTATED_90),
    ],
)
def test_coco_geometry(fields, expected, tmp_path):
    assert read_boxes(write_coco_fields(tmp_path, **fields)) == [expected]


def test_cvat_rotates_clockwise_and_detectron2_counterclockwise(tmp_path):
    cvat_entry = write_coco_fields(tmp_path / "cvat", attributes={"rotation": 30})
    detectron2_entry = write_coco_fields(tmp_path / "detectron2", bbox=[50, 30, 60, 10, -30])
    info = {"description": "Automatically generated COCO json file for Detectron2."}
    edit_json(detectron2_entry, lambda content: content.update(info=info))
    for entry in (cvat_entry, detectron2_entry):
        (polygon,) = read_first_annotations(entry)[0]["segmentation"]
        assert polygon[2:4] == pytest.approx([78.48, 40.67], abs=0.01)  # the top right corner moves down


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"bbox": [50, 30, 60, 10, 0.5]}, "conventions for rotated boxes differ"),
        ({"attributes": {"rotation": "left"}}, "rotation is 'left', not a number"),
        ({"attributes": {"rotation": "30,5"}}, "rotation is '30,5', not a number"),
        ({"angle": "30deg"}, "angle is '30deg', not a number"),
        ({"angle": 0.5}, "angle 0.5, whose unit"),
        ({"bbox_mode": "cxcywh"}, "bbox_mode 'cxcywh' is not one of"),
        ({"bbox": [0.5, 0.5, 0.25, 0.25]}, "normalized, not in pixels"),
    ],
)
def test_ambiguous_coco_geometry_raises(fields, message, tmp_path):
    with pytest.raises(DGODError, match=message):
        read_first_annotations(write_coco_fields(tmp_path, **fields))


def test_coco_file_of_xyxy_boxes_raises(tmp_path):
    entry = write_coco(tmp_path, {"a": [("ship", (x, 30, x + x + 20, 80)) for x in (10, 50, 90)]})
    with pytest.raises(DGODError, match="3 of 3 boxes exceed their image as XYWH"):
        read_first_annotations(entry)


def test_uncompressed_rle_is_decoded_by_detectron2(tmp_path):
    rle = {"size": [HEIGHT, WIDTH], "counts": [HEIGHT + 2, 3, HEIGHT * WIDTH - HEIGHT - 5]}
    (annotation,) = read_first_annotations(write_coco_fields(tmp_path, segmentation=rle))
    assert np.argwhere(mask_utils.decode(annotation["segmentation"])).tolist() == [[2, 1], [3, 1], [4, 1]]
    assert detection_utils.annotations_to_instances([annotation], (HEIGHT, WIDTH), "bitmask").gt_masks.tensor.sum() == 3


@pytest.mark.parametrize("key", ["ignore", "isGroupOf", "IsGroupOf", "is_crowd", "difficult"])
@pytest.mark.parametrize("value", [0, 1])
def test_ignore_flags(key, value, tmp_path):
    entries = [
        write_coco_fields(tmp_path / "coco", **{key: value}),
        write_coco_fields(tmp_path / "cvat_coco", attributes={key: bool(value)}),
        write_voc_fields(tmp_path / "voc", format_tags(**{key: value})),
        write_voc_fields(tmp_path / "cvat_voc", format_cvat_attribute(key, bool(value))),
    ]
    assert [read_first_annotations(entry)[0]["iscrowd"] for entry in entries] == [value] * 4


@pytest.mark.parametrize(("degrees", "expected"), [(0.0, BOX), (90.0, ROTATED_90), (330.0, ROTATED_30)])
def test_cvat_rotation_in_voc_and_bdd100k(degrees, expected, tmp_path):
    assert read_boxes(write_voc_fields(tmp_path / "voc", format_cvat_attribute("rotation", degrees))) == [expected]
    entry = write_bdd(tmp_path / "bdd", SCENES)
    edit_json(entry, lambda frames: frames[0]["labels"][0].update(attributes={"rotation": degrees}))
    assert read_boxes(entry) == [expected]


def test_dior_corners(tmp_path):
    corners = format_tags(x_left_top=30, y_left_top=30, x_right_top=40, y_right_top=40)
    corners += format_tags(x_right_bottom=30, y_right_bottom=50, x_left_bottom=20, y_left_bottom=40)
    assert read_boxes(write_voc_object(tmp_path, robndbox=corners, angle=45)) == [(20, 30, 40, 50)]


def test_voc_angle_of_unknown_convention_raises(tmp_path):
    with pytest.raises(DGODError, match="angle 30, whose unit"):
        read_first_annotations(write_voc_fields(tmp_path / "upright", format_tags(angle=30)))
    with pytest.raises(DGODError, match="takes radians"):
        read_first_annotations(
            write_voc_object(tmp_path / "rotated", robndbox=format_tags(cx=50, cy=30, w=60, h=10, angle=30))
        )


def test_normalized_corners_are_scaled(tmp_path):
    boxes_by_stem = {"a": [("ship", (0.375, 0.375, 0.625, 0.625))]}
    corners = format_tags(xmin=0.375, ymin=0.375, xmax=0.625, ymax=0.625)
    assert read_boxes(write_voc_object(tmp_path / "voc", bndbox=corners, difficult=1)) == [YOLO_BOX]
    assert read_boxes(write_kitti(tmp_path / "kitti", boxes_by_stem)) == [YOLO_BOX]
    assert read_boxes(write_dota(tmp_path / "dota", boxes_by_stem)) == [YOLO_BOX]


def test_normalized_boxes_keep_their_extras(tmp_path):
    corners = format_tags(xmin=0.375, ymin=0.375, xmax=0.625, ymax=0.625)
    (voc_annotation,) = read_first_annotations(write_voc_object(tmp_path / "voc", bndbox=corners, difficult=1))
    entry = write_dota(tmp_path / "dota", SCENES)
    write_text_file(entry / "labelTxt/a.txt", "0.25 0.5 0.5 0.5 0.5 0.75 0.25 0.75 ship 1")
    (dota_annotation,) = read_first_annotations(entry)
    assert voc_annotation["difficult"] == dota_annotation["difficult"] == 1
    assert dota_annotation["segmentation"] == [[32, 32, 64, 32, 64, 48, 32, 48]]


def test_bdd100k_size_is_compared_with_the_image(tmp_path):
    entry = write_bdd(tmp_path, SCENES)
    edit_json(entry, lambda frames: frames[0].update(size={"width": 1280, "height": 720}))
    with pytest.raises(DGODError, match="annotated as 1280x720"):
        read_first_annotations(entry)


def test_dota_confidence_is_not_a_difficulty(tmp_path):
    rows = [f"10 0 20 10 10 20 0 10 ship {value}" for value in (0, 1, 2, 0.93)]
    write_text_file(write_dota(tmp_path, SCENES) / "labelTxt/a.txt", "\n".join(rows))
    assert [annotation["iscrowd"] for annotation in read_first_annotations(tmp_path)] == [0, 1, 1, 0]


def test_kitti_tracking_rows(tmp_path):
    entry, row = write_kitti(tmp_path, SCENES), "Car 0 0 -1.5 20 25 80 35 1 2 3 4 5 6 -1.5\n"
    write_text_file(entry / "label_2/a.txt", f"7 3 {row}7 4 {row}")
    assert read_boxes(entry) == [BOX, BOX]
    write_text_file(entry / "label_2/a.txt", f"7 3 {row}8 3 {row}")
    with pytest.raises(DGODError, match=r"line 2: .*several frames"):
        read_first_annotations(entry)


@pytest.mark.parametrize("geometry", [YOLO_ROW, YOLO_OBB, f"{YOLO_ROW} 0.45 0.45 2 0 0 0 0.55 0.5 1"])
@pytest.mark.parametrize("columns", [("", ""), ("0.93", "0.4"), ("1", "27"), ("0.93 1", "0.4 27"), ("0.93 1", "0.4")])
def test_yolo_confidences_and_track_ids(geometry, columns, tmp_path):
    entry = write_yolo_rows(tmp_path, *(f"{geometry} {suffix}" for suffix in columns))
    assert read_boxes(entry) == [YOLO_BOX] * 2


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([f"{YOLO_ROW} 0.93 1"], YOLO_BOX),
        ([f"{YOLO_ROW} 0.75 1", YOLO_OBB], (32, 16, 96, 64)),
        (["0 0.25 0.5 0.75 0.5 0.75 1 0.25 1"], (32, 32, 96, 64)),
        ([f"{YOLO_OBB} 0.93 1"] * 3, YOLO_BOX),
        ([f"{YOLO_OBB} 0.93 1.0", f"{YOLO_OBB} 0.93 2.0"], YOLO_BOX),
        ([f"{YOLO_ROW} 0.93 0", f"{YOLO_ROW} 0.93 1"], YOLO_BOX),
    ],
)
def test_yolo_row_that_ends_with_0_or_1(rows, expected, tmp_path):
    assert read_boxes(write_yolo_rows(tmp_path, *rows))[0] == expected


def test_yolo_keypoints_without_visibility_need_a_dataset_yaml(tmp_path):
    entry = write_yolo_rows(tmp_path, f"{YOLO_ROW} 0.45 0.45 0.55 0.5")
    write_text_file(tmp_path / "labels/train/classes.txt", "tiger\n")
    write_text_file(tmp_path / "args.yaml", "epochs: 3\n")
    with pytest.raises(DGODError, match="both as polygons and as boxes with keypoints"):
        read_first_annotations(entry)
    write_text_file(tmp_path / "tiger-pose.yaml", "kpt_shape: [2, 2]\nnames: [tiger]\n")
    assert read_boxes(f"{entry}?format=yolo") == [YOLO_BOX]
    write_text_file(tmp_path / "data.yaml", "names: [tiger]\n")
    assert read_boxes(f"{entry}?names=../../data.yaml") == [(32, 16, 70.4, 32)]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([f"{YOLO_ROW} -0.7"], "neither a confidence nor a track id"),
        ([f"{YOLO_ROW} 33.5"], "neither a confidence nor a track id"),
        ([f"{YOLO_ROW} 91", "0 0.2 0.2 0.1 0.1 91"], "repeats within one image"),
        (["0 0.1 0.1 0.9 0.1 0.9 0.9", "0 0.1 0.1 0.9 0.1 0.9 0.9 0.1"], "followed by 7 numbers"),
        ([f"{YOLO_OBB} 0.93 1"], "both as a vertex and as a confidence"),
    ],
)
def test_ambiguous_yolo_rows_raise(rows, message, tmp_path):
    with pytest.raises(DGODError, match=message):
        read_first_annotations(write_yolo_rows(tmp_path, *rows))


def write_yolo_last_columns(root, values_by_file):
    for index, values in enumerate(values_by_file):
        write_image(root / f"images/{index}.jpg")
        write_text_file(root / f"labels/{index}.txt", "".join(f"{YOLO_ROW} {value}\n" for value in values))
    return root


@pytest.mark.parametrize(
    "values_by_file",
    [
        pytest.param([[0.785398]], id="pi_over_4"),
        pytest.param([[0.5236], [0.2618]], id="round_angles_in_radians"),
        pytest.param([[0.31], [0]], id="zero_among_fractions"),
        pytest.param([[0.4, 0.07, 0.9]], id="unsorted_without_a_threshold"),
        pytest.param([[0.4], [1.3]], id="radians_above_1"),
        pytest.param([[30, 45], [90]], id="round_degrees"),
        pytest.param([[37, 112], [8], [171, 64], [23]], id="degrees_that_never_recur"),
    ],
)
def test_yolo_angle_column_raises_unless_ignored(values_by_file, tmp_path):
    entry = write_yolo_last_columns(tmp_path, values_by_file)
    with pytest.raises(DGODError, match=r"If it is an angle.*\?last_column=ignore"):
        read_first_annotations(entry)
    assert read_boxes(f"{entry}?last_column=ignore") == [YOLO_BOX] * len(values_by_file[0])


@pytest.mark.parametrize(
    "values_by_file",
    [
        pytest.param([[0.912345, 0.4, 0.00123], [0.5]], id="descending_confidences"),
        pytest.param([[0.00123, 0.4, 0.912345], [0.5]], id="ascending_confidences_of_yolov5"),
        pytest.param([[0.6, 0.31, 0.9]], id="unsorted_above_a_threshold"),
        pytest.param([[1, 2], [2, 1, 5], [5], [5, 9]], id="recurring_track_ids"),
        pytest.param([[3], [17, 12], [41], [96]], id="track_ids_of_subsampled_frames"),
        pytest.param([[0.9, 0.1], [1, 2], [2]], id="confidences_before_the_first_track"),
    ],
)
def test_yolo_confidence_and_track_id_columns_are_accepted(values_by_file, tmp_path):
    assert read_boxes(write_yolo_last_columns(tmp_path, values_by_file)) == [YOLO_BOX] * len(values_by_file[0])


def test_conflicting_yolo_name_files_raise(tmp_path):
    entry = write_yolo_rows(tmp_path, YOLO_ROW)
    write_text_file(tmp_path / "data.yaml", "names: [car, bus]\n")
    write_text_file(tmp_path / "classes.txt", "bus\ncar\n")
    with pytest.raises(DGODError, match="list different classes"):
        read_first_annotations(entry)


def make_rectangle(label, x0, y0, x1, y1, **fields):
    """The arguments are inclusive pixel indices."""
    return {"label": label, "polygon": [[x0, y0], [x1, y0], [x1, y1], [x0, y1]], **fields}


def write_cityscapes_objects(root, objects):
    write_image(root / "a_leftImg8bit.png")
    content = {"imgHeight": HEIGHT, "imgWidth": WIDTH, "objects": objects}
    return write_text_file(root / "a_gtFine_polygons.json", json.dumps(content)).parent


@pytest.mark.parametrize(
    ("occluder", "expected"),
    [
        (make_rectangle("building", 30, 0, 60, 60), [(10, 10, 30, 30)]),
        (make_rectangle("polegroup", 0, 0, 14, 60), [(15, 10, 50, 30)]),
        (make_rectangle("trailer", 0, 25, 60, 60), [(10, 10, 50, 25)]),
        (make_rectangle("person", 40, 5, 59, 39), [(10, 10, 40, 30), (40, 5, 60, 40)]),
        (make_rectangle("bus", 10, 10, 49, 39), [(10, 10, 50, 40)]),
        (make_rectangle("pole", 20, 0, 22, 60), [(10, 10, 50, 30)]),
        (make_rectangle("license plate", 30, 0, 60, 60), [(10, 10, 50, 30)]),
        (make_rectangle("building", 30, 0, 60, 60, deleted=1), [(10, 10, 50, 30)]),
        ({"label": "wall", "polygon": [[0, 0], [50, 0], [0, 50]]}, [(22, 10, 50, 30)]),
    ],
)
def test_cityscapes_box_encloses_the_visible_pixels(occluder, expected, tmp_path):
    objects = [make_rectangle("road", 0, 0, 127, 63), make_rectangle("car", 10, 10, 49, 29), occluder]
    assert read_boxes(write_cityscapes_objects(tmp_path, objects)) == expected


def test_cityscapes_segmentation_has_a_polygon_for_each_visible_region(tmp_path):
    objects = [make_rectangle("car", 10, 10, 49, 29), make_rectangle("pole", 20, 0, 22, 60)]
    (annotation,) = read_first_annotations(write_cityscapes_objects(tmp_path, objects))
    x_ranges = sorted((min(polygon[::2]), max(polygon[::2])) for polygon in annotation["segmentation"])
    assert x_ranges == [(10.5, 19.5), (23.5, 49.5)]


def test_cityscapes_polygon_extent_is_limited(tmp_path):
    objects = [make_rectangle("car", 10, 10, 49, 29), make_rectangle("pole", 20, 0, 1e9, 1e9)]
    with pytest.raises(DGODError, match="more than the limit"):
        read_first_annotations(write_cityscapes_objects(tmp_path, objects))


def test_cityscapes_box_excludes_a_sliver_outside_the_image(tmp_path):
    objects = [make_rectangle("car", 10, -5, 49, 29), make_rectangle("building", 30, 0, 60, 60)]
    assert read_boxes(write_cityscapes_objects(tmp_path, objects)) == [(10, 0, 30, 30)]


def test_cityscapes_boxes_equal_those_of_the_benchmark_instance_masks(tmp_path):
    annotation_module = pytest.importorskip("cityscapesscripts.helpers.annotation")
    rasterizer = pytest.importorskip("cityscapesscripts.preparation.json2instanceImg")
    generator = np.random.default_rng(0)
    for _ in range(20):
        polygons = generator.integers(0, (WIDTH, HEIGHT), (12, 4, 2)).tolist()
        objects = [{"label": ("car", "wall")[index % 2], "polygon": polygon} for index, polygon in enumerate(polygons)]
        path = str(write_cityscapes_objects(tmp_path, objects) / "a_gtFine_polygons.json")
        annotation = annotation_module.Annotation()
        annotation.fromJsonFile(path)
        instance_ids = np.asarray(rasterizer.createInstanceImage(annotation, "ids"))
        pixels = [np.argwhere(value == instance_ids.T) for value in np.unique(instance_ids) if value >= 1000]
        expected = [(*points.min(0), *(points.max(0) + 1)) for points in pixels]
        assert [box.xyxy for box in cityscapes.parse_label_file(path).boxes] == expected


def test_cityscapes_boxes_match_detectron2(tmp_path):
    pytest.importorskip("shapely")
    pytest.importorskip("cityscapesscripts")
    from detectron2.data.datasets.cityscapes import _cityscapes_files_to_dict

    generator = np.random.default_rng(0)
    labels = ["car", "person", "cargroup", "building", "license plate", "caravan"]
    for index in range(20):
        corners = generator.integers(0, 32, (12, 2)) * (3, 1)
        corners = np.hstack([corners, corners + generator.integers(4, 32, (12, 2))]).tolist()
        root = write_cityscapes_objects(
            tmp_path / str(index), [make_rectangle(labels[i % 6], *xyxy) for i, xyxy in enumerate(corners)]
        )
        record = _cityscapes_files_to_dict(("a.png", None, None, str(root / "a_gtFine_polygons.json")), True, True)
        expected = [annotation["bbox"] for annotation in reversed(record["annotations"])]
        # Detectron2 dilates each polygon by 0.5 with round corners, where a pixel is square.
        np.testing.assert_allclose(read_boxes(root), expected, rtol=0, atol=0.5)
