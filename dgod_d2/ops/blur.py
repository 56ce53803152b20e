"""Gaussian blur with a different standard deviation for each image."""

import torch
from torch import Tensor
from torch.nn import functional as F

_RADIUS = 4


def gaussian_blur(images: Tensor, sigma: Tensor) -> Tensor:
    """Blur zero-padded `images` [B, C, H, W] with `sigma` [B, 1, 1, 1]. The 9-pixel kernel suits `sigma` up to 2."""
    offsets = torch.arange(-_RADIUS, _RADIUS + 1, device=images.device)
    kernels = (-0.5 * (offsets / sigma.clamp(min=0.01)) ** 2).softmax(3).repeat_interleave(images.shape[1], 0)
    planes = images.flatten(0, 1)[None]
    planes = F.conv2d(planes, kernels, padding=(0, _RADIUS), groups=len(kernels))
    planes = F.conv2d(planes, kernels.transpose(2, 3), padding=(_RADIUS, 0), groups=len(kernels))
    return planes[0].unflatten(0, images.shape[:2])


def masked_blur(images: Tensor, valid: Tensor, sigma: Tensor) -> Tensor:
    """Apply `gaussian_blur` over the `valid` [B, 1, H, W] pixels only, so that padding does not darken the edges."""
    blurred = gaussian_blur(torch.cat([images * valid, valid], 1), sigma)
    return blurred[:, :-1] / blurred[:, -1:].clamp(min=1e-6)
