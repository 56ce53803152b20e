"""The unsupervised metrics and TensorBoard images that a run writes."""

import json
import shutil

import pytest
import torch
from detectron2.engine import DefaultTrainer
from detectron2.engine.hooks import CallbackHook
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from dgod_d2 import (
    COMPONENT_REGISTRY,
    Component,
    DGODError,
    DGODTrainer,
    Predictor,
    build_method_hooks,
    build_train_loader,
    setup_datasets,
)
from dgod_d2.data.formats.coco import write_coco
from dgod_d2.engine.hooks.monitor import MonitorHook
from dgod_d2.evaluation.pseudo_label_files import read_rounds, summarize_rounds
from dgod_d2.evaluation.unsupervised_metrics import UNSUPERVISED_METRIC_NAMES, UnsupervisedMetrics
from dgod_d2.workflows.run import train_model
from support.jobs import Job
from support.tiny import build_run_arguments, build_run_config, have_equal_weights, read_last_metrics

MONITORING = {"DGOD.MONITOR.IMAGES": 5, "DGOD.MONITOR.PICTURE_PERIOD": 2, "DGOD.TEST.SCORE_THRESH": 0.1}


@COMPONENT_REGISTRY.register()
class AlwaysNoisy(Component):
    """Draws random numbers in inference too."""

    def transform_feature(self, name, feature, step):
        return feature + 0.01 * torch.rand_like(feature)


def read_stored_metrics(directory):
    return json.loads((directory / "signals.json").read_text())


@pytest.mark.slow
def test_a_run_without_a_test_set_writes_unsupervised_metrics_and_images(dataset_overrides, tmp_path):
    overrides = MONITORING | {"DGOD.COMPONENTS": "SelfTraining", "DATASETS.TEST": ()}
    train_model(build_run_config("small/source.yaml", dataset_overrides, tmp_path, overrides))
    stored, log = read_stored_metrics(tmp_path), (tmp_path / "log.txt").read_text()
    assert stored["images"] == 5
    assert stored["detections_per_image"] == read_last_metrics(tmp_path)["signals/detections_per_image"] > 0
    assert [(row["images"], "agreement" in row) for row in stored["rounds"]] == [(10, False), (20, True)]
    assert UNSUPERVISED_METRIC_NAMES["flip_agreement"] in log and "agreement of round 2" in log
    assert Image.open(tmp_path / "review.png").size == (4 * 164 - 4, 2 * 164 - 4)
    events = EventAccumulator(str(tmp_path)).Reload()
    iterations = {tag: [image.step for image in events.Images(tag)] for tag in events.Tags()["images"]}
    assert iterations == {"detections/source": [2, 4], "detections/target": [2, 4], "review": [6]}


@pytest.mark.slow
def test_two_ranks_report_the_metrics_of_the_ema_weights(dataset_overrides, tmp_path):
    overrides = MONITORING | {"DGOD.EMA.ENABLED": True, "MODEL.RESNETS.NORM": "BN", "DATASETS.TEST": ()}
    assert (
        Job(
            ["--num-gpus", "2", *build_run_arguments("small/source.yaml", dataset_overrides, tmp_path, overrides)]
        ).wait()
        == 0
    )
    predictor = Predictor(tmp_path)
    metrics = UnsupervisedMetrics(
        predictor.cfg, predictor.model, MonitorHook(predictor.cfg).metric_records
    ).compute_metrics()
    assert "mean_score" in metrics and metrics.items() <= read_stored_metrics(tmp_path).items()


@pytest.mark.slow
def test_monitoring_changes_no_weight_or_random_state_under_the_stock_trainer(dataset_overrides, tmp_path):
    class Trainer(DefaultTrainer):
        build_train_loader = staticmethod(build_train_loader)

    overrides = {"DGOD.COMPONENTS": "AlwaysNoisy", "MODEL.RESNETS.NORM": "BN", "DATASETS.TEST": ()}
    final_states = []
    for name, monitoring in (("on", MONITORING), ("off", dict.fromkeys(MONITORING, 0))):
        torch.manual_seed(0)
        cfg = build_run_config("small/source.yaml", dataset_overrides, tmp_path / name, overrides | monitoring)
        setup_datasets(cfg)
        trainer = Trainer(cfg)
        trainer.register_hooks(build_method_hooks(cfg))
        trainer.train()
        final_states.append(trainer.model.state_dict() | {"generator": torch.get_rng_state()})
    assert have_equal_weights(*final_states)
    assert read_stored_metrics(tmp_path / "on")["rounds"] == [] and not (tmp_path / "off/signals.json").exists()


@pytest.mark.slow
def test_deleted_target_images_affect_neither_checkpoint_nor_results(dataset_overrides, tmp_path):
    night = shutil.copytree(dataset_overrides["DATASETS.UNLABELED"], tmp_path / "night")
    trainer = DGODTrainer(
        build_run_config("small/source.yaml", dataset_overrides, tmp_path, MONITORING | {"DATASETS.UNLABELED": night})
    )
    shutil.rmtree(night)
    assert "AP50" in trainer.train()[str(dataset_overrides["DATASETS.TEST"])]["bbox"]
    assert (tmp_path / "model_final.pth").exists() and not (tmp_path / "signals.json").exists()


def test_a_failed_run_writes_no_unsupervised_metrics(dataset_overrides, tmp_path):
    trainer = DGODTrainer(
        build_run_config("small/source.yaml", dataset_overrides, tmp_path, {"SOLVER.MAX_ITER": 1, "DATASETS.TEST": ()})
    )
    trainer.register_hooks([CallbackHook(before_step=lambda _: 1 / 0)])
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    assert not (tmp_path / "signals.json").exists()


def test_a_negative_image_count_is_refused_before_training(dataset_overrides, tmp_path):
    with pytest.raises(DGODError, match=r"DGOD\.MONITOR\.IMAGES"):
        DGODTrainer(build_run_config("small/source.yaml", dataset_overrides, tmp_path, {"DGOD.MONITOR.IMAGES": -1}))


def test_rounds_are_compared_on_the_images_that_both_selected(tmp_path):
    left, right = ({"bbox": [x, 0, x + 9, 9], "category_id": index, "score": 0.9} for index, x in enumerate((0, 20)))
    selections = [{0: [left], 1: [left]}, {1: [left, right, right], 2: [right]}, {}]
    for number, selection in enumerate(selections, start=1):
        records = [
            {"image_id": key, "file_name": "gone.png", "height": 32, "width": 32, "annotations": boxes}
            for key, boxes in selection.items()
        ]
        write_coco(tmp_path / f"stages/pseudo_labels/round_{number}.json", records, ["a", "b"])
    assert summarize_rounds(read_rounds(tmp_path), 0.5) == [
        {"round": 1, "images": 2, "boxes": {"a": 2, "b": 0}},
        {"round": 2, "images": 2, "boxes": {"a": 1, "b": 3}, "agreement": 50},
        {"round": 3, "images": 0, "boxes": {"a": 0, "b": 0}},
    ]
