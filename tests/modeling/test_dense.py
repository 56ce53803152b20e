"""FCOS, YOLO and mosaic."""

import itertools
import math

import pytest
import torch
import torchvision
from detectron2.modeling import build_model
from detectron2.structures import pairwise_iou

from dgod_d2 import DGODError, Predictor
from dgod_d2.modeling.batch import PaddedShape, pack_batch, pack_targets
from dgod_d2.modeling.dense.anchors import cluster_sizes
from dgod_d2.modeling.dense.fcos import FCOSHead, assign_locations
from dgod_d2.modeling.dense.yolo import assign_anchors
from dgod_d2.ops.iou_loss import compute_iou_loss
from dgod_d2.workflows.run import train_model
from support.tiny import (
    build_model_config,
    build_run_config,
    load_final_checkpoint,
    make_random_boxes,
    make_random_input,
)

CPU = torch.device("cpu")
SMALL = {"DGOD.TIMM.NAME": "test_resnet", "DGOD.FAST.BF16": False}


@pytest.mark.parametrize(
    ("kind", "torchvision_name"), [("giou", "generalized"), ("diou", "distance"), ("ciou", "complete")]
)
def test_iou_losses_and_gradients_equal_torchvision(kind, torchvision_name):
    predictions, expected = make_random_boxes(200, 80, 80).requires_grad_(), make_random_boxes(200, 80, 80)
    losses = (
        compute_iou_loss(predictions, expected, kind),
        getattr(torchvision.ops, f"{torchvision_name}_box_iou_loss")(predictions, expected),
    )
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(*(torch.autograd.grad(loss.sum(), predictions) for loss in losses))


def test_fcos_assignment_equals_a_reference_loop():
    gt_instances = make_random_input(128, 160, 12)["instances"]
    gt_instances = gt_instances[
        (gt_instances.gt_boxes.tensor[:, 2:] - gt_instances.gt_boxes.tensor[:, :2]).amin(1) > 32
    ]
    maps = [torch.zeros(1, 8, 128 // stride, 160 // stride) for stride in (8, 16, 32)]
    locations = FCOSHead(8, 1, 3, (8, 16, 32), 4)(maps).locations
    positive, matched, centerness, _ = assign_locations(locations, pack_targets([gt_instances], 16, CPU))
    assert positive.sum() > 10
    for index, ((x, y), (stride,), (min_distance, max_distance)) in enumerate(
        zip(*(v.tolist() for v in locations), strict=True)
    ):
        matches = []
        for box_index, (x0, y0, x1, y1) in enumerate(gt_instances.gt_boxes.tensor.tolist()):
            left, top, right, bottom = distances = x - x0, y - y0, x1 - x, y1 - y
            is_central = max(abs(left - right), abs(top - bottom)) / 2 <= 1.5 * stride
            if min(distances) >= 0 and is_central and min_distance < max(distances) <= max_distance:
                ratio = min(left, right) / max(left, right) * min(top, bottom) / max(top, bottom)
                matches.append(((x1 - x0) * (y1 - y0), box_index, math.sqrt(ratio)))
        assert positive[0, index] == bool(matches)
        if matches:
            assert (matched[0, index], centerness[0, index]) == pytest.approx(min(matches)[1:], abs=1e-2)


def test_fcos_assigns_a_location_to_a_box_smaller_than_the_stride():
    gt_instances = make_random_input(64, 64, 1)["instances"]
    gt_instances.gt_boxes.tensor[0] = torch.tensor([14.0, 15, 17, 18])
    locations = FCOSHead(8, 1, 3, (8,), 8)([torch.zeros(1, 8, 8, 8)]).locations
    assert assign_locations(locations, pack_targets([gt_instances], 1, CPU))[0].sum() == 1


def test_yolo_assigns_the_best_anchor_at_the_box_center():
    head = build_model(build_model_config("small/source_yolo.yaml", SMALL)).head
    torch.nn.utils.vector_to_parameters(torch.zeros(10**5), head.box_outputs.parameters())
    maps = [torch.zeros(1, 4 << level, 12 >> level, 20 >> level) for level in range(3)]
    gt_instances = make_random_input(96, 160, 9)["instances"]
    centers = torch.rand(9, 2) * torch.tensor([160, 96])
    gt_instances.gt_boxes.tensor = torch.cat([centers - head.anchors / 2, centers + head.anchors / 2], 1)
    indices, positive_mask, _ = assign_anchors(pack_targets([gt_instances], 10, CPU), head.anchors, maps, 0.99)
    assert torch.equal(positive_mask[0], torch.eye(10, 9).bool())
    strides = torch.tensor([8, 16, 32]).repeat_interleave(3)[:, None]
    grid_centers = ((centers // strides) + 0.5) * strides
    expected = torch.cat([grid_centers - head.anchors / 2, grid_centers + head.anchors / 2], 1)
    torch.testing.assert_close(head(maps).boxes[0, indices[positive_mask]], expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["source_fcos", "source_yolo"])
def test_a_detector_overfits_one_image(name):
    model = build_model(build_model_config(f"small/{name}.yaml", SMALL | {"DGOD.MOSAIC.PROB": 0, "DGOD.YOLO.WIDTH": 8}))
    sample = make_random_input(64, 96, 2)
    gt_instances = sample["instances"]
    gt_instances.gt_boxes.tensor = torch.tensor([[4.0, 6, 20, 28], [40, 20, 88, 56]])
    gt_instances.gt_classes = torch.tensor([2, 0])
    for channel, (x0, y0, x1, y1) in enumerate(gt_instances.gt_boxes.tensor.int()):
        sample["image"][channel, y0:y1, x0:x1] = 255
    optimizer = torch.optim.Adam(model.parameters(), 0.005, fused=True)
    for _ in range(70):
        optimizer.zero_grad()
        sum(model([sample] * 2).values()).backward()
        optimizer.step()
    predictions = model.eval()([sample])[0]["instances"][:2]
    iou, matched_indices = pairwise_iou(gt_instances.gt_boxes, predictions.pred_boxes).max(1)
    assert iou.min() > 0.5 and torch.equal(predictions.pred_classes[matched_indices], gt_instances.gt_classes)


def test_anchor_clustering_recovers_the_centroids():
    centers = torch.tensor([[10.0, 12], [40, 20], [50, 90]])
    sizes = centers.repeat(50, 1) * (1 + 0.05 * torch.randn(150, 2))
    torch.testing.assert_close(cluster_sizes(sizes, 3), centers, rtol=0.03, atol=0)
    assert cluster_sizes(centers[:1], 9).isfinite().all()


@pytest.mark.slow
def test_fitted_anchors_are_stored_in_the_checkpoint(dataset_overrides, tmp_path):
    train_model(build_run_config("small/source_yolo.yaml", dataset_overrides, tmp_path))
    anchors = load_final_checkpoint(tmp_path)["model"]["head.anchors"]
    assert 0 < anchors.min() < anchors.max() <= 64
    assert torch.equal(Predictor(tmp_path, ["DATASETS.TRAIN", "missing.json"]).model.head.anchors, anchors)


@pytest.mark.parametrize("seed", range(4))
def test_mosaic_moves_boxes_with_their_pixels_and_mixes_no_domains(seed):
    torch.manual_seed(seed)
    samples = [make_random_input(64 - 8 * (index % 2), 96 - 16 * (index % 3), 1) for index in range(4)]
    for index, sample in enumerate(samples):  # each box has a distinct pixel value, on a background of 100
        gt_instances = sample["instances"]
        gt_instances.gt_boxes.tensor, gt_instances.gt_classes = (
            torch.tensor([[20.0, 10, 50, 45]]) + index,
            torch.tensor([index]),
        )
        sample["image"].fill_(100)[:, 10 + index : 45 + index, 20 + index : 50 + index] = index + 1
    samples += [{"image": torch.full((3, 64, 96), 200 + index, dtype=torch.uint8)} for index in range(3)]
    batch = pack_batch(samples, PaddedShape(64, 96, 1), CPU, [x["instances"] for x in samples[:4]])
    mosaics = [
        build_model(build_model_config("small/source_yolo.yaml", SMALL | {"DGOD.MOSAIC.PROB": p})) for p in (1e-9, 1)
    ]
    unchanged, mixed = (model.components["Mosaic"].transform_batch(batch, None) for model in mosaics)
    assert torch.equal(unchanged.images[0], batch.images[0]) and torch.equal(
        unchanged.targets.boxes[:, :1], batch.targets.boxes
    )
    assert mixed.targets.counts.sum() >= 4 and not torch.equal(mixed.images[4:], batch.images[4:])
    assert mixed.images[4:].min() >= 200
    for image, box_index in itertools.product(range(4), repeat=2):
        height, width = batch.sizes[image].int()
        assert mixed.images[image, :, :height, :width].max() <= 100
        if box_index < mixed.targets.counts[image]:
            x0, y0, x1, y1 = mixed.targets.boxes[image, box_index].int()
            assert x1 <= width and y1 <= height
            assert mixed.images[image, :, y0:y1, x0:x1].unique().tolist() == [
                mixed.targets.classes[image, box_index] + 1
            ]


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("source_yolo", {"DGOD.YOLO.IN_FEATURES": ("res3", "res4")}, "strides"),
        ("source_yolo", {"DGOD.YOLO.ANCHORS": ((1, 2),)}, "9 pairs"),
        ("source_yolo", {"DGOD.COMPONENTS": "CategoryScaleAlignment"}, "needs region features"),
        ("source_fcos", {"DGOD.FCOS.IN_FEATURES": ("p3", "p9")}, "The backbone outputs"),
        ("source_fcos", {"MODEL.MASK_ON": True}, "no mask"),
    ],
)
def test_invalid_config_values_raise_a_specific_error(name, overrides, message):
    with pytest.raises(DGODError, match=message):
        build_model(build_model_config(f"small/{name}.yaml", SMALL | overrides))
