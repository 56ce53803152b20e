"""Fingerprints of a config's datasets, which checkpoints, stages and comparisons store to detect changed data."""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypedDict

from detectron2.config import CfgNode

from dgod_d2.config import get_config_value
from dgod_d2.data.datasets.fingerprint import compute_dataset_fingerprint
from dgod_d2.errors import DGODError
from dgod_d2.modeling.interface import get_model_interface

TRAINING_DATA_KEYS = ("DATASETS.TRAIN", "DATASETS.UNLABELED", "DGOD.DATA.LABELED_TARGET")


class EntryFingerprint(TypedDict):
    """Digests of a dataset entry's name, so that a published checkpoint discloses no path, and of its content."""

    name: str
    content: str | None  # None for a dataset that cannot be read


Fingerprints = dict[str, list[EntryFingerprint]]
"""By config key, in the order of the key's entries."""


def compute_fingerprints(cfg: CfgNode, keys: Sequence[str] = TRAINING_DATA_KEYS) -> Fingerprints:
    """
    Fingerprint each entry of the config `keys`. A meta-architecture that reads another kind of dataset
    provides the static method `compute_fingerprint(entry, key)`; without it, its datasets get none.
    """
    interface = get_model_interface(cfg)
    default = None if interface.setup_datasets else _compute_detection_fingerprint
    compute_content = interface.compute_fingerprint or default
    return {
        key: [_compute_entry_fingerprint(entry, key, compute_content) for entry in get_config_value(cfg, key)]
        for key in keys
    }


def find_changed_dataset(
    cfg: CfgNode, stored: Fingerprints, current: Fingerprints, *, match_by_name: bool = False
) -> str | None:
    """
    Return the first entry of `cfg` whose content in `current` differs from that in `stored`, as "KEY entry NAME".
    Entries are matched by index or, with `match_by_name`, by name. An entry without a match is unchanged.
    """
    for key, fingerprints in current.items():
        for index, (entry, fingerprint) in enumerate(zip(get_config_value(cfg, key), fingerprints, strict=True)):
            for stored_index, stored_fingerprint in enumerate(stored.get(key, ())):
                is_match = stored_fingerprint["name"] == fingerprint["name"] if match_by_name else stored_index == index
                if is_match and len({stored_fingerprint["content"], fingerprint["content"]} - {None}) > 1:
                    return f"{key} entry {entry}"
    return None


def have_equal_content(stored: Fingerprints, current: Fingerprints, key: str) -> bool:
    """Whether the entries of the config key `key` are known to hold the same data, whatever their paths."""
    contents = [fingerprint["content"] for fingerprint in current[key]]
    return key in stored and None not in contents and contents == [item["content"] for item in stored[key]]


def _compute_entry_fingerprint(
    entry: str, key: str, compute_content: Callable[[str, str], str] | None
) -> EntryFingerprint:
    content = None
    with suppress(DGODError):  # a finished run needs no data, and training reports an unreadable dataset itself
        content = compute_content(entry, key) if compute_content else None
    return {"name": hashlib.sha256(ascii(str(entry)).encode()).hexdigest(), "content": content}


def _compute_detection_fingerprint(entry: str, key: str) -> str:
    return compute_dataset_fingerprint(entry, labeled=key != "DATASETS.UNLABELED")
