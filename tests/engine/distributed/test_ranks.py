"""Two Gloo ranks through every method and phase."""

import json
import shutil
from functools import partial

import pytest
import torch

from dgod_d2 import DGODError, setup_datasets
from dgod_d2.data.generated import write_scenes
from dgod_d2.engine.distributed.launch import launch_ranks
from dgod_d2.methods.secot.stage import make_bank
from dgod_d2.workflows.run import evaluate_only, train_model
from support.jobs import Job, launch_four_ranks
from support.ranks_job import (
    ADVERSARIAL_CASES,
    CASES,
    build_evaluation_config,
    run_cases,
    train_without_alignment_nodes,
)
from support.recipes import build_recipe_config
from support.tiny import have_equal_weights, read_last_metrics

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def directory(dataset_overrides, digits, tmp_path_factory):
    directory = tmp_path_factory.mktemp("ranks")
    write_scenes(directory / "single.json", 1, night=True, seed=4, size=(64, 64))
    # The job ends with one rank failing while the other waits for it.
    with pytest.raises(DGODError, match=r"^rank 1 fails$"):
        launch_ranks(partial(run_cases, dataset_overrides, digits, directory), cuda=False, ranks_per_machine=2)
    return directory


def load_rank_states(directory, case):
    return [torch.load(directory / case / f"rank_{rank}.pth") for rank in range(2)]


@pytest.mark.parametrize("case", CASES)
def test_ranks_end_with_equal_weights_and_buffers(directory, case):
    first, second = load_rank_states(directory, case)
    assert have_equal_weights(first["weights"], second["weights"])
    assert have_equal_weights(first["ema"], second["ema"])
    assert not torch.equal(first["sums"][0], first["sums"][-2])


@pytest.mark.parametrize("case", CASES)
def test_evaluation_is_equal_on_one_and_two_ranks(directory, case, dataset_overrides, tmp_path):
    name, overrides = CASES[case]
    cfg = build_recipe_config(
        name, dataset_overrides, tmp_path, overrides | {"MODEL.WEIGHTS": directory / case / "model_final.pth"}
    )
    assert evaluate_only(cfg) == json.loads((directory / case / "results.json").read_text())


def test_two_ranks_evaluate_a_single_image(directory, dataset_overrides, tmp_path):
    two_rank_results = json.loads((directory / "scored/results.json").read_text())
    assert evaluate_only(build_evaluation_config(dataset_overrides, directory, tmp_path)) == two_rank_results


def test_a_nan_loss_on_one_rank_skips_the_step_on_both(directory):
    for rank in load_rank_states(directory, "msda"):
        assert [torch.equal(*rank["sums"][index : index + 2]) for index in range(2)] == [True, False]


@pytest.mark.parametrize("case", ["secot", "secot_paper"])
def test_the_style_bank_is_equal_on_one_and_two_ranks(directory, case, dataset_overrides, tmp_path):
    name, overrides = CASES[case]
    setup_datasets(cfg := build_recipe_config(name, dataset_overrides, tmp_path, overrides))
    single_rank_styles = make_bank(cfg).styles
    assert len(single_rank_styles) == 5 and all(
        torch.equal(rank["styles"][0], single_rank_styles) for rank in load_rank_states(directory, case)
    )


def test_four_ranks_without_alignment_nodes_skip_no_step(dataset_overrides, tmp_path):
    content = json.loads(dataset_overrides["DATASETS.TRAIN"].read_text())
    content["annotations"] = [box for box in content["annotations"] if box["image_id"] % 2]
    (tmp_path / "half.json").write_text(json.dumps(content))
    shutil.copytree(dataset_overrides["DATASETS.TRAIN"].with_suffix(""), tmp_path / "half")
    job = partial(
        train_without_alignment_nodes, dataset_overrides | {"DATASETS.TRAIN": tmp_path / "half.json"}, tmp_path
    )
    assert Job([], command=partial(launch_four_ranks, job)).wait() == 0
    for case in ADVERSARIAL_CASES:
        first, *others = (torch.load(tmp_path / case / f"rank_{rank}.pth")["weights"] for rank in range(4))
        assert all(have_equal_weights(first, other) for other in others)
    assert read_last_metrics(tmp_path / "csda")["csda/target_nodes"] == 0


def test_ranks_train_on_one_selection(directory):
    first, second = load_rank_states(directory, "progressive")
    assert first["pseudo_labels"] == second["pseudo_labels"] != []


def test_pseudo_labels_are_equal_on_one_and_two_ranks(directory, dataset_overrides, tmp_path):
    two_rank_run, one_rank_run = directory / "progressive", tmp_path / "one"
    shutil.copytree(two_rank_run, one_rank_run)
    name, overrides = CASES["progressive"]
    cfg = build_recipe_config(name, dataset_overrides, one_rank_run, overrides)
    labels = "stages/pseudo_labels/round_2.json"
    (one_rank_run / labels).unlink()
    (one_rank_run / "last_checkpoint").write_text("model_0000003.pth")  # the weights that labeled round 2
    train_model(cfg, resume=True)
    assert json.loads((one_rank_run / labels).read_text()) == json.loads((two_rank_run / labels).read_text())
