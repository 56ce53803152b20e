"""How crowded the images are that a run trained on."""

import logging
from itertools import count, takewhile
from pathlib import Path

from detectron2.config import CfgNode

from dgod_d2.checkpoint.run_directory import get_round_path
from dgod_d2.data.catalog import labelled_records
from dgod_d2.data.formats.coco_detections import read_coco_detections
from dgod_d2.data.imaging.tiles import tile_records
from dgod_d2.errors import DGODError

logger = logging.getLogger(__name__)


def find_max_object_count(cfg: CfgNode) -> int:
    """
    The largest box count of an image or tile in the readable training sets, and in the pseudo-labels stored with
    MODEL.WEIGHTS. It is 0 if there are none. Test sets are not read.
    """
    round_paths = (get_round_path(Path(cfg.MODEL.WEIGHTS).parent, number) for number in count(1))
    round_datasets = map(read_coco_detections, takewhile(Path.exists, round_paths))
    counts = [len(sample.boxes) for dataset in round_datasets for sample in dataset.samples]
    for entries, target in ((cfg.DATASETS.TRAIN, False), (cfg.DGOD.DATA.LABELED_TARGET, True)):
        for entry in entries:
            try:
                records = tile_records(cfg, labelled_records(cfg, entry), target=target)
            except (DGODError, OSError) as error:  # a run may be exported on a machine that lacks its data
                logger.info("The limits are not sized for the training set %s: %s", entry, error)
            else:
                counts += [len(record["annotations"]) for record in records]
    return max(counts, default=0)
