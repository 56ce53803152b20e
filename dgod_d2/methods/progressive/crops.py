"""The crops that OSGAN trains on."""

from typing import Any

import cv2
import numpy as np
import torch
from detectron2.config import CfgNode

from dgod_d2.data.imaging.tiles import read_record
from dgod_d2.data.records import Record
from dgod_d2.methods.progressive.ship_masks import append_ship_channel

_POOL_SIZE = 8  # in pixels; averaging over such windows suppresses speckle and preserves ships


def read_gan_input(cfg: CfgNode, record: Record) -> np.ndarray:
    """Read `record` as RGB uint8 [H, W, 3]. DGOD.OSGAN.RADAR_MODEL appends a ship mask as a fourth channel."""
    image = read_record(cfg, record)
    return append_ship_channel(image, record) if cfg.DGOD.OSGAN.RADAR_MODEL else image


class CropMapper:
    """Crops both domains by the same label-free rule; otherwise the GAN would learn to erase ships."""

    def __init__(self, cfg: CfgNode) -> None:
        self.cfg, self.gan_cfg = cfg, cfg.DGOD.OSGAN

    def __call__(self, record: Record) -> dict[str, Any]:
        """Return "crops": uint8 [CROPS_PER_IMAGE, CROP_SIZE, CROP_SIZE, C], randomly flipped and rotated."""
        crop_size = self.gan_cfg.CROP_SIZE
        image = read_gan_input(self.cfg, record)
        if min(image.shape[:2]) < crop_size:
            image = np.pad(image, [(0, max(crop_size - size, 0)) for size in image.shape[:2]] + [(0, 0)], "symmetric")
        max_offset = np.subtract(image.shape[:2], crop_size)
        crops = []
        salience = _compute_salience(image) if self.gan_cfg.SALIENT_FRACTION else None
        for _ in range(self.gan_cfg.CROPS_PER_IMAGE):
            corner = np.random.randint(max_offset + 1)
            if salience is not None and np.random.random() < self.gan_cfg.SALIENT_FRACTION:
                location = np.unravel_index(np.random.choice(salience.size, p=salience.ravel()), salience.shape)
                corner = np.multiply(location, _POOL_SIZE) - np.random.randint(crop_size // 4, 3 * crop_size // 4, 2)
            top, left = corner.clip(0, max_offset)
            crop = image[top : top + crop_size, left : left + crop_size]
            crops.append(np.rot90(crop[:, :: np.random.choice([-1, 1])], np.random.randint(4)))
        return {"crops": torch.from_numpy(np.stack(crops)), "file_name": record["file_name"]}


def _compute_salience(image: np.ndarray) -> np.ndarray:
    """A distribution over pooled locations that favors those far from the image's median brightness."""
    gray = cv2.cvtColor(image[..., :3], cv2.COLOR_RGB2GRAY)
    pooled = cv2.resize(gray, None, fx=1 / _POOL_SIZE, fy=1 / _POOL_SIZE, interpolation=cv2.INTER_AREA).astype(float)
    weights = (pooled - np.median(pooled)) ** 4 + 1e-6
    return weights / weights.sum()
