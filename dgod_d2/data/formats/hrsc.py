"""HRSC2016 XML. Every vessel is a `ship`, as in the single-class task that papers report."""

from dgod_d2.data.dataset import Labels, compute_rotated_corners, make_box
from dgod_d2.data.formats.parsing import (
    convert_parse_errors,
    get_child_texts,
    parse_bool,
    parse_declared_size,
    parse_floats,
    read_xml,
)

ROOT_TAG = "HRSC_Image"


def parse_label_file(path: str) -> Labels:
    """Return the boxes of one image, each with the polygon of its rotated box."""
    root = read_xml(path, ROOT_TAG)
    boxes = []
    for element in root.iter("HRSC_Object"):
        texts = get_child_texts(element)
        with convert_parse_errors(f"{path}, <HRSC_Object> at line {element.sourceline}"):
            # The annotated axis-aligned box is tighter than the hull of the rotated one.
            xyxy = parse_floats(texts[f"box_{key}"] for key in ("xmin", "ymin", "xmax", "ymax"))
            polygon = compute_rotated_corners(*parse_floats(texts[f"mbox_{k}"] for k in ("cx", "cy", "w", "h", "ang")))
            boxes.append(make_box("ship", xyxy, polygon, parse_bool(texts.get("difficult"))))
    with convert_parse_errors(f"{path}, image size"):
        return Labels(boxes, parse_declared_size(root.findtext("Img_SizeHeight"), root.findtext("Img_SizeWidth")))
