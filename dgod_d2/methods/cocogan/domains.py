"""The paper's four domains, rendered from grayscale images."""

import cv2
import numpy as np
import torch
from detectron2.config import CfgNode
from torch import Tensor

from dgod_d2.data.imaging.images import read_image
from dgod_d2.errors import DGODError
from dgod_d2.methods.cocogan.image_sets import IMAGE_SIZE, list_image_files, locate_image_set

_CHANNELS = {"grey": 1, "negative": 1, "edge": 1, "colour": 3, "own": 3}
_CANNY_THRESHOLDS = (100, 200)


def get_channel_count(domain: str) -> int:
    """Return the channel count of images in `domain`. Raises `DGODError` for an unknown domain."""
    if domain not in _CHANNELS:
        raise DGODError(f"{domain!r} is not a CoCoGAN domain. Choose from: {', '.join(_CHANNELS)}.")
    return _CHANNELS[domain]


def render_domain(cfg: CfgNode, images: np.ndarray, domain: str, seed: int) -> Tensor:
    """
    Render RGB `images` [N, 28, 28, 3] in `domain`, as uint8 [N, C, 28, 28].

    The domain "own" leaves the pixels unchanged. `seed` selects the backgrounds of the domain "colour".
    """
    if get_channel_count(domain) == 1 or domain == "colour":
        gray = cv2.cvtColor(images.reshape(-1, IMAGE_SIZE, 3), cv2.COLOR_RGB2GRAY)
        images = gray.reshape(-1, IMAGE_SIZE, IMAGE_SIZE, 1)
    if domain == "negative":
        images = 255 - images
    elif domain == "edge":
        images = np.stack([cv2.Canny(image, *_CANNY_THRESHOLDS) for image in images])[..., None]
    elif domain == "colour":
        backgrounds = _sample_photo_crops(cfg.DGOD.COCOGAN.PHOTOS, len(images), np.random.default_rng(seed))
        images = np.maximum(images, backgrounds) - np.minimum(images, backgrounds)
    return torch.from_numpy(images).permute(0, 3, 1, 2)


def _sample_photo_crops(entry: str, count: int, rng: np.random.Generator) -> np.ndarray:
    files = list_image_files(locate_image_set(entry))
    crops = np.empty((count, IMAGE_SIZE, IMAGE_SIZE, 3), np.uint8)
    file_indices = rng.integers(len(files), size=count)
    for index in np.unique(file_indices):  # one photo in memory at a time
        photo = read_image(files[index])
        if min(photo.shape[:2]) < IMAGE_SIZE:
            raise DGODError(f"The background {files[index]} is smaller than {IMAGE_SIZE} x {IMAGE_SIZE} pixels.")
        for crop_index in np.flatnonzero(file_indices == index):
            top, left = rng.integers(np.subtract(photo.shape[:2], IMAGE_SIZE - 1))
            crops[crop_index] = photo[top : top + IMAGE_SIZE, left : left + IMAGE_SIZE]
    return crops
