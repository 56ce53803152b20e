"""Ignore regions: no detector trains them as background, and they follow the pixels through every transform."""

import pytest
import torch
from detectron2.modeling import build_model
from detectron2.modeling.matcher import Matcher
from detectron2.structures import Boxes, Instances, pairwise_ioa, pairwise_iou
from detectron2.utils.events import EventStorage

from dgod_d2.methods.mean_teacher.geometric_augmentation import random_scale_and_flip
from dgod_d2.modeling.batch import PaddedShape, Targets, pack_batch, pack_targets
from dgod_d2.modeling.components import Step
from dgod_d2.modeling.dense.fcos import assign_locations
from dgod_d2.modeling.detections import Detections
from dgod_d2.modeling.rcnn.assignment import assign_labels
from support.tiny import build_model_config, build_trainable_model, make_random_boxes, make_random_input

CPU = torch.device("cpu")
SMALL = {"DGOD.TIMM.NAME": "test_resnet", "DGOD.FAST.BF16": False, "DGOD.MOSAIC.PROB": 0, "DATASETS.TRAIN": ()}
C4 = {"DGOD.TIMM.NAME": "resnet18", "MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION": 2}
# The config, its overrides, and the losses that train background.
DETECTORS = {
    "fpn": ("small/source.yaml", {}, ["loss_rpn_cls", "loss_cls"]),
    "c4": ("base/r101_c4.yaml", C4, ["loss_rpn_cls", "loss_cls"]),
    "fcos": ("small/source_fcos.yaml", {}, ["loss_cls"]),
    "yolo": ("small/source_yolo.yaml", {}, ["loss_objectness"]),
}
ENCLOSING_REGION = torch.tensor([[-1e4, -1e4, 1e4, 1e4]])


def build_instances(boxes):
    boxes = Boxes(torch.as_tensor(boxes))
    return Instances((64, 96), gt_boxes=boxes, gt_classes=torch.zeros(len(boxes), dtype=torch.int64))


def pack_samples(samples):
    instances = [sample["instances"] for sample in samples if "instances" in sample]
    return pack_batch(samples, PaddedShape.from_inputs(samples, 32), CPU, instances)


def compute_losses(model, sample):
    torch.manual_seed(1)
    return model([sample])


def rasterize_boxes(boxes, shape):
    """[H, W]: the pixels whose centers lie inside any of `boxes` [N, 4]."""
    rows, columns = torch.arange(shape[0])[:, None] + 0.5, torch.arange(shape[1]) + 0.5
    x0, y0, x1, y1 = boxes.T[..., None, None]
    return ((columns > x0) & (columns < x1) & (rows > y0) & (rows < y1)).any(0)


@pytest.mark.parametrize("detector", DETECTORS)
def test_background_losses_are_zero_inside_a_region_and_objects_still_train(detector):
    name, overrides, loss_names = DETECTORS[detector]
    model = build_model(build_model_config(name, SMALL | overrides))
    empty_sample, sample = make_random_input(64, 96, 0), make_random_input(64, 96, 2)
    baseline_losses = compute_losses(model, empty_sample)
    masked_losses = compute_losses(model, empty_sample | {"ignore_boxes": ENCLOSING_REGION})
    assert all(baseline_losses[name] > 0 for name in loss_names)
    assert all(loss == 0 for loss in masked_losses.values())
    baseline_losses = compute_losses(model, sample)
    masked_losses = compute_losses(model, sample | {"ignore_boxes": ENCLOSING_REGION})
    assert all(0 < masked_losses[name] != baseline_losses[name] for name in loss_names)
    box_loss_name = "loss_rpn_loc" if "loss_rpn_loc" in baseline_losses else "loss_box_reg"
    assert masked_losses[box_loss_name] > 0
    torch.testing.assert_close(masked_losses[box_loss_name], baseline_losses[box_loss_name])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("matcher", [Matcher([0.3, 0.7], [0, -1, 1], True), Matcher([0.5], [0, 1])], ids=["rpn", "roi"])
def test_only_background_that_is_contained_in_or_matched_to_a_region_is_ignored(seed, matcher):
    torch.manual_seed(seed)
    candidates, objects, regions = (Boxes(make_random_boxes(count, 64, 96)) for count in (500, 2, 3))
    targets = pack_targets([build_instances(objects.tensor)], 8, CPU, [regions.tensor])
    expected = matcher(pairwise_iou(objects, candidates))[1]
    is_matched = matcher(pairwise_iou(regions, candidates))[1] != 0
    ignored = (expected == 0) & (is_matched | (pairwise_ioa(regions, candidates) > 0.5).any(0))
    assert 0 < ignored.sum() < (expected == 0).sum()
    assert torch.equal(
        assign_labels(matcher, candidates.tensor[None], targets)[0][0], expected.masked_fill(ignored, -1)
    )


@pytest.mark.parametrize("seed", range(3))
def test_fcos_ignores_the_locations_of_a_region_and_keeps_its_positives(seed):
    torch.manual_seed(seed)
    head = build_model(build_model_config("small/source_fcos.yaml", SMALL)).head
    locations = head._compute_locations([torch.zeros(1, 1, 128 // stride, 128 // stride) for stride in head.strides])
    objects = build_instances(make_random_boxes(2, 128, 128))
    regions = torch.cat(
        [make_random_boxes(2, 128, 128), torch.tensor([[1.0, 1, 3, 3]]), objects.gt_boxes.tensor[:1] + 1]
    )
    positive, matched, _, ignored = assign_locations(locations, pack_targets([objects], 8, CPU, [regions]))
    expected_positive, expected_matched, *_ = assign_locations(locations, pack_targets([objects], 2, CPU))
    assert torch.equal(positive, expected_positive) and torch.equal(matched[positive], expected_matched[positive])
    is_matched = assign_locations(locations, pack_targets([build_instances(regions)], 4, CPU))[0]
    squares = torch.cat([locations.points - locations.strides / 2, locations.points + locations.strides / 2], 1)
    is_contained = (pairwise_ioa(Boxes(regions), Boxes(squares)) > 0.5).any(0)
    assert torch.equal(ignored, (is_matched | is_contained) & ~positive) and ignored[0, 0]


def test_yolo_does_not_train_the_anchor_of_a_small_region_as_background():
    model = build_model(build_model_config("small/source_yolo.yaml", SMALL))
    outputs = []
    model.head.register_forward_hook(lambda _module, _inputs, output: outputs.append(output))
    sample = make_random_input(64, 96, 0) | {"ignore_boxes": torch.tensor([[10.0, 2, 14, 6]])}
    (gradient,) = torch.autograd.grad(model([sample])["loss_objectness"], outputs[0].objectness)
    assert (gradient[0] == 0).nonzero().tolist() == [[3]]  # the smallest anchor of the second location


@pytest.mark.parametrize("name", ["csda", "csda_fcos"])
def test_components_get_no_background_region_inside_an_ignore_region(name):
    model = build_model(build_model_config(f"small/{name}.yaml", SMALL))
    ignored_sample = make_random_input(64, 96, 2) | {"ignore_boxes": ENCLOSING_REGION}
    step = Step(pack_samples([ignored_sample, make_random_input(64, 96, 2), make_random_input(64, 96)]))
    model.compute_head_losses(model.extract_features(step, 3), step)
    is_background = step.regions.valid & (step.regions.classes == 3)
    assert is_background.any(1).tolist() == [False, True, False] and step.regions.valid.any(1).all()


def test_a_component_that_replaces_the_boxes_moves_the_regions_too():
    targets = pack_targets([build_instances([[1.0, 2, 3, 4]])], 3, CPU, [torch.tensor([[5.0, 6, 7, 8]])])
    boxes, classes, counts, smoothing = targets
    regions = Targets(boxes + 10, classes, counts, smoothing).gather_ignore_regions()
    assert regions.counts.tolist() == [1] and regions.boxes[0, 0].tolist() == [15, 16, 17, 18]


@pytest.mark.parametrize("transform", ["mosaic", "scale_and_flip"])
@pytest.mark.parametrize("ignore_crowd", [True, False])
def test_every_visible_object_pixel_stays_in_an_object_or_a_region(transform, ignore_crowd):
    overrides = SMALL | {"DGOD.MOSAIC.PROB": 1.0, "DGOD.IGNORE_CROWD": ignore_crowd}
    mosaic = build_model(build_model_config("small/source_yolo.yaml", overrides)).components["Mosaic"]
    image = torch.zeros(3, 64, 96, dtype=torch.uint8)
    image[0, 2:22, 2:30] = 255  # an object
    sample = {"image": image, "instances": build_instances([[2.0, 2, 30, 22]])}
    if ignore_crowd:
        image[1, 30:60, 50:90] = 255  # a crowd
        sample["ignore_boxes"] = torch.tensor([[50.0, 30, 90, 60]])
    batch = pack_samples([sample] * 64)
    if transform == "mosaic":
        images, _, _, targets = mosaic.transform_batch(batch, None)
    else:
        images, _, targets = random_scale_and_flip(batch.images, batch.sizes, batch.targets, 2.0, ignore_crowd)
    margin = torch.tensor([-1, -1, 1, 1])  # for interpolation
    ignore_masks, uncovered_count = targets.compute_ignore_mask(), 0
    for pixels, boxes, valid, ignore_mask in zip(
        images > 127, targets.boxes, targets.compute_valid_mask(), ignore_masks, strict=True
    ):
        uncovered_count += (pixels[0] & ~rasterize_boxes(boxes[valid | ignore_mask] + margin, (64, 96))).sum()
        assert not (pixels[1] & ~rasterize_boxes(boxes[ignore_mask] + margin, (64, 96))).any()
        assert pixels.any(0)[rasterize_boxes(boxes[ignore_mask] - margin, (64, 96))].all()
    assert (uncovered_count == 0) == ignore_crowd == bool(ignore_masks.any())
    assert (targets.classes[targets.compute_valid_mask()] == 0).all()


@pytest.mark.parametrize("ignore_crowd", [True, False])
def test_the_mean_teacher_keeps_source_regions_and_adds_truncated_pseudo_labels(monkeypatch, ignore_crowd):
    overrides = {"DGOD.COMPONENTS": "MeanTeacher", "DGOD.MEAN_TEACHER.STRETCH": 2.0, "DGOD.IGNORE_CROWD": ignore_crowd}
    mean_teacher = build_trainable_model(build_model_config("small/source.yaml", SMALL | overrides)).components[
        "MeanTeacher"
    ]
    boxes = torch.tensor([[2.0, 2, 30, 22], [60, 40, 94, 62], [2, 40, 30, 62], [60, 2, 94, 22]]).expand(16, -1, -1)
    detections = Detections(boxes, torch.ones(16, 4), torch.zeros(16, 4, dtype=torch.int64))
    monkeypatch.setattr(mean_teacher.teachers[0], "predict_batch", lambda _batch: ({}, detections))
    source = make_random_input(64, 96, 2) | {"ignore_boxes": torch.tensor([[5.0, 6, 7, 8]])}
    batch = pack_samples([source, *[make_random_input(64, 96)] * 16])
    regions = mean_teacher.transform_batch(batch, Step(batch)).targets.gather_ignore_regions()
    assert regions.counts[0] == 1 and regions.boxes[0, 0].tolist() == [5, 6, 7, 8]
    assert regions.counts[1:].any() == ignore_crowd


def test_a_stock_meta_architecture_accepts_samples_with_regions():
    model = build_model(build_model_config("small/source.yaml", SMALL | {"MODEL.META_ARCHITECTURE": "GeneralizedRCNN"}))
    sample = make_random_input(64, 96, 2)
    with EventStorage():
        assert compute_losses(model, sample | {"ignore_boxes": ENCLOSING_REGION}) == compute_losses(model, sample)
