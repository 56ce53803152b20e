import os
import pickle
import re

import pytest
import torch
from detectron2.modeling import build_model

from dgod_d2 import DGODError
from dgod_d2.checkpoint.serialization import build_checkpoint_metadata
from dgod_d2.checkpoint.weight_loading import load_for_inference, load_for_training
from support.tiny import build_model_config, have_equal_weights


def build_detector(classes=("a", "b", "c"), **overrides):
    class_overrides = {"DGOD.DATA.CLASSES": classes, "MODEL.ROI_HEADS.NUM_CLASSES": len(classes)}
    cfg = build_model_config("small/source.yaml", {"DGOD.TIMM.NAME": "test_resnet"} | class_overrides | overrides)
    return cfg, build_model(cfg)


def save_checkpoint(path, cfg, model, **extra):
    torch.save({"model": model.state_dict(), "dgod": build_checkpoint_metadata(cfg)} | extra, path)
    return path


def test_a_zoo_style_pickle_loads(tmp_path):
    cfg, stock = build_detector(**{"MODEL.META_ARCHITECTURE": "GeneralizedRCNN"})
    arrays = {name: value.numpy() for name, value in stock.state_dict().items()}
    (tmp_path / "zoo.pkl").write_bytes(pickle.dumps({"model": arrays, "__author__": "a zoo"}, protocol=2))
    cfg, model = build_detector()
    load_for_inference(cfg, model, tmp_path / "zoo.pkl")
    assert have_equal_weights(model.state_dict(), stock.state_dict())


def test_a_caffe2_imagenet_pickle_fills_the_backbone(tmp_path):
    narrow = {"MODEL.RESNETS.WIDTH_PER_GROUP": 2, "MODEL.RESNETS.RES2_OUT_CHANNELS": 8}
    cfg, model = build_detector(**narrow, **{"MODEL.BACKBONE.NAME": "build_resnet_fpn_backbone"})
    expected = {n: torch.randn_like(v) for n, v in model.backbone.bottom_up.state_dict().items() if "running" not in n}
    blobs = {"fc1000_w": torch.ones(1000, 64).numpy()}
    for name, value in expected.items():
        name = re.sub(r"\.conv(\d)", lambda match: ".branch2" + "abc"[int(match[1]) - 1], name)
        for detectron2_name, caffe2_name in (
            ("stem.branch2a.norm", "res_conv1.norm"),
            ("stem.branch2a", "conv1"),
            ("shortcut", "branch1"),
            ("norm.weight", "bn_s"),
            ("norm.bias", "bn_b"),
            ("weight", "w"),
        ):
            name = name.replace(detectron2_name, caffe2_name)
        blobs[name.replace(".", "_")] = value.numpy()
    (tmp_path / "R-50.pkl").write_bytes(pickle.dumps(blobs, protocol=2))
    load_for_training(cfg, model, tmp_path / "R-50.pkl")
    assert all(torch.equal(model.backbone.bottom_up.state_dict()[name], expected[name]) for name in expected)


@pytest.mark.parametrize("name", ["bad.pkl", "bad.pth"])
def test_loading_runs_no_code(tmp_path, name):
    class MakesADirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with (tmp_path / name).open("wb") as stream:
        (pickle.dump if name.endswith("pkl") else torch.save)({"model": MakesADirectory()}, stream)
    with pytest.raises(DGODError, match="other than tensors"):
        load_for_inference(*build_detector(), tmp_path / name)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("load", [load_for_inference, load_for_training])
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"MODEL.ROI_BOX_HEAD.FC_DIM": 8}, r"another shape: roi_heads.box_head.fc1.weight \[8, 784\]"),
        ({"MODEL.ROI_BOX_HEAD.NUM_FC": 1}, "2 missing: roi_heads.box_head.fc2"),
        ({"MODEL.ROI_BOX_HEAD.NUM_FC": 3}, "2 not in the model: roi_heads.box_head.fc3"),
        ({"INPUT.FORMAT": "BGR"}, "INPUT.FORMAT BGR, not RGB"),
    ],
)
def test_weights_that_do_not_fit_name_the_difference(tmp_path, load, overrides, message):
    path = save_checkpoint(tmp_path / "other.pth", *build_detector(**overrides))
    with pytest.raises(DGODError, match=message):
        load(*build_detector(), path)


@pytest.mark.parametrize("load", [load_for_inference, load_for_training])
def test_unusable_files_are_refused(tmp_path, load):
    cfg, model = build_detector()
    torch.save({"fc.weight": torch.ones(2)}, tmp_path / "unrelated.pth")
    save_checkpoint(tmp_path / "newer.pth", cfg, model, dgod={"format_version": 99})
    (tmp_path / "truncated.pth").write_bytes((tmp_path / "newer.pth").read_bytes()[:5000])
    for name, message in {
        "absent": "Cannot read",
        "unrelated": "missing",
        "newer": "upgrade",
        "truncated": "damaged",
    }.items():
        with pytest.raises(DGODError, match=message):
            load(cfg, model, tmp_path / f"{name}.pth")


def test_other_classes_fail_for_scoring_and_carry_over_by_name_for_training(tmp_path):
    cfg, old = build_detector(("a", "b", "c"))
    path = save_checkpoint(tmp_path / "old.pth", cfg, old)
    cfg, new = build_detector(("c", "x", "a"))
    with pytest.raises(DGODError, match="trained on classes"):
        load_for_inference(cfg, new, path)
    initial_weight = new.roi_heads.box_predictor.cls_score.weight[1].clone()
    load_for_training(cfg, new, path)
    old, new = old.roi_heads.box_predictor, new.roi_heads.box_predictor
    assert torch.equal(new.cls_score.weight[[0, 2, 3]], old.cls_score.weight[[2, 0, 3]])
    assert torch.equal(new.cls_score.weight[1], initial_weight)
    assert torch.equal(new.bbox_pred.weight[:4], old.bbox_pred.weight[8:])


def test_inference_loads_the_ema_weights_and_needs_no_discriminator(tmp_path):
    cfg, adapted = build_detector(**{"MODEL.META_ARCHITECTURE": "MSDARCNN"})
    averaged = {name: value + 1 for name, value in adapted.state_dict().items()}
    path = save_checkpoint(tmp_path / "adapted.pth", cfg, adapted, ema=averaged)
    cfg, plain = build_detector()
    load_for_inference(cfg, plain, path)
    assert all(torch.equal(value, averaged[name]) for name, value in plain.state_dict().items())
