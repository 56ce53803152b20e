"""CSDA's modules against loop implementations, and invariants of the adversarial methods."""

import itertools
import math

import pytest
import torch
from detectron2.modeling import build_model

from dgod_d2 import DGODError
from dgod_d2.checkpoint.class_transfer import transfer_classes
from dgod_d2.checkpoint.weight_loading import load_strictly
from dgod_d2.methods.csda.components import get_node_thresholds
from dgod_d2.methods.csda.enhancement import ScaleAttention, compute_scale_encoding
from dgod_d2.methods.csda.fusion import GraphFusion, assign_scale_bins, compute_adjacency
from dgod_d2.methods.csda.nodes import Nodes, select_nodes
from dgod_d2.modeling.components import Regions
from support.tiny import build_model_config, make_random_boxes, make_random_input

SOURCE_ONLY = {"csda": "source", "msda": "source", "csda_fcos": "source_fcos", "msda_yolo": "source_yolo"}
SMALL = {"DGOD.TIMM.NAME": "test_resnet", "DGOD.FAST.BF16": False, "MODEL.ROI_HEADS.SCORE_THRESH_TEST": 0.0}
CLASSES, VALID = torch.tensor([0, 1, 0, 2, 1, 1]), torch.tensor([True, True, True, True, False, True])


def compute_reference_adjacency(features, classes, valid):
    weights = torch.zeros(len(features), len(features))
    for i, j in itertools.product(valid.nonzero()[:, 0], repeat=2):
        cosine = features[i] @ features[j] / (features[i].norm() * features[j].norm())
        weights[i, j] = 1 if classes[i] == classes[j] else max(cosine, 0)
    return weights


def compute_reference_convolution(layer, features, classes, valid):
    weights, rows = compute_reference_adjacency(features, classes, valid), features.clone()
    degrees, present = weights.sum(1), valid.nonzero()[:, 0]
    for i in present:
        gathered = sum(weights[i, j] / (degrees[i] * degrees[j]).sqrt() * features[j] for j in present)
        rows[i] += layer.linear(gathered).relu()
    return rows


def test_adjacency_and_graph_fusion_match_reference():
    features, fusion = torch.randn(6, 4), GraphFusion(4)
    torch.testing.assert_close(
        compute_adjacency(features, CLASSES, VALID), compute_reference_adjacency(features, CLASSES, VALID)
    )
    source = compute_reference_convolution(fusion.within, features[:3], CLASSES[:3], VALID[:3])
    target = compute_reference_convolution(fusion.within, features[3:], CLASSES[3:], VALID[3:])
    expected = compute_reference_convolution(fusion.across, torch.cat([source, target]), CLASSES, VALID)
    torch.testing.assert_close(fusion(Nodes(features, None, CLASSES, VALID, None))[VALID], expected[VALID])


def test_fusion_is_symmetric_in_domains():
    nodes = Nodes(torch.randn(6, 4).repeat(2, 1), None, CLASSES.repeat(2), VALID.repeat(2), None)
    torch.testing.assert_close(*GraphFusion(4)(nodes).chunk(2))


def test_scale_encoding_matches_reference():
    def map_size(size):
        return (1 - math.exp(-size / 20)) / (1 + math.exp(-size / 20))

    boxes = make_random_boxes(4, 100, 150)
    actual = compute_scale_encoding(boxes, 20)
    for (i, one), (j, other) in itertools.product(enumerate(boxes.tolist()), repeat=2):
        sizes = [(one[axis + 2] - one[axis], other[axis + 2] - other[axis]) for axis in (0, 1)]
        gaps = [abs(one[axis] + one[axis + 2] - other[axis] - other[axis + 2]) / 2 for axis in (0, 1)]
        geometry = [math.log(max(gap / size, 1e-3)) for gap, (size, _) in zip(gaps, sizes, strict=True)]
        geometry += [map_size(first) - map_size(second) for first, second in sizes]
        expected = [f(100 * g / 1000 ** (k / 8)) for g in geometry for f in (math.sin, math.cos) for k in range(8)]
        assert actual[i, j].tolist() == pytest.approx(expected, abs=2e-3)


def test_scale_attention_matches_reference():
    attention, features, boxes = ScaleAttention(4, 20), torch.randn(6, 4), make_random_boxes(6, 100, 100)
    torch.nn.init.normal_(attention.scale_similarity.weight)  # so that the ReLU cuts some pairs
    actual, encoded, present = (
        attention(features, boxes, VALID),
        compute_scale_encoding(boxes, 20),
        VALID.nonzero()[:, 0],
    )
    for i in present:
        weights = [
            attention.scale_similarity(encoded[i, j]).relu().clamp(min=1e-6)
            * (attention.query(features[i]) @ attention.key(features[j]) / 16).exp()
            for j in present
        ]
        residual = sum(
            weight / sum(weights) * attention.value(features[j]) for weight, j in zip(weights, present, strict=True)
        )
        torch.testing.assert_close(actual[i], features[i] + residual)


def test_scale_bins_follow_coco():
    bins = assign_scale_bins(torch.tensor([[0, 0, size, size] for size in (0, 32, 33, 96, 97)]))
    assert [members.nonzero()[:, 0].tolist() for members in bins.values()] == [[0, 1], [2, 3], [4]]


def test_nodes_need_label_or_high_score_and_background_count_is_limited():
    classes = torch.tensor([[0, 1, 2, 2, 2, 2], [-1] * 6])
    logits = torch.zeros(2, 6, 3)
    logits[1, 0, 1] = logits[1, 1, 0] = logits[1, 3:, 2] = 3
    valid = torch.tensor([[True] * 6, [True, False, True, True, True, True]])
    regions = Regions(torch.zeros(2, 6, 4), valid, classes, torch.arange(12.0).view(2, 6, 1), logits)
    nodes = select_nodes(regions, torch.tensor([False, True]), 8, 0.5, 0.5)
    source, target = (nodes.valid & (nodes.is_target == domain) for domain in (False, True))
    assert sorted(nodes.classes[source].tolist()) == [0, 1, 2, 2] and nodes.classes[target].tolist() == [1, 2]
    assert nodes.features[source].max() < 6 == nodes.features[target].min()


@pytest.mark.parametrize(
    ("thresholds", "expected"),
    [((0.25, 0.5), [0, 0, 1]), ((0.25, 0.95), [0, 0]), ((0.5, 0.5), [0, 1]), ((0.8, 0.5), [])],
)
def test_thresholds_select_nodes_with_single_class(thresholds, expected):
    objectness = torch.tensor([0.7, 0.3, 0.1]).expand(2, 3)
    logits = torch.stack([objectness, 1 - objectness], 2).log()
    classes, valid = torch.tensor([[0, 1, 1], [-1] * 3]), torch.ones(2, 3, dtype=torch.bool)
    regions = Regions(torch.zeros(2, 3, 4), valid, classes, torch.zeros(2, 3, 1), logits)
    nodes = select_nodes(regions, torch.tensor([False, True]), 4, *thresholds)
    assert nodes.classes[nodes.valid & nodes.is_target].tolist() == expected


@pytest.mark.parametrize("name", SOURCE_ONLY)
def test_losses_are_finite_without_boxes_or_nodes(name):
    model = build_model(build_model_config(f"small/{name}.yaml", SMALL | {"DGOD.CSDA.SCORE_THRESH": 1.0}))
    for boxes in (0, 2):
        losses = model([make_random_input(64, 64, boxes), make_random_input(64, 64, 0), make_random_input(50, 64)])
        gradients = torch.autograd.grad(sum(losses.values()), [p for p in model.parameters() if p.requires_grad])
        assert all(value.isfinite().all() for value in (*losses.values(), *gradients))
        assert all(losses.get(f"loss_domain_{scale}", 0) == 0 for scale in ("small", "medium", "large"))
        logged = {key.removeprefix("domain_accuracy/") for key in model.metrics}
        assert {key.removeprefix("loss_domain_") for key in losses if "domain" in key} <= logged


@pytest.mark.parametrize("name", SOURCE_ONLY)
def test_backbone_gradient_is_reversed_and_scaled(name):
    samples, results = [make_random_input(128, 128, 12), make_random_input(128, 128, 12) | {"is_target": True}], []
    for reversal in (0.1, -1.0):  # -1 is no reversal at all
        torch.manual_seed(0)
        overrides = SMALL | {"DGOD.CSDA.REVERSAL": reversal, "DGOD.MSDA.REVERSAL": reversal, "DGOD.CSDA.NODES": 40}
        model = build_model(build_model_config(f"small/{name}.yaml", overrides))
        weight = model.backbone.bottom_up.model.layer2[0].downsample[1].weight
        losses = {key: loss for key, loss in model(samples).items() if key.startswith("loss_domain") and loss > 0}
        results.append({key: torch.autograd.grad(loss, weight, retain_graph=True)[0] for key, loss in losses.items()})
    assert len(results[0]) >= (5 if "csda" in name else 3)
    for key, unreversed in results[1].items():
        assert unreversed.norm() > 0 and (results[0][key] + 0.1 * unreversed).norm() < 1e-4 * unreversed.norm(), key


@pytest.mark.parametrize(("name", "baseline"), SOURCE_ONLY.items())
def test_detections_are_independent_of_adaptation_modules(name, baseline):
    adapted, source_only = (
        build_model(build_model_config(f"small/{recipe}.yaml", SMALL)).eval() for recipe in (name, baseline)
    )
    load_strictly(source_only, adapted.state_dict(), name)
    assert len(source_only.state_dict()) < len(adapted.state_dict())
    image = [make_random_input(64, 96)]
    first, second = (model(image)[0]["instances"] for model in (adapted, source_only))
    assert len(first) and torch.equal(first.pred_boxes.tensor, second.pred_boxes.tensor)
    assert torch.equal(first.scores, second.scores)


@pytest.mark.parametrize(
    ("module", "removed_loss"),
    [("PIXEL", "domain_res4"), ("INSTANCE", "domain_instance"), ("SGFF", "category"), ("SAFE", "enhanced")],
)
def test_zero_weight_removes_only_its_module(module, removed_loss):
    samples = [make_random_input(64, 64, 2), make_random_input(64, 64)]
    all_losses, ablated_losses = (
        set(build_model(build_model_config("small/csda.yaml", SMALL | switch))(samples))
        for switch in ({}, {f"DGOD.CSDA.{module}_WEIGHT": 0})
    )
    remaining_losses = {"loss_domain_res4", "loss_domain_instance", "loss_category", "loss_enhanced"} - {
        f"loss_{removed_loss}"
    }
    assert f"loss_{removed_loss}" in all_losses - ablated_losses and remaining_losses <= ablated_losses


@pytest.mark.parametrize(
    ("recipe", "overrides", "expected"),
    [
        ("source_fcos", {"MODEL.META_ARCHITECTURE": "CSDAFCOS"}, 0.95),
        ("source_fcos", {"DGOD.COMPONENTS": "CategoryScaleAlignment"}, 0.95),
        ("csda_fcos", {}, 0.95),
        ("csda_fcos", {"DGOD.CSDA.BACKGROUND_THRESH": "0.7"}, 0.7),
        ("csda", {}, 0.5),
    ],
)
def test_default_background_threshold_depends_on_detector(recipe, overrides, expected):
    model = build_model(build_model_config(f"small/{recipe}.yaml", SMALL | overrides))
    assert model.components["CategoryScaleAlignment"].options["BACKGROUND_THRESH"] == expected


@pytest.mark.parametrize(
    ("name", "overrides", "expected"),
    [
        ("small/source_fcos", {"MODEL.META_ARCHITECTURE": "CSDAFCOS"}, 0.25),
        ("small/csda_fcos", {}, 0.25),
        ("small/csda_fcos", {"DGOD.CSDA.SCORE_THRESH": "0"}, 0),
        ("small/csda", {}, 0.5),
        *((f"csda/{name}_fcos", {}, 0.5) for name in ("foggy", "kitti", "sim10k")),
    ],
)
def test_default_score_threshold_depends_on_detector(name, overrides, expected):
    assert get_node_thresholds(build_model_config(f"{name}.yaml", overrides))["SCORE_THRESH"] == expected


@pytest.mark.parametrize("threshold", ["high", 1.5])
def test_invalid_background_threshold_is_rejected(threshold):
    with pytest.raises(DGODError, match="BACKGROUND_THRESH"):
        build_model(build_model_config("small/csda.yaml", SMALL | {"DGOD.CSDA.BACKGROUND_THRESH": threshold}))


def test_category_classifiers_follow_reordered_classes():
    cfg = build_model_config("small/csda.yaml", SMALL | {"DGOD.DATA.CLASSES": ("c", "a", "b")})
    weights = build_model(cfg).state_dict()
    transferred = transfer_classes(cfg, build_model(cfg), weights, ("a", "b", "c"))
    names = [name for name in weights if "_category.layers.2." in name]
    assert len(names) == 4
    assert all(torch.equal(transferred[name], weights[name][[2, 0, 1, 3]]) for name in names)
