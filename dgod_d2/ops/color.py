"""Color arithmetic on batches of images."""

from torch import Tensor


def compute_luma(images: Tensor, bgr: bool = False) -> Tensor:
    """Return the ITU-R BT.601 luma [B, 1, H, W] of `images` [B, 3, H, W], which are RGB unless `bgr` is set."""
    red, green, blue = images.split(1, 1)[:: -1 if bgr else 1]
    return (0.299 * red).add(green, alpha=0.587).add(blue, alpha=0.114)
