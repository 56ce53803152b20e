"""An augmentation that gives source images the illumination and noise of target images. Boxes are unchanged."""

import math

import torch
from detectron2.config import CfgNode
from torch import Tensor
from torch.nn import functional as F

from dgod_d2.config import config_section, require_range
from dgod_d2.modeling.components import COMPONENT_REGISTRY, Component, DetectorShapes, Step, declare_component_condition
from dgod_d2.ops import masked_mean, valid_area
from dgod_d2.ops.blur import gaussian_blur

_LOG_OFFSET = 8.0  # added before the logarithm, so that the darkest levels do not dominate
_MAX_INTENSITY = 400.0  # applied before the noise, so that overexposed regions keep their noise
_GLARE_THRESHOLD = 1.5  # relative to the illumination
_POOL_SIZE = 32  # in pixels; the illumination is a mean over 3 x 3 such windows
# Ranges that are sampled per image.
_CONTRAST = (1.0, 3.0)  # the exponent of the detail
_GLARE_SIGMA = (1.0, 2.5)  # the glare's sigma, in pixels
_NOISE_SIGMA = (0.3, 1.6)  # the sigma of the noise's blur, in pixels
_NOISE_STRENGTH = (0.5, 1.2)  # relative to the target image's noise level


@config_section
def add_relighting_config(cfg: CfgNode) -> None:
    """Relighting, which gives source images the illumination and noise of target images in their batch."""
    relighting_cfg = cfg.DGOD.RELIGHTING = CfgNode()
    relighting_cfg.START = 0.0  # the fraction of SOLVER.MAX_ITER before relighting starts
    relighting_cfg.SHARE = 0.333  # the fraction of the batch that is relit; only source images are selected
    declare_component_condition("DGOD.RELIGHTING", "Relighting")


@COMPONENT_REGISTRY.register()
class Relighting(Component):
    """Models a log image as illumination + detail + noise, and keeps only the source image's detail."""

    fixed_shape = True
    aligns_domains = True
    uses_target_features = False
    start_key = "DGOD.RELIGHTING.START"

    def __init__(self, cfg: CfgNode, shapes: DetectorShapes) -> None:
        super().__init__(cfg, shapes)
        self.fraction = cfg.DGOD.RELIGHTING.SHARE
        require_range(cfg, "DGOD.RELIGHTING", SHARE="(0, 1]")

    def transform_images(self, images: Tensor, step: Step) -> Tensor:
        """Relight randomly selected source `images` [B, 3, H, W], each from a random target image of the batch."""
        is_target, count = step.batch.is_target, math.ceil(self.fraction * len(images))
        indices = torch.rand_like(step.batch.sizes[:, 0]).masked_fill(is_target, -1).topk(count).indices
        partners = torch.rand(count, len(images), device=images.device).masked_fill(~is_target, -1).argmax(1)
        valid = valid_area(step.batch.sizes, images)
        with torch.autocast(images.device.type, enabled=False):
            originals = images[indices]
            relit = relight(originals, valid[indices], step.batch.images[partners].float(), valid[partners])
        is_pair = ~is_target[indices] & is_target[partners]
        return images.index_copy(0, indices, torch.where(is_pair[:, None, None, None], relit, originals))


def relight(source: Tensor, valid: Tensor, target: Tensor, target_valid: Tensor) -> Tensor:
    """
    Return `source` with the illumination, saturation and noise level of `target`.

    Args:
        source, target: paired images [B, 3, H, W] in 0..255.
        valid, target_valid: their masks [B, 1, H, W], False on padding.
    """
    contrast, glare_sigma, noise_sigma, strength = (
        source.new_empty(len(source), 1, 1, 1).uniform_(*bounds)
        for bounds in (_CONTRAST, _GLARE_SIGMA, _NOISE_SIGMA, _NOISE_STRENGTH)
    )
    noise_level = strength * _estimate_noise_level(target, target_valid)
    source, target = ((images.contiguous() + _LOG_OFFSET).log() for images in (source, target))
    detail, illumination = source - _estimate_illumination(source, valid), _estimate_illumination(target, target_valid)
    gray = detail.mean(1, keepdim=True)
    saturation = (_compute_chroma(target, target_valid) / _compute_chroma(source, valid).clamp(min=1e-3)).clamp(max=1)
    relit = torch.addcmul(illumination + gray * (contrast - saturation), detail, saturation).exp()
    # Glare spreads beyond a bright object while its box does not. Without it, predicted boxes are too large.
    glare = (relit - _GLARE_THRESHOLD * illumination.exp()).mean(1, keepdim=True).clamp(0, _MAX_INTENSITY) * valid
    relit = (relit - _LOG_OFFSET + gaussian_blur(glare, glare_sigma)).clamp(0, _MAX_INTENSITY)
    noise = gaussian_blur(torch.randn_like(gray), noise_sigma)
    return (relit * (noise * (noise_level / noise.std((2, 3), keepdim=True))).exp()).clamp(max=255)


def _estimate_illumination(images: Tensor, valid: Tensor) -> Tensor:
    """A local mean. Deep in the padding it is the global mean, since the paired image may be larger."""
    pooled = F.avg_pool2d(torch.cat([images * valid, valid], 1), _POOL_SIZE, ceil_mode=True)
    pooled = F.avg_pool2d(F.pad(pooled, (1, 1, 1, 1)), 3, 1) + 1e-3 * pooled.mean((2, 3), keepdim=True)
    return F.interpolate(pooled[:, :-1] / pooled[:, -1:], images.shape[2:], mode="bilinear")


def _compute_chroma(images: Tensor, valid: Tensor) -> Tensor:
    images, valid = images[..., ::4, ::4], valid[..., ::4, ::4]
    return masked_mean((images - images.mean(1, keepdim=True)).abs(), valid, (1, 2, 3), keepdim=True)


def _estimate_noise_level(images: Tensor, valid: Tensor) -> Tensor:
    """The relative noise level from differences of nearby pixels. Averaging their square roots suppresses edges."""
    gray = (images[..., ::4, ::2].mean(1, keepdim=True) + 1).log()
    return masked_mean(gray.diff().abs().sqrt(), valid[..., ::4, 2::2], (2, 3), keepdim=True).square()
