"""A small dataset, written in each format as that format's tools write it."""

import json
import re
from pathlib import Path
from urllib.parse import quote

from PIL import Image

from dgod_d2.config import load_config
from dgod_d2.data.catalog import labelled_records, setup_datasets

WIDTH, HEIGHT = 128, 64
CLASSES = ("car", "person")
# Per image, (class, 0-based half-open XYXY).
BOXES_BY_STEM = {
    "a": [("car", (0, 4, 40, 30)), ("person", (60, 10, 72, 64))],
    "b": [],
    "c": [("person", (100, 2, 128, 9))],
}


def write_text_file(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path


def write_image(path, size=(WIDTH, HEIGHT), **options):
    """Write an image whose color depends on its stem, so that differently named files differ in content."""
    path.parent.mkdir(parents=True, exist_ok=True)
    checksum = sum(path.stem.encode())
    Image.new("RGB", size, (checksum * 37 % 256, checksum * 91 % 256, 90)).save(path, **options)
    return path


def edit_json(path, modify):
    content = json.loads(path.read_text())
    modify(content)
    write_text_file(path, json.dumps(content))


def list_class_names(boxes_by_stem):
    return sorted({name for boxes in boxes_by_stem.values() for name, _ in boxes})


def format_tags(**values):
    return "".join(f"<{tag}>{value}</{tag}>\n" for tag, value in values.items())


def list_corners(x0, y0, x1, y1):
    return [(x0, y0), (x1, y0), (x1, y1), (x0, y1)]


def write_image_and_label_files(root, boxes_by_stem, image, label, format_labels):
    for stem, boxes in boxes_by_stem.items():
        write_image(root / image.format(stem))
        write_text_file(root / label.format(stem), format_labels(boxes))
    return root


def write_coco(root, boxes_by_stem=BOXES_BY_STEM, split="set"):
    names, images, annotations = list_class_names(boxes_by_stem), [], []
    for image_id, (stem, boxes) in enumerate(boxes_by_stem.items(), start=1):
        write_image(root / split / f"{stem}.jpg")
        images.append({"id": image_id, "file_name": f"{stem}.jpg", "width": WIDTH, "height": HEIGHT})
        for name, (x0, y0, x1, y1) in boxes:
            box = {"category_id": names.index(name) + 1, "bbox": [x0, y0, x1 - x0, y1 - y0], "iscrowd": 0}
            annotations.append({"id": len(annotations) + 1, "image_id": image_id, **box})
    categories = [{"id": index, "name": name} for index, name in enumerate(names, start=1)]
    content = {"images": images, "annotations": annotations, "categories": categories}
    return write_text_file(root / f"{split}.json", json.dumps(content, indent=1, ensure_ascii=False))


def write_bdd(root, boxes_by_stem=BOXES_BY_STEM, split="val"):
    frames = []
    for index, (stem, boxes) in enumerate(boxes_by_stem.items()):
        write_image(root / "images/100k" / split / f"{stem}.jpg")
        labels = [
            {"category": name, "box2d": {"x1": x0, "y1": y0, "x2": x1 - 1, "y2": y1 - 1}}
            for name, (x0, y0, x1, y1) in boxes
        ]
        attributes = {"timeofday": ("daytime", "night")[index % 2], "weather": ("rainy", "clear")[index > 0]}
        frames.append({"name": f"{stem}.jpg", "attributes": attributes} | ({"labels": labels} if labels else {}))
    return write_text_file(root / f"labels/det_20/det_{split}.json", json.dumps(frames, indent=1, ensure_ascii=False))


def format_voc_xml(boxes, extra=""):
    objects = "".join(
        format_tags(
            object=format_tags(name=name, bndbox=format_tags(xmin=x0 + 1, ymin=y0 + 1, xmax=x1, ymax=y1)) + extra
        )
        for name, (x0, y0, x1, y1) in boxes
    )
    return format_tags(annotation=format_tags(size=format_tags(width=WIDTH, height=HEIGHT)) + objects)


def write_voc(root, boxes_by_stem=BOXES_BY_STEM, split="train"):
    write_image_and_label_files(root, boxes_by_stem, "JPEGImages/{}.jpg", "Annotations/{}.xml", format_voc_xml)
    return write_text_file(root / f"ImageSets/Main/{split}.txt", "".join(f"{stem}\n" for stem in boxes_by_stem))


def write_xml(root, boxes_by_stem, image, label, format_object):
    def format_labels(boxes):
        return format_tags(annotation="".join(format_tags(object=format_object(name, box)) for name, box in boxes))

    return write_image_and_label_files(root, boxes_by_stem, image, label, format_labels)


def write_ssdd(root, boxes_by_stem=BOXES_BY_STEM):
    def format_object(name, box):
        points = {
            f"{axis}{i}": v for i, xy in enumerate(list_corners(*box), 1) for axis, v in zip("xy", xy, strict=True)
        }
        return format_tags(name=name, rotated_bndbox=format_tags(**points))

    return write_xml(root, boxes_by_stem, "JPEGImages/{}.jpg", "Annotations/{}.xml", format_object)


def write_rolabelimg(root, boxes_by_stem=BOXES_BY_STEM):
    def format_object(name, box):
        x0, y0, x1, y1 = box
        rotated_box = format_tags(cx=(x0 + x1) / 2, cy=(y0 + y1) / 2, w=y1 - y0, h=x1 - x0, angle=1.5707963268)
        return format_tags(name=name, robndbox=rotated_box)

    return write_xml(root, boxes_by_stem, "{}.jpg", "{}.xml", format_object)


def write_air_sarship(root, boxes_by_stem=BOXES_BY_STEM):
    def format_object(name, box):
        points = "".join(format_tags(point=f"{x}, {y}") for x, y in list_corners(*box))
        return format_tags(possibleresult=format_tags(name=name), points=points)

    return write_xml(root, boxes_by_stem, "{0}/{0}.tiff", "{0}/{0}.xml", format_object)


def write_hrsc(root, boxes_by_stem=BOXES_BY_STEM):
    def format_object(x0, y0, x1, y1):
        rotated = format_tags(mbox_cx=(x0 + x1) / 2, mbox_cy=(y0 + y1) / 2, mbox_w=x1 - x0, mbox_h=y1 - y0, mbox_ang=0)
        return format_tags(HRSC_Object=format_tags(box_xmin=x0, box_ymin=y0, box_xmax=x1, box_ymax=y1) + rotated)

    def format_labels(boxes):
        return format_tags(HRSC_Image=format_tags(HRSC_Objects="".join(format_object(*box) for _, box in boxes)))

    return write_image_and_label_files(root, boxes_by_stem, "AllImages/{}.bmp", "Annotations/{}.xml", format_labels)


def write_yolo(root, boxes_by_stem=BOXES_BY_STEM, split="train"):
    names = list_class_names(boxes_by_stem)

    def format_labels(boxes):
        return "".join(
            f"{names.index(name)} {(x0 + x1) / 2 / WIDTH} {(y0 + y1) / 2 / HEIGHT} "
            f"{(x1 - x0) / WIDTH} {(y1 - y0) / HEIGHT}\n"
            for name, (x0, y0, x1, y1) in boxes
        )

    write_text_file(root / "data.yaml", f"{split}: images/{split}\nnames: {json.dumps(names, ensure_ascii=False)}\n")
    write_image_and_label_files(
        root, boxes_by_stem, f"images/{split}/{{}}.jpg", f"labels/{split}/{{}}.txt", format_labels
    )
    return root / "images" / split


def write_kitti(root, boxes_by_stem=BOXES_BY_STEM):
    def format_labels(boxes):
        return "".join(f"{name} 0.00 0 -1.5 {' '.join(map(str, box))} 1 2 3 4 5 6 -1.5\n" for name, box in boxes)

    for stem in boxes_by_stem:
        write_text_file(root / f"training/calib/{stem}.txt", "P0: " + "7.0 " * 12)
    return write_image_and_label_files(
        root / "training", boxes_by_stem, "image_2/{}.png", "label_2/{}.txt", format_labels
    )


def write_dota(root, boxes_by_stem=BOXES_BY_STEM, labels="labelTxt"):
    def format_labels(boxes):
        lines = (f"{' '.join(f'{x} {y}' for x, y in list_corners(*box))} {name} 0\n" for name, box in boxes)
        return "imagesource:GoogleEarth\ngsd:0.27\n" + "".join(lines)

    return write_image_and_label_files(root, boxes_by_stem, "images/{}.png", labels + "/{}.txt", format_labels)


def write_cityscapes(root, boxes_by_stem=BOXES_BY_STEM, split="val"):
    def format_labels(boxes):
        objects = [{"label": "road", "polygon": list_corners(0, 0, 9, 9)}]
        objects += [{"label": n, "polygon": list_corners(x0, y0, x1 - 1, y1 - 1)} for n, (x0, y0, x1, y1) in boxes]
        return json.dumps({"imgHeight": HEIGHT, "imgWidth": WIDTH, "objects": objects}, indent=1)

    for stem in boxes_by_stem:
        write_image(root / f"gtFine/{split}/ulm/{stem}_gtFine_labelIds.png")
    image, label = (
        f"leftImg8bit/{split}/ulm/{{}}_leftImg8bit.png",
        f"gtFine/{split}/ulm/{{}}_gtFine_polygons.json",
    )
    return write_image_and_label_files(root, boxes_by_stem, image, label, format_labels) / "leftImg8bit" / split


def write_bdd_per_image(root, boxes_by_stem=BOXES_BY_STEM, split="val"):
    frames = json.loads((path := write_bdd(root, boxes_by_stem, split)).read_text(encoding="utf-8"))
    path.unlink()
    for stem, frame in zip(boxes_by_stem, frames, strict=True):
        content = {"name": stem, "frames": [{"objects": frame.get("labels", [])}], "attributes": frame["attributes"]}
        write_json_file(root / f"labels/100k/{split}/{stem}.json", content)
    return root / "labels/100k" / split


def write_json_file(path, content):
    return write_text_file(path, json.dumps(content, indent=1, ensure_ascii=False))


def format_labelme_json(shapes):
    content = {"version": "5.4.1", "flags": {}, "shapes": shapes, "imagePath": "image.jpg", "imageData": None}
    return json.dumps(content | {"imageHeight": HEIGHT, "imageWidth": WIDTH}, indent=1, ensure_ascii=False)


def write_labelme(root, boxes_by_stem=BOXES_BY_STEM):
    def format_labels(boxes):
        return format_labelme_json(
            [{"label": name, "points": [box[:2], box[2:]], "shape_type": "rectangle"} for name, box in boxes]
        )

    return write_image_and_label_files(root, boxes_by_stem, "{}.jpg", "{}.json", format_labels)


def format_cvat_box(box, fields):
    return f'<box {fields} occluded="0" xtl="{box[0]}" ytl="{box[1]}" xbr="{box[2]}" ybr="{box[3]}" z_order="0"/>\n'


def format_cvat_image(name, shapes, fields=""):
    return f'<image id="0" name="{name}" {fields} width="{WIDTH}" height="{HEIGHT}">\n{shapes}</image>\n'


def write_cvat(root, boxes_by_stem=BOXES_BY_STEM):
    images = ""
    for stem, boxes in boxes_by_stem.items():
        write_image(root / f"images/{stem}.jpg")
        images += format_cvat_image(f"{stem}.jpg", "".join(format_cvat_box(b, f'label="{n}"') for n, b in boxes))
    return write_text_file(root / "annotations.xml", format_tags(annotations=format_tags(version=1.1) + images))


def make_label_studio_region(name, box):
    x0, y0, x1, y1 = (100 * value / length for value, length in zip(box, (WIDTH, HEIGHT) * 2, strict=True))
    return {"x": x0, "y": y0, "width": x1 - x0, "height": y1 - y0, "rotation": 0, "rectanglelabels": [name]}


def make_label_studio_annotation(regions, **fields):
    size = {"original_width": WIDTH, "original_height": HEIGHT}
    return {"result": [{**size, "value": region, "from_name": "label"} for region in regions], **fields}


def write_label_studio(root, boxes_by_stem=BOXES_BY_STEM):
    tasks = []
    for stem, boxes in boxes_by_stem.items():
        write_image(root / f"images/{stem}.jpg")
        annotation = make_label_studio_annotation([make_label_studio_region(*box) for box in boxes])
        data = {"image": f"/data/local-files/?d={quote(f'set/images/{stem}.jpg')}"}
        tasks.append({"id": len(tasks) + 1, "data": data, "annotations": [annotation]})
    return write_json_file(root / "project-1-at-2025-01-02-10-30-0a1b2c3d.json", tasks)


def write_label_studio_min(root, boxes_by_stem=BOXES_BY_STEM):
    tasks, size = [], {"original_width": WIDTH, "original_height": HEIGHT}
    for index, (stem, boxes) in enumerate(boxes_by_stem.items(), start=1):
        write_image(root / f"{stem}.jpg")
        upload_name = re.sub(r"[^-\w.]", "", stem.replace(" ", "_"))
        task = {"image": f"/data/upload/1/{index:08x}-{quote(upload_name)}.jpg", "id": index, "annotation_id": index}
        tasks.append(task | ({"label": [make_label_studio_region(*box) | size for box in boxes]} if boxes else {}))
    return write_json_file(root / "result.json", tasks)


def make_createml_record(stem, boxes):
    annotations = [
        {"label": name, "coordinates": {"x": (x0 + x1) / 2, "y": (y0 + y1) / 2, "width": x1 - x0, "height": y1 - y0}}
        for name, (x0, y0, x1, y1) in boxes
    ]
    return {"image": f"{stem}.jpg", "annotations": annotations}


def write_createml(root, boxes_by_stem=BOXES_BY_STEM):
    for stem in boxes_by_stem:
        write_image(root / f"{stem}.jpg")
    records = [make_createml_record(*item) for item in boxes_by_stem.items()]
    return write_json_file(root / "_annotations.createml.json", records)


def write_createml_per_image(root, boxes_by_stem=BOXES_BY_STEM):
    for stem, boxes in boxes_by_stem.items():
        write_image(root / f"{stem}.jpg")
        write_json_file(root / f"{stem}.json", [make_createml_record(stem, boxes)])
    return root


TOOL_WRITERS = [write_labelme, write_cvat, write_label_studio, write_label_studio_min, write_createml]
TOOL_WRITERS += [write_createml_per_image, write_bdd_per_image]
WRITERS_WITH_ANY_CLASS = [write_coco, write_bdd, write_voc, write_ssdd, write_rolabelimg, write_air_sarship]
WRITERS_WITH_ANY_CLASS += [write_yolo, write_kitti, write_dota, *TOOL_WRITERS]
WRITERS = [*WRITERS_WITH_ANY_CLASS, write_cityscapes]


def build_dataset_config(**values_by_key):
    """Return a config after `setup_datasets`. Each keyword is a key of `DATASETS` or `DGOD.DATA`."""
    cfg = load_config()
    for key, value in values_by_key.items():
        section_cfg = cfg.DATASETS if key in cfg.DATASETS else cfg.DGOD.DATA
        section_cfg[key] = tuple(str(item) if isinstance(item, Path) else item for item in value)
    setup_datasets(cfg)
    return cfg


def read_boxes_by_stem(entry, classes=()):
    """Return the training annotations of `entry`, as a list of (class name, XYXY box) by image stem."""
    cfg = build_dataset_config(TRAIN=[entry], CLASSES=classes)
    return {
        Path(record["file_name"]).stem.removesuffix("_leftImg8bit"): [
            (cfg.DGOD.DATA.CLASSES[box["category_id"]], tuple(round(value, 4) for value in box["bbox"]))
            for box in record["annotations"]
        ]
        for record in labelled_records(cfg, entry)
    }


def read_first_annotations(entry, classes=()):
    """Return the training annotations of the first image of `entry`."""
    return labelled_records(build_dataset_config(TRAIN=[entry], CLASSES=classes), entry)[0]["annotations"]
