"""Equivalents of torch layers, with the same parameters and results, that avoid its slow CPU paths."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class UpConv(nn.ConvTranspose2d):
    """`nn.ConvTranspose2d` that adds its bias separately: with a bias, oneDNN takes 5 to 14 times as long in bf16."""

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        """Upsample `x` [B, C, H, W]."""
        assert self.bias is not None
        x = F.conv_transpose2d(x, self.weight, None, self.stride, self.padding)  # type: ignore[arg-type]
        return x + self.bias.to(x.dtype).view(-1, 1, 1)


class EdgePaddedConv(nn.Conv2d):
    """`nn.Conv2d` for a `padding_mode` other than zeros, which autocast would otherwise pad in float32."""

    def forward(self, x: Tensor) -> Tensor:
        """Pad and convolve `x` [B, C, H, W]."""
        with torch.autocast(x.device.type, enabled=False):
            x = F.pad(x, self._reversed_padding_repeated_twice, self.padding_mode)
        return F.conv2d(x, self.weight, self.bias, self.stride)


class InstanceNorm(nn.Module):
    """Instance normalization without parameters. `nn.InstanceNorm2d` loses the channels-last memory format."""

    def forward(self, x: Tensor) -> Tensor:
        """Normalize each channel of each image in `x` [B, C, H, W]."""
        if x.is_cpu:  # on a CPU, group norm's backward pass takes 50 times as long
            images = [torch.batch_norm(image, None, None, None, None, True, 0, 1e-5, False) for image in x.split(1)]
            return torch.cat(images)
        return F.group_norm(x, x.shape[1])
