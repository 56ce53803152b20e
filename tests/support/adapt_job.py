"""The job of each rank in `test_adapt.py`."""

import json
from functools import partial
from pathlib import Path

import torch
from detectron2.utils import comm

from dgod_d2.engine.distributed.launch import launch_ranks
from dgod_d2.inference import pseudo_labels
from dgod_d2.workflows.adapt import adapt_model


def run_rank(cfg):
    """Adapt, and record the image count of each labeled chunk and the timeout of Detectron2's Gloo group."""
    detect, chunk_sizes = pseudo_labels.detect_objects, []

    def record_chunk(cfg, model, records):
        chunk_sizes.append(len(records))
        return detect(cfg, model, records)

    pseudo_labels.detect_objects = record_chunk
    adapt_model(cfg)
    timeout = comm._get_global_gloo_group()._get_backend(torch.device("cpu")).options._timeout
    summary = {"chunk_sizes": chunk_sizes, "timeout_seconds": timeout.total_seconds()}
    Path(cfg.OUTPUT_DIR, f"rank_{comm.get_rank()}.json").write_text(json.dumps(summary))


def adapt_on_two_ranks(cfg, _arguments):
    """Launch `run_rank`, which is a module-level function so that it can be pickled."""
    launch_ranks(partial(run_rank, cfg), cuda=False, ranks_per_machine=2)
