from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
from detectron2.data import DatasetMapper

from dgod_d2 import DGODError, build_train_loader, setup_datasets
from dgod_d2.data.catalog import labelled_records
from dgod_d2.data.loading.loader import BatchLayout, Streams, TrainLoader
from dgod_d2.data.loading.mapper import TrainMapper
from dgod_d2.data.loading.seeding import seed_generators
from support.tiny import build_run_config


def make_records(prefix, count, labeled):
    extra = {"annotations": []} if labeled else {}
    return [{"image_id": f"{prefix}{i}", "height": 10 + i % 2 * 10, "width": 15} | extra for i in range(count)]


def sample_noise(record):
    return {"id": record["image_id"], "noise": (np.random.random(), torch.rand(()).item())}


def build_loader(layout, seed=3, **options):
    streams = Streams(make_records("s", 16, True), unlabeled_target=make_records("t", 5, False))
    return TrainLoader(streams, sample_noise, layout, seed=seed, **options)


def read_batches(batches, count=6):
    return [sorted((sample["id"], sample["noise"]) for sample in batch) for batch in islice(batches, count)]


@pytest.mark.slow
def test_batches_depend_only_on_seed_and_iteration(monkeypatch):
    monkeypatch.setattr("dgod_d2.data.loading.loader.is_server_starting", lambda: False)
    expected = read_batches(build_loader(BatchLayout(8, 0.5)))
    rank_batches = [read_batches(build_loader(BatchLayout(8, 0.5, rank, 2))) for rank in range(2)]
    assert [sorted(a + b) for a, b in zip(*rank_batches, strict=True)] == expected
    assert read_batches(build_loader(BatchLayout(8, 0.5), worker_count=1)) == expected
    resumed = build_loader(BatchLayout(8, 0.5))
    iterator = iter(resumed)
    next(iterator)
    resumed.seek(3)
    assert read_batches(iterator, 3) == expected[3:]
    assert read_batches(build_loader(BatchLayout(8, 0.5), seed=4)) != expected
    assert len({noise for batch in expected for _, noise in batch}) == 48


def test_an_epoch_has_each_image_once_and_a_batch_has_one_orientation():
    batches = list(islice(build_loader(BatchLayout(6, 1 / 3)), 4))
    source = [[int(sample["id"][1:]) for sample in batch if not sample["is_target"]] for batch in batches]
    assert Counter(index for batch in source for index in batch) == Counter(range(16))
    assert all(len({index % 2 for index in batch}) == 1 for batch in source)


@pytest.mark.parametrize(
    "layout", [BatchLayout(2, 0.5, rank_count=2), BatchLayout(1, 0.5), BatchLayout(6, 0.5, accumulation=2)]
)
def test_a_batch_too_small_for_both_domains_is_an_error(layout):
    with pytest.raises(DGODError, match="IMS_PER_BATCH"):
        build_loader(layout)


@pytest.mark.parametrize("input_format", ["RGB", "BGR"])
def test_the_mapper_equals_detectron2s(dataset_overrides, tmp_path, input_format):
    overrides = {"INPUT.FORMAT": input_format, "INPUT.MIN_SIZE_TRAIN": (48, 80), "INPUT.CROP.ENABLED": True}
    cfg = build_run_config("small/source.yaml", dataset_overrides, tmp_path, overrides)
    setup_datasets(cfg)
    for seed, record in enumerate(labelled_records(cfg, cfg.DATASETS.TRAIN[0])):
        with seed_generators(seed):
            actual = TrainMapper(cfg)(record)
        with seed_generators(seed):
            expected = DatasetMapper(cfg, True)(record)
        assert torch.equal(actual["image"], expected["image"])
        assert torch.equal(actual["instances"].gt_boxes.tensor, expected["instances"].gt_boxes.tensor)


def test_a_users_mapper_cannot_turn_unlabeled_images_into_background(dataset_overrides, tmp_path):
    cfg = build_run_config("small/msda.yaml", dataset_overrides, tmp_path)
    setup_datasets(cfg)
    batch = next(iter(build_train_loader(cfg, mapper=lambda record: {"instances": []})))
    assert ["instances" in sample for sample in batch] == [True, True, False, False]


def test_source_only_ignores_unlabeled_images(dataset_overrides, tmp_path):
    cfg = build_run_config("small/source.yaml", dataset_overrides, tmp_path)
    setup_datasets(cfg)
    assert ["instances" in sample for sample in next(iter(build_train_loader(cfg)))] == [True] * 4
