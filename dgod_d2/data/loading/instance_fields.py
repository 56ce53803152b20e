"""Gives all objects of a dataset the fields that the mask and keypoint heads train on."""

import logging
from collections.abc import Sequence

import numpy as np
from detectron2.config import CfgNode

from dgod_d2.data.records import Record
from dgod_d2.errors import DGODError

logger = logging.getLogger(__name__)


def complete_instance_fields(cfg: CfgNode, entry: str, records: Sequence[Record]) -> None:
    """
    Modify the labeled `records` of the dataset `entry` in place. If only some objects have a valid mask, the others
    become crowds under MODEL.MASK_ON. If only some have keypoints, the others get unlabeled ones under KEYPOINT_ON.
    """
    for record in records:
        for box in record["annotations"]:
            mask = box.get("segmentation")
            if isinstance(mask, dict) and list(mask["size"]) != [record["height"], record["width"]]:
                del box["segmentation"]  # tiling and resizing need an RLE of the image's size
    if cfg.MODEL.MASK_ON:
        _mark_objects_without_mask(entry, records)
    if cfg.MODEL.KEYPOINT_ON:
        _fill_missing_keypoints(entry, records, cfg.MODEL.ROI_KEYPOINT_HEAD.NUM_KEYPOINTS)


def _mark_objects_without_mask(entry: str, records: Sequence[Record]) -> None:
    objects = [box for record in records for box in record["annotations"] if not box.get("iscrowd")]
    unmasked_objects = [box for box in objects if not box.get("segmentation")]
    if 0 < len(unmasked_objects) < len(objects):
        for box in unmasked_objects:
            box["iscrowd"] = 1
        message = "%s: %d of %d objects have no valid segmentation, so MODEL.MASK_ON treats them as crowds."
        logger.warning(message, entry, len(unmasked_objects), len(objects))


def _fill_missing_keypoints(entry: str, records: Sequence[Record], keypoint_count: int) -> None:
    objects = [box for record in records for box in record["annotations"] if not box.get("iscrowd")]
    lengths = [np.size(box.get("keypoints", ())) for box in objects]
    if other_lengths := set(lengths) - {0, 3 * keypoint_count}:
        raise DGODError(
            f"{entry} has an object with {min(other_lengths) / 3:g} keypoints, "
            f"but MODEL.ROI_KEYPOINT_HEAD.NUM_KEYPOINTS is {keypoint_count}."
        )
    if any(lengths) and not all(lengths):
        for box, length in zip(objects, lengths, strict=True):
            if not length:
                box["keypoints"] = [0] * (3 * keypoint_count)
        message = "%s: %d of %d objects have no valid keypoints, so they do not train the keypoint head."
        logger.warning(message, entry, lengths.count(0), len(objects))
