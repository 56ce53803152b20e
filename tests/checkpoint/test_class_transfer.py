"""Fine-tuning on other classes: no tensor keeps the checkpoint's class order."""

import logging

import pytest
import torch
from detectron2.modeling import META_ARCH_REGISTRY, build_model
from torch import nn

from dgod_d2 import DGODError
from dgod_d2.checkpoint.serialization import build_checkpoint_metadata
from dgod_d2.checkpoint.weight_loading import load_for_training
from dgod_d2.modeling.class_layouts import ClassLayout
from support.tiny import build_model_config

STORED_CLASSES = ("a", "b", "c")
SMALL = {"DGOD.TIMM.NAME": "test_resnet", "DGOD.FAST.BF16": False, "DATASETS.TRAIN": ()}
MASK_RCNN = {"MODEL.META_ARCHITECTURE": "GeneralizedRCNN", "MODEL.MASK_ON": True, "MODEL.ROI_MASK_HEAD.CONV_DIM": 4}
CASCADE = {
    "MODEL.META_ARCHITECTURE": "GeneralizedRCNN",
    "MODEL.ROI_HEADS.NAME": "CascadeROIHeads",
    "MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG": True,
}
RETINANET = {"MODEL.META_ARCHITECTURE": "RetinaNet", "MODEL.RETINANET.IN_FEATURES": ["p2", "p3", "p4", "p5", "p6"]}


@META_ARCH_REGISTRY.register()
class UndeclaredDetector(nn.Module):
    def __init__(self, cfg):
        super().__init__()
        class_count = cfg.MODEL.ROI_HEADS.NUM_CLASSES
        self.backbone = nn.Linear(3, 3)  # as wide as there are classes, by coincidence
        self.class_embed = nn.Linear(3, class_count)
        self.prototypes = nn.Parameter(torch.randn(5, class_count))
        self.softmax_logits = nn.Linear(3, class_count + 1)
        self.anchor_logits = nn.Linear(3, 2 * class_count)


@META_ARCH_REGISTRY.register()
class DeclaredDetector(UndeclaredDetector):
    def __init__(self, cfg):
        super().__init__(cfg)
        self.class_layouts = {"softmax_logits": ClassLayout(has_background=True), "anchor_logits": ClassLayout()}


@META_ARCH_REGISTRY.register()
class PerClassLayersDetector(UndeclaredDetector):
    def __init__(self, cfg):
        super().__init__(cfg)
        self.experts = nn.ModuleList(nn.Linear(3, 1) for _ in cfg.DGOD.DATA.CLASSES)


@META_ARCH_REGISTRY.register()
class FixedClassCountDetector(nn.Linear):
    def __init__(self, cfg):
        super().__init__(4, 3)


@META_ARCH_REGISTRY.register()
class ClassCountCheckingDetector(UndeclaredDetector):
    def __init__(self, cfg):
        super().__init__(cfg)
        assert len(cfg.DGOD.DATA.CLASSES) == 3


def build_detector(name, overrides, classes):
    counts = dict.fromkeys(["MODEL.ROI_HEADS.NUM_CLASSES", "MODEL.RETINANET.NUM_CLASSES"], len(classes))
    cfg = build_model_config(name, SMALL | counts | {"DGOD.DATA.CLASSES": classes} | overrides)
    return cfg, build_model(cfg)


def load_with_classes(path, overrides, classes, name="small/source.yaml", has_metadata=True):
    """The checkpoint's state, and the new model's before and after loading it."""
    cfg, model = build_detector(name, overrides, STORED_CLASSES)
    stored = {key: torch.rand_like(x) if x.is_floating_point() else x for key, x in model.state_dict().items()}
    torch.save(
        {"model": stored} | ({"dgod": build_checkpoint_metadata(cfg)} if has_metadata else {}), path / "model.pth"
    )
    cfg, model = build_detector(name, overrides, classes)
    initial = {key: value.clone() for key, value in model.state_dict().items()}
    random_state = torch.get_rng_state()
    load_for_training(cfg, model, path / "model.pth")
    assert torch.equal(torch.get_rng_state(), random_state)
    return stored, initial, model.state_dict()


@pytest.mark.parametrize(
    ("name", "overrides", "expected_rows"),
    [
        (
            "source",
            MASK_RCNN,
            {
                "roi_heads.box_predictor.cls_score": [2, 0, 3],
                "roi_heads.box_predictor.bbox_pred": [8, 9, 10, 11, 0, 1, 2, 3],
                "roi_heads.mask_head.predictor": [2, 0],
            },
        ),
        ("source", CASCADE, {f"roi_heads.box_predictor.{stage}.cls_score": [2, 0, 3] for stage in range(3)}),
        ("source", RETINANET, {"head.cls_score": [2, 0, 5, 3, 8, 6]}),
        ("source_fcos", {}, {"head.class_logits": [2, 0]}),
        ("source_yolo", {}, {f"head.anchor_class_logits.{level}": [6, 7, 8, 0, 1, 2] for level in range(3)}),
    ],
    ids=["mask", "cascade", "retinanet", "fcos", "yolo"],
)
def test_rows_follow_class_names_and_other_tensors_are_unchanged(tmp_path, name, overrides, expected_rows):
    stored, _, loaded = load_with_classes(tmp_path, overrides, ("c", "a"), f"small/{name}.yaml")
    assert {f"{layer}.weight" for layer in expected_rows} <= loaded.keys()
    for key, value in loaded.items():
        assert torch.equal(value, stored[key][expected_rows.get(key.rpartition(".")[0], ...)]), key


def test_an_undeclared_tensor_is_reordered_if_unambiguous_and_otherwise_reinitialized(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("dgod_d2.checkpoint.class_transfer"), "handlers", [caplog.handler])
    overrides = {"MODEL.META_ARCHITECTURE": "UndeclaredDetector"}
    stored, initial, loaded = load_with_classes(tmp_path, overrides, ("c", "x", "a"))
    assert torch.equal(loaded["backbone.weight"], stored["backbone.weight"])
    assert torch.equal(loaded["class_embed.weight"][[0, 2]], stored["class_embed.weight"][[2, 0]])
    assert torch.equal(loaded["class_embed.weight"][1], initial["class_embed.weight"][1])
    assert torch.equal(loaded["prototypes"][:, [0, 2]], stored["prototypes"][:, [2, 0]])
    for key in ("softmax_logits.weight", "softmax_logits.bias", "anchor_logits.weight", "anchor_logits.bias"):
        assert torch.equal(loaded[key], initial[key]) and key in caplog.text


def test_a_declared_layout_is_reordered(tmp_path):
    stored, _, loaded = load_with_classes(tmp_path, {"MODEL.META_ARCHITECTURE": "DeclaredDetector"}, ("c", "b", "a"))
    assert torch.equal(loaded["softmax_logits.weight"], stored["softmax_logits.weight"][[2, 1, 0, 3]])
    assert torch.equal(loaded["anchor_logits.bias"], stored["anchor_logits.bias"][[2, 1, 0, 5, 4, 3]])


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("PerClassLayersDetector", "experts.3"),
        ("FixedClassCountDetector", "no shape depends"),
        ("ClassCountCheckingDetector", "AssertionError"),
    ],
)
def test_unidentifiable_tensors_are_refused_only_if_the_classes_differ(tmp_path, name, cause):
    with pytest.raises(DGODError, match=cause):
        load_with_classes(tmp_path, {"MODEL.META_ARCHITECTURE": name}, ("c", "b", "a"))
    stored, _, loaded = load_with_classes(tmp_path, {"MODEL.META_ARCHITECTURE": name}, STORED_CLASSES)
    torch.testing.assert_close(dict(loaded), stored)


@pytest.mark.parametrize(("name", "layer"), [("UndeclaredDetector", "class_embed"), ("DomainRCNN", "bbox_pred")])
def test_without_stored_names_only_tensors_of_another_class_count_are_reinitialized(tmp_path, name, layer):
    overrides = {"MODEL.META_ARCHITECTURE": name}
    stored, initial, loaded = load_with_classes(tmp_path, overrides, ("x", "y"), has_metadata=False)
    (weight_key,) = (key for key in loaded if key.endswith(f"{layer}.weight"))
    assert torch.equal(loaded[weight_key], initial[weight_key])
    assert all(torch.equal(value, stored[key]) for key, value in loaded.items() if value.shape == stored[key].shape)


def test_secot_reorders_its_text_embeddings_and_prototypes(tmp_path):
    overrides = {"MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION": 4}
    stored, _, loaded = load_with_classes(tmp_path, overrides, ("c", "a"), "secot/weather_r50.yaml")
    key = "roi_heads.box_predictor.cls_score.embeddings"
    assert torch.equal(loaded[key], stored[key][[2, 0, 3]])
    prefix = "components.StyleContentModules.prototypes"
    assert torch.equal(loaded[f"{prefix}.centres"], stored[f"{prefix}.centres"][[2, 0]])
    stored_blocks = stored[f"{prefix}.project.weight"].chunk(3, 1)
    assert torch.equal(loaded[f"{prefix}.project.weight"], torch.cat([stored_blocks[2], stored_blocks[0]], 1))
