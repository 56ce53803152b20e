import pytest
import timm
import torch
from detectron2.modeling import build_model

from dgod_d2 import DGODError
from dgod_d2.modeling.backbones.stages import forward_bottom_up
from dgod_d2.modeling.layers import EdgePaddedConv, InstanceNorm, UpConv
from support.tiny import build_model_config


@pytest.fixture
def create_pretrained_model(monkeypatch):
    """Replaces downloaded weights with seeded random weights and norms that are not the identity."""
    create_model = timm.create_model

    def create_seeded_model(name, **options):
        torch.manual_seed(5)
        model = create_model(name, **options | {"pretrained": False})
        for module in model.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.weight.data.uniform_(0.3, 0.6), module.running_mean.normal_(0, 0.1)
        return model.eval()

    monkeypatch.setattr(timm, "create_model", create_seeded_model)
    return create_seeded_model


@pytest.mark.slow
@pytest.mark.parametrize("name", ["resnet18.tv_in1k", "resnet50.a1_in1k", "swin_tiny_patch4_window7_224.ms_in1k"])
def test_stage_outputs_equal_timm(create_pretrained_model, name):
    cfg = build_model_config("small/source.yaml", {"DGOD.TIMM.NAME": name, "DGOD.TIMM.PRETRAINED": True})
    images = torch.randn(1, 3, 64, 96)
    with torch.no_grad():
        features = forward_bottom_up(build_model(cfg).eval().backbone, images, lambda name, feature: feature)
        options = {"strict_img_size": False} if "swin" in name else {}
        expected = create_pretrained_model(name, features_only=True, **options)(images)[-4:]
    expected = [feature.permute(0, 3, 1, 2) if "swin" in name else feature for feature in expected]
    torch.testing.assert_close(list(features.values()), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_the_c4_head_starts_from_the_pretrained_last_stage(create_pretrained_model):
    cfg = build_model_config("base/r101_c4.yaml", {"DGOD.TIMM.NAME": "resnet18.tv_in1k", "DGOD.TIMM.PRETRAINED": True})
    head = build_model(cfg).roi_heads.res5
    assert torch.equal(head[1].conv2.weight, create_pretrained_model("resnet18.tv_in1k").layer4[1].conv2.weight)


@pytest.mark.slow
def test_freezing_counts_strides_as_for_a_resnet():
    bottom_up = build_model(build_model_config("base/vgg16.yaml")).backbone
    is_trainable = [layer.weight.requires_grad for layer in bottom_up.modules() if isinstance(layer, torch.nn.Conv2d)]
    assert is_trainable == [False] * 4 + [True] * 9


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"INPUT.FORMAT": "BGR", "DGOD.TIMM.PRETRAINED": True}, "Set INPUT.FORMAT RGB"),
        ({"DGOD.TIMM.NAME": "resnot"}, "resnot"),
        ({"DGOD.TIMM.NAME": "resnot", "DGOD.TIMM.PRETRAINED": True}, "resnot"),
        ({"DGOD.COMPONENTS": "Nothing"}, "Choose from: .*SelfTraining"),
        ({"MODEL.ROI_HEADS.NAME": "CascadeROIHeads"}, "does not support"),
        ({"MODEL.ROI_HEADS.NAME": "MSDAROIHeads"}, "image-level discriminator"),
        ({"MODEL.META_ARCHITECTURE": "MSDARCNN", "DGOD.MSDA.FEATURES": "res9"}, "no feature 'res9'"),
    ],
)
def test_invalid_config_values_raise_a_specific_error(overrides, message):
    with pytest.raises(DGODError, match=message):
        build_model(build_model_config("small/source.yaml", overrides))


def test_a_frozen_transformer_outputs_four_scales_and_gets_no_gradient():
    overrides = {"MODEL.BACKBONE.NAME": "build_frozen_vit_fpn_backbone", "DGOD.TIMM.NAME": "test_vit"}
    backbone = build_model(build_model_config("small/source.yaml", overrides)).train().backbone
    features = backbone(torch.rand(1, 3, 64, 96))
    assert [tuple(features[f"p{level}"].shape[2:]) for level in range(2, 6)] == [(16, 24), (8, 12), (4, 6), (2, 3)]
    sum(level.sum() for level in features.values()).backward()
    trained = {name: parameter.grad is not None for name, parameter in backbone.named_parameters()}
    assert all(has_gradient != name.startswith("bottom_up.model.") for name, has_gradient in trained.items())
    assert not backbone.bottom_up.model.training


def test_the_optimized_layers_equal_torch():
    x = torch.randn(2, 3, 6, 7).contiguous(memory_format=torch.channels_last)
    for layer in (UpConv(3, 5, 4, 2, 1), EdgePaddedConv(3, 5, 3, 2, 1, padding_mode="reflect")):
        torch.testing.assert_close(layer(x), type(layer).__base__.forward(layer, x))
    torch.testing.assert_close(InstanceNorm()(x), torch.nn.functional.instance_norm(x))
