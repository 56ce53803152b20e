"""Each way to launch two ranks, and each way in which they can exit. Both "machines" are the local host."""

import shutil
import socket
from signal import SIGINT, SIGKILL, SIGTERM

import pytest

from dgod_d2 import DGODError
from dgod_d2.engine.distributed.launch import launch_ranks
from dgod_d2.workflows.run import train_model
from support.jobs import (
    InIteration,
    Job,
    find_free_port,
    force_loader_workers,
    run_torchrun,
    signal_current_process,
    signal_launcher,
    signal_process_group,
)
from support.recipes import (
    SOURCE,
    build_recipe_arguments,
    build_recipe_config,
    have_equal_final_weights,
    read_saved_iteration,
)

pytestmark = pytest.mark.slow

TWO_RANKS = ["--num-gpus", "2"]
SCALED = {"SOLVER.REFERENCE_WORLD_SIZE": 2}


@pytest.fixture(scope="module")
def two_rank_run(dataset_overrides, tmp_path_factory):
    directory = tmp_path_factory.mktemp("two")
    assert Job([*TWO_RANKS, *build_recipe_arguments(SOURCE, dataset_overrides, directory, SCALED)]).wait() == 0
    return directory


def run_on_two_machines(command, *injections, machine_options=((), ())):
    url = f"tcp://127.0.0.1:{find_free_port()}"
    jobs = [
        Job(["--num-machines=2", f"--machine-rank={machine}", f"--dist-url={url}", *flags, *command], *injections)
        for machine, flags in enumerate(machine_options)
    ]
    return [job.wait() for job in jobs]


def test_a_signal_to_one_machine_stops_both_and_torchrun_resumes(dataset_overrides, two_rank_run, tmp_path):
    command = build_recipe_arguments(SOURCE, dataset_overrides, tmp_path)
    assert run_on_two_machines(command, InIteration(3, signal_current_process(SIGTERM), rank=1)) == [128 + SIGTERM] * 2
    assert read_saved_iteration(tmp_path) == 3
    assert Job(["--resume", *command], command=run_torchrun).wait() == 0
    assert have_equal_final_weights(tmp_path, two_rank_run)


def test_sigint_stops_all_ranks_at_one_iteration_and_two_machines_resume(dataset_overrides, two_rank_run, tmp_path):
    command = build_recipe_arguments(SOURCE, dataset_overrides, tmp_path)
    assert (
        Job([*TWO_RANKS, *command], force_loader_workers, InIteration(1, signal_process_group(SIGINT), rank=1)).wait()
        == 128 + SIGINT
    )
    assert read_saved_iteration(tmp_path) == 1
    assert run_on_two_machines(["--resume", *command]) == [0, 0]
    assert have_equal_final_weights(tmp_path, two_rank_run)


def test_the_launcher_forwards_a_signal(dataset_overrides, tmp_path):
    long_schedule = {"SOLVER.MAX_ITER": 10**6, "SOLVER.CHECKPOINT_PERIOD": 10**6}
    job = Job(
        [*TWO_RANKS, *build_recipe_arguments(SOURCE, dataset_overrides, tmp_path, long_schedule)],
        InIteration(1, signal_launcher(SIGTERM)),
    )
    assert job.wait() == 128 + SIGTERM
    assert read_saved_iteration(tmp_path) >= 1


def test_a_killed_rank_terminates_the_job_and_is_named(dataset_overrides, tmp_path):
    job = Job(
        [*TWO_RANKS, *build_recipe_arguments(SOURCE, dataset_overrides, tmp_path)],
        InIteration(0, signal_current_process(SIGKILL), rank=1),
    )
    assert job.wait().startswith("error: Rank 1 was killed by signal 9")


def raise_plugin_error():
    raise ZeroDivisionError("in a plugin")


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (signal_current_process(SIGKILL), "Rank 1 was killed by signal 9"),
        (raise_plugin_error, "ZeroDivisionError: in a plugin"),
    ],
    ids=["killed", "exception"],
)
def test_every_machine_raises_the_error_of_the_failed_rank(action, message, dataset_overrides, tmp_path):
    outcomes = run_on_two_machines(
        build_recipe_arguments(SOURCE, dataset_overrides, tmp_path), InIteration(0, action, rank=1)
    )
    assert all(message in outcome for outcome in outcomes)


def test_a_lost_machine_terminates_the_other(dataset_overrides, tmp_path):
    first, second = run_on_two_machines(
        build_recipe_arguments(SOURCE, dataset_overrides, tmp_path),
        InIteration(0, signal_process_group(SIGKILL), rank=1),
    )
    assert first.startswith("error: Lost the connection to another machine") and second == -SIGKILL


def test_machines_started_with_different_flags_do_not_wait_for_each_other(dataset_overrides, tmp_path):
    first, second = run_on_two_machines(
        build_recipe_arguments(SOURCE, dataset_overrides, tmp_path), machine_options=((), TWO_RANKS)
    )
    assert "but another with --num-machines 2 --num-gpus 2" in first and second.startswith("error: ")


def test_resuming_on_another_world_size_requires_disabling_scaling(dataset_overrides, two_rank_run, tmp_path):
    directory = shutil.copytree(two_rank_run, tmp_path / "run")
    with pytest.raises(DGODError, match="scaled to 2 rank"):
        train_model(build_recipe_config(SOURCE, dataset_overrides, directory, SCALED), resume=True)
    train_model(
        build_recipe_config(SOURCE, dataset_overrides, directory, {"SOLVER.REFERENCE_WORLD_SIZE": 0}), resume=True
    )
    assert have_equal_final_weights(directory, two_rank_run)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"machines": 2}, "--dist-url"),
        ({"machines": 2, "url": "tcp://127.0.0.1:port"}, "--dist-url"),
        ({"machines": 2, "machine_rank": 2}, "--machine-rank"),
        ({"ranks_per_machine": 0}, "at least 1"),
    ],
)
def test_invalid_options_are_named(options, message):
    with pytest.raises(DGODError, match=message):
        launch_ranks(print, cuda=False, **options)


def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as server, pytest.raises(DGODError, match="in use"):
        launch_ranks(print, cuda=False, machines=2, url=f"tcp://127.0.0.1:{server.getsockname()[1]}")
