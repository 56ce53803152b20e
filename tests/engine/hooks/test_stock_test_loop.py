"""`DomainEvaluator` under `DefaultTrainer` scores as `evaluate` does, or records why it cannot."""

import numpy as np
import pytest
import torch
from detectron2.engine import DefaultTrainer
from PIL import Image

from dgod_d2 import DomainEvaluator, build_method_hooks, build_optimizer, build_train_loader, setup_datasets
from dgod_d2.evaluation import evaluate
from dgod_d2.evaluation.table import format_caveats
from support.scoring import write_ship_dataset
from support.tiny import QUICK_RUN, build_model_config


class Trainer(DefaultTrainer):
    build_optimizer = staticmethod(build_optimizer)
    build_train_loader = staticmethod(build_train_loader)
    build_evaluator = staticmethod(DomainEvaluator)

    def build_writers(self):
        return []


@pytest.mark.slow
def test_trainer_scores_tiled_16_bit_scenes_as_evaluate_does(tmp_path):
    entry = write_ship_dataset(tmp_path, "harbor", 2)
    path = tmp_path / "harbor/0.png"
    Image.fromarray(np.asarray(Image.open(path)).astype(np.uint16) * 100 + 300).save(path)
    overrides = {"DATASETS.TRAIN": entry, "DATASETS.TEST": entry, "OUTPUT_DIR": tmp_path / "run", "SOLVER.STEPS": ()}
    overrides |= {"SOLVER.MAX_ITER": 1, "DGOD.SCENES.TILE_SIZE": 160, "DGOD.TEST.SCORE_THRESH": 0.0}
    overrides |= {"TEST.DETECTIONS_PER_IMAGE": 2, "MODEL.ROI_HEADS.SCORE_THRESH_TEST": 0.0}
    cfg = build_model_config("small/source.yaml", QUICK_RUN | overrides)
    setup_datasets(cfg)
    (tmp_path / "run").mkdir()
    torch.manual_seed(0)
    trainer = Trainer(cfg)
    trainer.register_hooks(build_method_hooks(cfg))
    trainer.train()
    assert trainer._last_eval_results == evaluate(cfg, trainer.model)[entry]
    assert trainer._last_eval_results["bbox"]["false_alarms_per_image"] > 2  # more than one untiled image can have

    scores = Trainer.test(cfg, trainer.model)["bbox"]
    caveats = {key: value for key, value in scores.items() if key.startswith("images_")}
    assert caveats == {"images_not_tiled": 2, "images_not_stretched": 1, "images_at_detection_limit": 2}
    assert sum("external test loader" in message for message in format_caveats(scores)) == 2
