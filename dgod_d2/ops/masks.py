"""Masks that keep padding out of statistics and losses."""

import torch
from torch import Tensor


def valid_area(sizes: Tensor, feature_map: Tensor, stride: int = 1) -> Tensor:
    """
    Return a mask [B, 1, H, W] of the feature-map locations that start inside their image and not in its padding.

    Args:
        sizes: [B, 2], each image's (height, width) in pixels.
        feature_map: [..., H, W]; only its shape is read.
        stride: the pixels between adjacent locations.
    """
    rows, columns = (torch.arange(length, device=sizes.device) * stride for length in feature_map.shape[-2:])
    return ((rows < sizes[:, :1])[:, :, None] & (columns < sizes[:, 1:])[:, None, :])[:, None]


def masked_mean(
    values: Tensor, mask: Tensor, dim: int | tuple[int, ...] | None = None, keepdim: bool = False
) -> Tensor:
    """Average `values` over `dim` where the broadcast `mask` is True. The result is zero where no element is."""
    count = mask.expand_as(values).sum(dim, keepdim=keepdim)
    return torch.where(mask, values, 0).sum(dim, keepdim=keepdim) / count.clamp(min=1)
