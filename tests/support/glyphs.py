"""Synthetic replacements for the digit datasets, and CoCoGAN configs reduced for fast tests."""

import gzip
import struct

import cv2
import numpy as np
from PIL import Image

from dgod_d2 import load_config, model_zoo
from support.tiny import flatten_overrides

COCOGAN_OVERRIDES = {
    "MODEL.DEVICE": "cpu",
    "SOLVER.IMS_PER_BATCH": 8,
    "SOLVER.MAX_ITER": 4,
    "DGOD.COCOGAN.WIDTH": 4,
    "DGOD.COCOGAN.PAIRS": 32,
    "DGOD.COCOGAN.CLASSIFIER_ITER": 2,
    "SEED": 1,
}


def build_cocogan_config(directory, overrides=None, name="small/cocogan.yaml"):
    """Load the shipped config `name` with the reductions above and `overrides`, writing to `directory`."""
    return load_config(
        model_zoo.get_config_file(name),
        flatten_overrides(COCOGAN_OVERRIDES, {"OUTPUT_DIR": directory}, overrides or {}),
    )


def draw_glyphs(count, seed, task):
    """Return `count` uint8 images [count, 28, 28] of three character classes on dark noise, and their labels."""
    rng = np.random.default_rng([seed, task])
    images, labels = rng.integers(0, 20, (count, 28, 28), np.uint8), np.arange(count, dtype=np.uint8) % 3
    for image, label in zip(images, labels, strict=True):
        corner = rng.integers((4, 21), (8, 25)).tolist()
        cv2.putText(image, ("017", "AXO")[task][label], corner, cv2.FONT_HERSHEY_SIMPLEX, 0.8, 255, 2)
    return images, labels


def encode_idx(array):
    """Encode a uint8 `array` in the idx format."""
    return bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape) + array.tobytes()


def write_idx(directory, prefix, images, labels):
    """Write gzipped idx files of `images` and `labels`, named as MNIST's are."""
    directory.mkdir(parents=True, exist_ok=True)
    for content_type, array in (("images", images), ("labels", labels)):
        (directory / f"{prefix}-{content_type}-idx{array.ndim}-ubyte.gz").write_bytes(
            gzip.compress(encode_idx(array), mtime=0)
        )


def write_class_directories(directory, images, labels):
    """Write each image as a PNG file in the subdirectory named by its label."""
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        (directory / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(directory / str(label) / f"{index}.png")


def write_digit_sets(root):
    """Write every dataset that the shipped CoCoGAN configs name under `root`."""
    for seed, (split, idx_name) in enumerate((("train", "train"), ("test", "t10k"))):
        write_idx(root / "mnist", idx_name, *draw_glyphs(48, seed, task=0))
        write_idx(root / "fashion_mnist", idx_name, *draw_glyphs(48, seed, task=1))
        images, labels = draw_glyphs(12, seed + 2, task=1)
        write_idx(root / "emnist", f"emnist-letters-{split}", images.transpose(0, 2, 1), labels + 1)
        write_class_directories(root / "nist" / split, images, labels)
    write_class_directories(
        root / "bsds500", np.random.default_rng(0).integers(0, 256, (2, 40, 50, 3), np.uint8), ["", ""]
    )
    return root
