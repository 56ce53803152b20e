"""CoCoGAN's training hooks: previews of generated pairs, and classifier training."""

import logging
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.engine import HookBase
from detectron2.utils import comm
from torch import Tensor
from torch.nn import functional as F
from torchvision.transforms.functional import to_pil_image
from torchvision.utils import make_grid

from dgod_d2.checkpoint.run_directory import PAIRS_DIRECTORY
from dgod_d2.engine.hooks.ema import use_ema_weights
from dgod_d2.engine.stages import broadcast_from_main_rank
from dgod_d2.files import write_png
from dgod_d2.methods.cocogan.classifiers import fit_classifier, predict_probabilities
from dgod_d2.methods.cocogan.networks import to_bytes, to_unit_range

logger = logging.getLogger(__name__)

_COLUMN_COUNT = 16
_BATCH_SIZE = 128


class PairPreviewHook(HookBase):
    """Writes a grid of generated images. Rows: the unrelated task in both domains, then the relevant task in both."""

    def __init__(self, cfg: CfgNode) -> None:
        self.cfg = cfg

    def after_step(self) -> None:
        """Write the grid every DGOD.COCOGAN.SHEET_PERIOD iterations and after the last one."""
        if not _is_due(self.trainer, self.cfg.DGOD.COCOGAN.SHEET_PERIOD):
            return
        with use_ema_weights(self.trainer) as model:
            rows = [images for pairs in _generate_pairs(model, _COLUMN_COUNT, seed=0) for images in pairs.values()]
        if comm.is_main_process():
            grid = make_grid(torch.cat([row.expand(-1, 3, -1, -1) for row in rows]), _COLUMN_COUNT, pad_value=128)
            path = Path(self.cfg.OUTPUT_DIR, PAIRS_DIRECTORY, f"{self.trainer.iter + 1:07d}.png")
            write_png(path, to_pil_image(grid))
            self.trainer.storage.put_image("pairs", grid)


class ClassifierFittingHook(HookBase):
    """Labels generated source images with a source classifier, and trains the target classifier on their pairs."""

    def __init__(self, cfg: CfgNode) -> None:
        self.cfg = cfg

    def after_step(self) -> None:
        """Train the classifiers before each evaluation and before the final checkpoint."""
        if not _is_due(self.trainer, self.cfg.TEST.EVAL_PERIOD):
            return
        with use_ema_weights(self.trainer) as model:
            weights = broadcast_from_main_rank(self._fit_classifiers(model) if comm.is_main_process() else None)
        model.load_state_dict(weights, strict=False)
        if ema := getattr(self.trainer, "ema", None):
            ema.load(weights)

    def _fit_classifiers(self, model: Any) -> dict[str, Tensor]:
        cfg, batches = self.cfg, self.trainer.data_loader
        real, real_labels = batches.images["task_source"], batches.labels
        _, pairs = _generate_pairs(model, cfg.DGOD.COCOGAN.PAIRS, seed=max(cfg.SEED, 0))
        source = fit_classifier(cfg, real, real_labels)
        labels = predict_probabilities(source, pairs["source"])
        counts = labels.argmax(1).bincount(minlength=labels.shape[1]).tolist()
        logger.info("Generated pairs by class: %s", dict(zip(cfg.DGOD.DATA.CLASSES, counts, strict=True)))
        fitted = {"source": source, "target": fit_classifier(cfg, pairs["target"], labels)}
        if "generated_only" in model.classifiers:
            with torch.no_grad():
                inputs = (to_unit_range(chunk, model.device) for chunk in real.split(_BATCH_SIZE))
                paired_images = [to_bytes(model.generators.target_head(chunk).tanh()).cpu() for chunk in inputs]
            labels = torch.cat([labels, F.one_hot(real_labels, labels.shape[1])])
            fitted["generated_only"] = fitted["target"]
            fitted["target"] = fit_classifier(cfg, torch.cat([pairs["target"], *paired_images]), labels)
        return torch.nn.ModuleDict(fitted).cpu().state_dict(prefix="classifiers.") | {"fitted": torch.tensor(True)}


def _is_due(trainer: Any, period: int) -> bool:
    completed_count = trainer.iter + 1
    return completed_count == trainer.max_iter or (period > 0 and completed_count % period == 0)


@torch.no_grad()
def _generate_pairs(model: Any, count: int, seed: int) -> list[dict[str, Tensor]]:
    """Return, for each task, `count` uint8 images [count, C, 28, 28] by domain."""
    torch.manual_seed(seed)  # the next iteration reseeds the generator
    batches = [model.generators(_BATCH_SIZE) for _ in range(0, count, _BATCH_SIZE)]
    by_domain = {key: torch.cat([to_bytes(x[key]).unflatten(0, (2, -1)) for x in batches], 1) for key in batches[0]}
    return [{name: images[task, :count].cpu() for name, images in by_domain.items()} for task in (0, 1)]
