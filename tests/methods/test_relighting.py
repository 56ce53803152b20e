"""Relighting of source images with a target image's illumination and noise."""

import pytest
import torch
from detectron2.modeling import build_model

from dgod_d2 import COMPONENT_REGISTRY, Component, DGODError
from dgod_d2.methods.relighting import relight
from support.tiny import build_model_config, make_random_input

ALL_VALID = torch.ones(16, 1, 128, 160, dtype=torch.bool)


@COMPONENT_REGISTRY.register()
class ImageRecorder(Component):
    def transform_images(self, images, step):
        self.images, self.step = images, step
        return images


def draw_ship_images(color, ship, noise=0.0):
    images = torch.tensor(color).view(1, 3, 1, 1).repeat(16, 1, 128, 160)
    images[..., ship[0] : ship[0] + 8, ship[1] : ship[1] + 12] = 250
    return (images * (noise * torch.randn(16, 1, 128, 160)).exp()).clamp(max=255)


def test_objects_come_from_source_and_illumination_color_and_noise_from_target():
    torch.manual_seed(0)
    relit = relight(
        draw_ship_images([60.0, 120, 140], (20, 30)),
        ALL_VALID,
        draw_ship_images([20.0] * 3, (100, 120), 0.3),
        ALL_VALID,
    )
    water = relit[..., 70:90, 60:100]
    assert relit[..., 20:28, 30:42].mean() > 3 * water.mean()
    assert relit[..., 100:108, 120:132].mean() < 1.2 * water.mean()
    assert water.median() == pytest.approx(20, abs=2)
    assert water.log().std((2, 3)).mean() == pytest.approx(0.26, abs=0.08)
    torch.testing.assert_close(relit[:, 0], relit[:, 2], atol=0.1, rtol=0)


def test_padding_is_ignored_and_small_target_illuminates_entire_source():
    source, target, valid = (
        draw_ship_images([90.0, 100, 80], (20, 30)),
        draw_ship_images([30.0, 20, 10], (4, 4)),
        ALL_VALID.clone(),
    )
    valid[..., 32:, :] = valid[..., 32:] = False
    results = []
    for padding in (0, 255):
        torch.manual_seed(0)
        results.append(relight(source, ALL_VALID, target.masked_fill(~valid, padding), valid))
    torch.testing.assert_close(*results)
    assert results[0][:, 0, -1, -1].mean() == pytest.approx(35, abs=6)


@pytest.mark.parametrize("levels", [(0.0, 0.0), (0.0, 255.0), (255.0, 0.0)])
def test_constant_images_take_target_intensity(levels):
    source, target = (torch.full((16, 3, 128, 160), level) for level in levels)
    torch.testing.assert_close(relight(source, ALL_VALID, target, ALL_VALID), target, atol=0.1, rtol=0)


@pytest.mark.parametrize(("name", "expected_batch_size"), [("source", 4), ("msda", 6)])
def test_only_source_images_change_and_unused_target_images_skip_backbone(name, expected_batch_size):
    overrides = {"DGOD.COMPONENTS": ("Relighting", "ImageRecorder"), "DGOD.TIMM.NAME": "test_resnet"}
    model = build_model(build_model_config(f"small/{name}.yaml", overrides))
    inputs = [make_random_input(64, 96, boxes) for boxes in (1, 1, 1, 1, None, None)]
    assert sum(model(inputs).values()).isfinite()
    recorder = model.components["ImageRecorder"]
    changed = [not torch.equal(after, x["image"].float()) for after, x in zip(recorder.images, inputs, strict=True)]
    assert (sum(changed[:4]), sum(changed[4:])) == (2, 0)
    assert len(recorder.step.features["res5"]) == expected_batch_size
    model(inputs[:4])
    assert torch.equal(recorder.images, torch.stack([x["image"] for x in inputs[:4]]).float())


def test_fraction_out_of_range_is_rejected():
    with pytest.raises(DGODError, match="SHARE"):
        build_model(
            build_model_config("small/source.yaml", {"DGOD.COMPONENTS": "Relighting", "DGOD.RELIGHTING.SHARE": 2.0})
        )
