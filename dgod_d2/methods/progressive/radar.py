"""A fixed, randomized model of radar imaging. A short GAN run learns neither speckle nor bright hulls."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from dgod_d2.ops.blur import gaussian_blur, masked_blur

# Ranges that are sampled per image. Amplitudes are relative to the level that saturates the image.
_CONTRAST = (1.0, 2.0)  # the exponent of the reflectivity, since land is brighter than water
_LOG_ECHO = (-1.0, 1.0)  # the log amplitude that a hull adds at its center line, regardless of its color
_SIDELOBES = (-1.0, 3.0)  # relative to the echo; none below zero
_PSF_SIGMA = (0.4, 1.6)  # the sigma of the point spread function, in pixels
_SPECKLE = (0.3, 1.0)  # 1 is single-look speckle, and smaller values approximate multi-looking

_MAX_REFLECTIVITY = 3.0
_SCATTERER_SIZE = 4  # in pixels
_GLINT_COUNT = 2  # the mean number of strong scatterers per image
_SIDELOBE_RADIUS = 56


def simulate_radar_image(log_reflectivity: Tensor, ships: Tensor | None = None) -> Tensor:
    """Return amplitudes in 0..1 for `log_reflectivity` [B, C, H, W] and the echo strength `ships` [B, 1, H, W]."""
    count, _, height, width = log_reflectivity.shape
    contrast, echo, sidelobes, psf_sigma, strength = (
        log_reflectivity.new_empty(count, 1, 1, 1).uniform_(*bounds)
        for bounds in (_CONTRAST, _LOG_ECHO, _SIDELOBES, _PSF_SIGMA, _SPECKLE)
    )
    with torch.autocast(log_reflectivity.device.type, enabled=False):
        stretched = torch.lerp(log_reflectivity.mean((1, 2, 3), keepdim=True), log_reflectivity, contrast)
        reflectivity = _MAX_REFLECTIVITY * (stretched - math.log(_MAX_REFLECTIVITY)).sigmoid()
        if ships is not None:
            echoes = _simulate_scatterers(ships) + sidelobes.clamp(min=0) * _simulate_sidelobes(ships)
            reflectivity = reflectivity + echo.exp() * echoes
        # The modulus of a complex Gaussian field is Rayleigh, as fully developed speckle is.
        field = gaussian_blur(log_reflectivity.new_empty(count, 2, height, width).normal_(), psf_sigma)
        speckle = field.square().sum(1, keepdim=True).sqrt()
        speckle = 1 + strength * (speckle / speckle.mean((2, 3), keepdim=True) - 1)
        return (masked_blur(reflectivity, torch.ones_like(speckle), psf_sigma) * speckle).clamp(max=1)


def _simulate_scatterers(ships: Tensor) -> Tensor:
    """A hull's echo, modulated by spatially correlated log-normal noise."""
    noise = torch.randn_like(ships[..., ::_SCATTERER_SIZE, ::_SCATTERER_SIZE])
    return ships * (1.3 * F.interpolate(noise, ships.shape[-2:], mode="bilinear")).exp()


def _simulate_sidelobes(ships: Tensor) -> Tensor:
    """Sidelobe streaks along range and azimuth from a few random points of the ships."""
    glints = (torch.rand_like(ships) * ships.sum((2, 3), keepdim=True) < _GLINT_COUNT * ships).float()
    distance = torch.arange(-_SIDELOBE_RADIUS, _SIDELOBE_RADIUS + 1, device=ships.device).abs()
    taps = ((1 - distance / _SIDELOBE_RADIUS) / (1 + distance / 6)).view(1, 1, 1, -1)
    return F.conv2d(glints, taps, padding="same") + F.conv2d(glints, taps.mT, padding="same")
