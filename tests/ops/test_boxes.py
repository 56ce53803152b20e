"""Box geometry gives Detectron2's values for NumPy arrays and for tensors."""

import pytest
import torch
from detectron2.structures import Boxes, BoxMode
from detectron2.structures.boxes import pairwise_intersection

from dgod_d2.ops import boxes as geometry
from support.tiny import make_random_boxes


@pytest.mark.parametrize("convert", [torch.Tensor.numpy, torch.Tensor.clone], ids=["numpy", "torch"])
def test_geometry_equals_detectron2_and_keeps_the_array_type(convert):
    reference = Boxes(make_random_boxes(40, 99, 99))
    boxes, xywh = convert(reference.tensor), BoxMode.convert(reference.tensor, BoxMode.XYXY_ABS, BoxMode.XYWH_ABS)
    for actual, expected in [
        (geometry.compute_sizes(boxes), xywh[:, 2:]),
        (geometry.convert_to_xywh(boxes), xywh),
        (geometry.compute_centers(boxes), reference.get_centers()),
        (geometry.compute_areas(boxes), reference.area()),
        (geometry.compute_intersection_areas(boxes[:, None], boxes), pairwise_intersection(reference, reference)),
    ]:
        assert type(actual) is type(boxes)
        assert torch.equal(torch.as_tensor(actual), expected)
