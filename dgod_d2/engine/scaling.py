"""Scales a config from SOLVER.REFERENCE_WORLD_SIZE to the actual number of ranks."""

import logging

from detectron2.config import CfgNode
from detectron2.engine import DefaultTrainer

from dgod_d2.config import SCALING_RULES, get_config_value, scales_with_ranks, step_count
from dgod_d2.errors import DGODError

logger = logging.getLogger(__name__)

# Detectron2 scales these too, but may round them to zero.
scales_with_ranks("SOLVER", MAX_ITER=step_count, CHECKPOINT_PERIOD=step_count)
scales_with_ranks("TEST", EVAL_PERIOD=step_count)


def scale_to_ranks(cfg: CfgNode, world_size: int) -> CfgNode:
    """Detectron2's `auto_scale_workers`, extended to the keys registered by `scales_with_ranks`. It is idempotent."""
    reference, batch = cfg.SOLVER.REFERENCE_WORLD_SIZE, cfg.SOLVER.IMS_PER_BATCH
    if reference in (0, world_size):
        return cfg
    if reference < 0 or batch % reference:
        raise DGODError(f"SOLVER.REFERENCE_WORLD_SIZE {reference} must be a positive divisor of IMS_PER_BATCH {batch}.")
    scaled_cfg = DefaultTrainer.auto_scale_workers(cfg, world_size)
    for (prefix, name), rule in SCALING_RULES.items():
        get_config_value(scaled_cfg, prefix)[name] = rule(get_config_value(cfg, prefix)[name], world_size / reference)
    logger.info("Scaled iteration counts, batch sizes and decays from %d rank(s) to %d.", reference, world_size)
    return scaled_cfg
