"""Style spaces. A style is a parameter vector that changes a feature map's statistics or an image's pixels."""

import torch
from torch import Tensor
from torch.nn import functional as F

from dgod_d2.ops import masked_mean
from dgod_d2.ops.color import compute_luma


class StyleSpace:
    """The interface of a style parameterization with P parameters."""

    def create_initial_style(self, source: Tensor) -> Tensor:
        """Return the initial style [P] for source images or feature maps [N, C, H, W]."""
        raise NotImplementedError

    def clamp_styles(self, styles: Tensor) -> Tensor:
        """Project `styles` [N, P] onto the valid parameter range."""
        raise NotImplementedError

    def apply(self, x: Tensor, valid: Tensor, styles: Tensor, strength: Tensor) -> Tensor:
        """
        Restyle each of `x` [B, C, H, W] by its row of `styles` [B, P].

        `valid` [B, 1, H, W] is False on padding. A `strength` [B, 1] of 0 is the identity.
        """
        raise NotImplementedError


def compute_channel_statistics(maps: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and standard deviation [B, C] of `maps` [B, C, H, W] over `valid` [B, 1, H, W]."""
    maps = maps.float()
    mean = masked_mean(maps, valid, (2, 3), keepdim=True)
    return mean[..., 0, 0], (masked_mean((maps - mean) ** 2, valid, (2, 3)) + 1e-5).sqrt()


class ScaleAndShift(StyleSpace):
    """The authors' implementation: a style is (mu, sigma), applied to the unnormalized map."""

    def create_initial_style(self, source: Tensor) -> Tensor:
        """Return the identity: mu 0 and sigma 1."""
        return torch.cat([source.new_zeros(source.shape[1]), source.new_ones(source.shape[1])]).float()

    def clamp_styles(self, styles: Tensor) -> Tensor:
        """Clamp sigma at 0."""
        mu, sigma = styles.chunk(2, 1)
        return torch.cat([mu, sigma.clamp(min=0)], 1)

    def apply(self, x: Tensor, valid: Tensor, styles: Tensor, strength: Tensor) -> Tensor:
        """Apply the per-channel affine transform, interpolated with the identity by `strength`."""
        shift, scale = self._compute_affine(x, valid, *styles.chunk(2, 1))
        shift, scale = (term[..., None, None].to(x.dtype) for term in (shift * strength, 1 + (scale - 1) * strength))
        return torch.addcmul(shift, x, scale)

    def _compute_affine(self, x: Tensor, valid: Tensor, mu: Tensor, sigma: Tensor) -> tuple[Tensor, Tensor]:
        return mu, sigma


class AdaIN(ScaleAndShift):
    """Eq. 4-5: (mu, sigma) replace the map's statistics. A strength below 1 interpolates between the two."""

    def create_initial_style(self, source: Tensor) -> Tensor:
        """Return the mean channel statistics of `source`."""
        valid = torch.ones_like(source[:, :1], dtype=torch.bool)
        return torch.cat(compute_channel_statistics(source, valid), 1).mean(0)

    def _compute_affine(self, x: Tensor, valid: Tensor, mu: Tensor, sigma: Tensor) -> tuple[Tensor, Tensor]:
        mean, std = compute_channel_statistics(x, valid)
        return mu - mean * sigma / std, sigma / std


# The minimum of each pixel style parameter. The maximum is 1, and 0 is the identity.
CONTROLS = {
    "exposure": -1,
    "exposure_at_top": -1,
    "gamma": -1,
    "saturation": -1,
    "warmth": -1,
    "tint": -1,
    "softness": -1,
    "outlines": 0,
    "haze_at_top": 0,
    "haze_at_bottom": 0,
    "haze_brightness": -1,
    "grain": 0,
    "mottle": 0,
}


class PixelStyles(StyleSpace):
    """Tone, color, haze, blur and noise on RGB in 0..255. These styles suit any backbone and can be previewed."""

    def create_initial_style(self, source: Tensor) -> Tensor:
        """Return the identity: all zeros."""
        return torch.zeros(len(CONTROLS), device=source.device)

    def clamp_styles(self, styles: Tensor) -> Tensor:
        """Clamp each parameter to its range in `CONTROLS`."""
        return styles.clamp(max=1).maximum(styles.new_tensor(list(CONTROLS.values())))

    def apply(self, x: Tensor, valid: Tensor, styles: Tensor, strength: Tensor) -> Tensor:
        """Apply `styles`, scaled by `strength`, in float32."""
        with torch.autocast(x.device.type, enabled=False):
            control = dict(zip(CONTROLS, (styles * strength).T[..., None, None, None], strict=True))
            rows = valid.any(3, keepdim=True)
            top = 1 - rows.cumsum(2) / rows.sum(2, keepdim=True)  # 1 in the first row, 0 in the last
            x = _adjust_detail(x.contiguous() / 255, valid, control)
            # Noise precedes the lighting, so that darkness and haze attenuate it and it never masks the scene.
            x = (x + _sample_noise(x, control)).clamp(1e-4, 1)
            return _adjust_lighting(x, top, control).clamp(max=1) * 255


def _adjust_detail(x: Tensor, valid: Tensor, control: dict[str, Tensor]) -> Tensor:
    """Saturation, blur and outlines. Detail is computed in grayscale, at a third of the cost."""
    gray = compute_luma(x)
    pooled = F.avg_pool2d(torch.cat([gray * valid, valid], 1), (1, 5), 1, (0, 2))
    pooled = F.avg_pool2d(pooled, (5, 1), 1, (2, 0))
    detail = gray - pooled[:, :1] / pooled[:, 1:].clamp(min=1e-6)
    saturation = 1 + control["saturation"]
    softening = 0.6 * control["softness"] * detail  # removing all detail would erase small objects
    change = gray * (1 - saturation) - softening - 4 * control["outlines"] * (-detail).relu()
    return torch.addcmul(change, x, saturation)


def _adjust_lighting(x: Tensor, top: Tensor, control: dict[str, Tensor]) -> Tensor:
    """Haze follows Koschmieder's model, with the height in the image as a proxy for distance."""
    warmth, tint = control["warmth"], control["tint"]
    color = torch.cat([0.25 * warmth, 0.08 * tint, -0.25 * warmth], 1).exp()
    stops = control["exposure"] + control["exposure_at_top"] * top
    gain = (1.5 * F.leaky_relu(-stops, 0.2).neg()).exp()  # brightening would soon clip all detail away
    transmission = (-1.6 * torch.lerp(control["haze_at_bottom"], control["haze_at_top"], top)).exp()
    airlight = 0.5 + 0.48 * control["haze_brightness"]
    curved = (x.log() * control["gamma"].exp()).exp()
    return torch.addcmul(color * airlight * (1 - transmission), curved, color * gain * transmission)


def _sample_noise(x: Tensor, control: dict[str, Tensor]) -> Tensor:
    height, width = x.shape[2:]
    blotches = F.interpolate(torch.randn_like(x[:, :1, ::6, ::6]), (height, width), mode="bilinear")
    return 0.15 * control["grain"] * (torch.rand_like(blotches) - 0.5) + 0.06 * control["mottle"] * blotches


SPACES: dict[str, StyleSpace] = {"adain": AdaIN(), "scale_shift": ScaleAndShift(), "pixels": PixelStyles()}
