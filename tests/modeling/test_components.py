import pytest
import torch
from detectron2.modeling import build_model
from torch.nn import functional as F

from dgod_d2 import COMPONENT_REGISTRY, Component
from dgod_d2.modeling.batch import PaddedShape, pack_batch
from dgod_d2.modeling.components import Step
from support.tiny import build_model_config, make_random_input

MSDA = {"DGOD.TIMM.NAME": "test_resnet", "DGOD.FAST.BF16": False, "MODEL.ROI_HEADS.NAME": "MSDAROIHeads"}


@COMPONENT_REGISTRY.register()
class ZeroRes3(Component):
    def transform_feature(self, name, feature, step):
        return feature * (name != "res3")


def make_inputs():
    return [make_random_input(64, 96, 3), make_random_input(64, 64), make_random_input(40, 96, 2)]


def pack_images(samples, padded_shape):
    return pack_batch(samples, padded_shape, torch.device("cpu"), ())


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["res3", "res4", "res5", "instance"])
def test_gradient_reversal_negates_and_scales_the_backbone_gradient(loss):
    gradients = []
    for reversal in (0.1, -1.0):  # -1 disables the reversal
        torch.manual_seed(0)
        model = build_model(build_model_config("small/msda.yaml", MSDA | {"DGOD.MSDA.REVERSAL": reversal}))
        model(make_inputs())[f"loss_domain_{loss}"].backward()
        gradients.append(model.backbone.bottom_up.model.layer2[0].downsample[1].weight.grad)
    assert gradients[1].any()
    torch.testing.assert_close(gradients[0], -0.1 * gradients[1], atol=1e-8, rtol=1e-3)


def test_the_domain_loss_equals_a_reference_loop_and_ignores_padding():
    model = build_model(
        build_model_config("small/msda.yaml", MSDA | {"DGOD.MSDA.FEATURES": "res3", "DGOD.MSDA.WEIGHT": 0.1})
    )
    alignment, samples = model.components.MultiscaleAlignment, make_inputs()
    step = Step(pack_images(samples, PaddedShape(96, 128, 1)), features={"res3": torch.randn(3, 48, 12, 16)})
    alignment.add_losses(step)
    by_domain = {0.0: [], 1.0: []}
    for sample, feature in zip(samples, step.features["res3"], strict=True):
        height, width = (length // 8 for length in sample["image"].shape[1:])
        label = float("instances" not in sample)
        for logit in alignment.discriminators.res3(feature[None, :, :height, :width]).flatten():
            by_domain[label].append(F.binary_cross_entropy(logit.sigmoid(), torch.tensor(label)))
    expected = sum(sum(losses) / len(losses) for losses in by_domain.values()) / 2
    torch.testing.assert_close(step.losses["loss_domain_res3"], 0.1 * expected)


def test_detection_losses_exclude_unlabeled_images_and_metrics():
    overrides = {"MODEL.RPN.BATCH_SIZE_PER_IMAGE": 9999, "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 200}
    model, samples = build_model(build_model_config("small/msda.yaml", MSDA | overrides)), make_inputs()
    mixed_losses, labeled_losses = model(samples), model([samples[0], samples[2]])
    for name in ("loss_cls", "loss_box_reg", "loss_rpn_cls", "loss_rpn_loc"):
        torch.testing.assert_close(mixed_losses[name], labeled_losses[name])
    assert all(name.startswith("loss") for name in mixed_losses)
    assert 0 <= model.metrics["domain_accuracy/instance"] <= 1


@pytest.mark.parametrize("backbone_name", ["resnet18", "test_resnet"])
def test_later_stages_read_the_transformed_feature(backbone_name):
    model = build_model(
        build_model_config("small/source.yaml", {"DGOD.TIMM.NAME": backbone_name, "DGOD.COMPONENTS": "ZeroRes3"})
    ).eval()
    step = Step(pack_images([make_random_input(64, 64), make_random_input(64, 64)], PaddedShape(64, 64, 1)))
    model.extract_features(step, 2)
    assert not torch.equal(*step.features["res2"])
    assert torch.equal(*step.features["res5"])


def test_strong_augmentation_changes_images_but_never_reads_padding():
    overrides = {"DGOD.TIMM.NAME": "test_resnet", "DGOD.COMPONENTS": "StrongAugmentation"}
    strong = build_model(build_model_config("small/source.yaml", overrides)).components.StrongAugmentation
    samples, results = [make_random_input(40, 50) for _ in range(12)], []
    for padded_shape in (PaddedShape(40, 50, 1), PaddedShape(64, 96, 1)):
        torch.manual_seed(1)
        step = Step(pack_images(samples, padded_shape))
        results.append(strong.transform_images(step.batch.images.float(), step)[..., :40, :50])
    torch.testing.assert_close(*results, atol=0.01, rtol=0)
    change = (results[0] - torch.stack([sample["image"] for sample in samples])).abs().mean((1, 2, 3))
    assert (change > 1).sum() >= 9
    assert results[0].min() >= 0 and results[0].max() <= 255.01


def test_label_smoothing_equals_torch():
    model = build_model(
        build_model_config("small/source.yaml", {"DGOD.TIMM.NAME": "test_resnet", "DGOD.FAST.BF16": False})
    )
    model.roi_heads.box_predictor.cls_score.bias.data.normal_()
    sample = make_random_input(64, 64, 3)
    sample["instances"].label_smoothing = torch.full((3,), 0.1)
    step = Step(pack_batch([sample], PaddedShape(64, 64, 3), model.device, [sample["instances"]]))
    model.compute_head_losses(model.extract_features(step, 1), step)
    regions = step.regions
    expected = F.cross_entropy(regions.logits[regions.valid], regions.classes[regions.valid], label_smoothing=0.1)
    torch.testing.assert_close(step.losses["loss_cls"], expected)
