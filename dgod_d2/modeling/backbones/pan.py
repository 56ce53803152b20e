"""YOLOv4's neck (Bochkovskiy et al., 2020): spatial pyramid pooling, then a path aggregation network."""

from collections.abc import Sequence

import torch
from detectron2.layers import Conv2d, ShapeSpec
from detectron2.modeling import Backbone
from torch import Tensor, nn
from torch.nn import functional as F

from dgod_d2.modeling.backbones.stages import Neck

LEVELS = ("p3", "p4", "p5")


class PAN(Neck):
    """
    The neck, with the outputs p3, p4 and p5.

    Args:
        bottom_up: the network below the neck.
        in_features: its three outputs at strides 8, 16 and 32.
        width: the channel count of p3, which doubles at each coarser level; 128 in YOLOv4.
        conv_count: the number of convolutions in each block; 5 in YOLOv4.
    """

    def __init__(self, bottom_up: Backbone, in_features: Sequence[str], width: int, conv_count: int) -> None:
        super().__init__()
        self.bottom_up, self.in_features = bottom_up, tuple(in_features)
        fine, middle, coarse = (bottom_up.output_shape()[name].channels for name in in_features)
        self.widths = (width, 2 * width, 4 * width)
        self.before_pooling = _build_block(coarse, 4 * width, conv_count - 2)
        self.after_pooling = _build_block(16 * width, 4 * width, conv_count - 2)
        self.laterals = nn.ModuleList([build_conv_unit(middle, 2 * width, 1), build_conv_unit(fine, width, 1)])
        self.upward = nn.ModuleList(build_conv_unit(2 * out, out, 1) for out in (2 * width, width))
        self.top_down = nn.ModuleList(_build_block(2 * out, out, conv_count) for out in (2 * width, width))
        self.downward = nn.ModuleList(build_conv_unit(out // 2, out, 3, stride=2) for out in self.widths[1:])
        self.bottom_to_top = nn.ModuleList(_build_block(2 * out, out, conv_count) for out in self.widths[1:])

    @property
    def size_divisibility(self) -> int:
        """The stride of p5."""
        return 32

    def output_shape(self) -> dict[str, ShapeSpec]:
        """Return the channel count and stride of each level."""
        return {name: ShapeSpec(channels=self.widths[i], stride=8 << i) for i, name in enumerate(LEVELS)}

    def merge_features(self, stages: dict[str, Tensor]) -> dict[str, Tensor]:
        """Apply spatial pyramid pooling, the top-down path and the bottom-up path to `stages`."""
        *finer, coarse = (stages[name] for name in self.in_features)
        pooled = [self.before_pooling(coarse)]
        for _ in range(3):  # windows of 5, 9 and 13
            pooled.append(F.max_pool2d(pooled[-1], 5, 1, 2))
        levels = [self.after_pooling(torch.cat(pooled, 1))]
        for stage, lateral, conv, block in zip(finer[::-1], self.laterals, self.upward, self.top_down, strict=True):
            upsampled = F.interpolate(conv(levels[0]), scale_factor=2.0)
            levels.insert(0, block(torch.cat([lateral(stage), upsampled], 1)))
        for index, (conv, block) in enumerate(zip(self.downward, self.bottom_to_top, strict=True)):
            levels[index + 1] = block(torch.cat([conv(levels[index]), levels[index + 1]], 1))
        return dict(zip(LEVELS, levels, strict=True))


def build_conv_unit(in_channels: int, out_channels: int, kernel_size: int, stride: int = 1) -> Conv2d:
    """Build a padded convolution with BatchNorm and a leaky ReLU."""
    norm, activation = nn.BatchNorm2d(out_channels), nn.LeakyReLU(0.1, inplace=True)
    geometry = (kernel_size, stride, kernel_size // 2)
    return Conv2d(in_channels, out_channels, *geometry, bias=False, norm=norm, activation=activation)


def _build_block(in_channels: int, width: int, conv_count: int) -> nn.Sequential:
    """Build 1x1 convolutions to `width` channels, alternating with 3x3 convolutions to `2 * width`."""
    shapes = [(width, 2 * width, 3), (2 * width, width, 1)] * (conv_count // 2)
    units = [build_conv_unit(*shape) for shape in shapes]
    return nn.Sequential(build_conv_unit(in_channels, width, 1), *units)
