"""The content digest of CoCoGAN's image sets."""

import hashlib

from dgod_d2.methods.cocogan.image_sets import read_image_set


def compute_image_set_fingerprint(entry: str, key: str) -> str:
    """The SHA-256 digest of the split of `entry` that the config key `key` selects. Unlabeled sets omit labels."""
    image_set = read_image_set(entry, "test" if key == "DATASETS.TEST" else "train")
    digest = hashlib.sha256(image_set.images.tobytes())
    if key != "DATASETS.UNLABELED":
        digest.update(ascii(image_set.labels).encode())
    return digest.hexdigest()
