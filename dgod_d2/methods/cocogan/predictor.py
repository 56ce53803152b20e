"""A finished run's target-domain classifier."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from torch import Tensor

from dgod_d2.errors import DGODError
from dgod_d2.inference.model_loading import load_run
from dgod_d2.methods.cocogan.domains import get_channel_count, render_domain
from dgod_d2.methods.cocogan.image_sets import read_resized_image
from dgod_d2.methods.cocogan.model import CoCoGAN


class TargetClassifier:
    """Classifies target-domain image files, from the run directory alone."""

    def __init__(self, run: str | Path) -> None:
        self.cfg, model = load_run(run)
        if not isinstance(model, CoCoGAN):
            raise DGODError(f"{run} is a detector's run. Use Predictor for it.")
        self.model = model
        self.class_names: list[str] = list(self.cfg.DGOD.DATA.CLASSES)

    def __call__(self, files: Iterable[str | Path]) -> Tensor:
        """Return class probabilities [len(files), K], in the order of `class_names`."""
        # The files are in the target domain already, so only their channels may need converting.
        domain = "own" if get_channel_count(self.cfg.DGOD.COCOGAN.TARGET_DOMAIN) == 3 else "grey"
        images = render_domain(self.cfg, np.stack([read_resized_image(file) for file in files]), domain, seed=0)
        return self.model.classify(images)["target"]
