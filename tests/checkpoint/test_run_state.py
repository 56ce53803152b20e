"""Extended, shortened and killed runs, changed datasets and damaged checkpoints."""

import json
import pickle
import random
import shutil
import zipfile
from signal import SIGKILL

import pytest
import torch

from dgod_d2 import DGODError
from dgod_d2.checkpoint.run_state import read_run_state
from dgod_d2.checkpoint.serialization import read_checkpoint
from dgod_d2.data.datasets import fingerprint
from dgod_d2.data.datasets.fingerprint import compute_dataset_fingerprint
from dgod_d2.engine.stages import prepare_stage_directory
from dgod_d2.inference.model_loading import load_run_config
from dgod_d2.methods.cocogan.fingerprint import compute_image_set_fingerprint
from dgod_d2.methods.secot.bank import StyleBank, get_compatibility_keys, read_bank
from dgod_d2.report.runs import read_runs
from dgod_d2.workflows.comparison import compare_configs
from dgod_d2.workflows.run import train_model
from support.jobs import DuringInference, InIteration, Job, signal_current_process
from support.recipes import SOURCE, build_recipe_arguments, build_recipe_config
from support.tiny import have_equal_weights

ONE_ITERATION = {"SOLVER.MAX_ITER": 1, "DGOD.MONITOR.IMAGES": 0}


@pytest.fixture
def run_directory(reference_run, tmp_path):
    return shutil.copytree(reference_run(SOURCE), tmp_path / "run")


@pytest.fixture
def datasets(dataset_overrides, tmp_path):
    """Overrides for a copy of the generated datasets, which a test may change."""
    directory = shutil.copytree(dataset_overrides["DATASETS.TRAIN"].parent, tmp_path / "data")
    return {key: directory / path.name for key, path in dataset_overrides.items()}


def move_first_box(path):
    content = json.loads(path.read_bytes())
    content["annotations"][0]["bbox"][0] += 0.5
    path.write_text(json.dumps(content))


def replace_first_image(path):
    shutil.copy(path.with_suffix("") / "0001.png", path.with_suffix("") / "0000.png")


@pytest.mark.slow
def test_a_killed_extension_uses_its_newest_weights_and_can_be_shortened(dataset_overrides, run_directory):
    old_files = {name: (run_directory / name).read_bytes() for name in ("results.json", "signals.json")}
    old_weights = (run_directory / "model_final.pth").read_bytes()
    command = ["--resume", *build_recipe_arguments(SOURCE, dataset_overrides, run_directory, {"SOLVER.MAX_ITER": 20})]

    assert (
        Job(command, InIteration(6, signal_current_process(SIGKILL))).wait() == -SIGKILL
    )  # before the next checkpoint
    (run,) = read_runs([run_directory])
    assert run.is_unfinished and run.iteration_count == 6 and run.scores

    assert Job(command, InIteration(9, signal_current_process(SIGKILL))).wait() == -SIGKILL
    (run,) = read_runs([run_directory])
    assert run.is_unfinished and run.iteration_count == 9 and not run.scores and not run.unsupervised_metrics
    assert str(run_directory / "model_0000008.pth") == load_run_config(run_directory).MODEL.WEIGHTS
    assert not (run_directory / "model_final.pth").exists()
    assert (run_directory / "model_final_0000005.pth").read_bytes() == old_weights
    assert {name: (run_directory / "scores/step_6" / name).read_bytes() for name in old_files} == old_files

    with pytest.raises(DGODError, match=r"9 iterations, more than SOLVER\.MAX_ITER 7"):
        train_model(build_recipe_config(SOURCE, dataset_overrides, run_directory, {"SOLVER.MAX_ITER": 7}), resume=True)
    assert read_run_state(run_directory).max_iter == 20
    train_model(build_recipe_config(SOURCE, dataset_overrides, run_directory, {"SOLVER.MAX_ITER": 9}), resume=True)
    (run,) = read_runs([run_directory])
    assert not run.is_unfinished and run.state.checkpoint.name == "model_final.pth" and run.scores
    final_state, periodic_state = (
        torch.load(run_directory / name) for name in ("model_final.pth", "model_0000008.pth")
    )
    assert (
        have_equal_weights(final_state["model"], periodic_state["model"]) and final_state["trainer"]["iteration"] == 8
    )


@pytest.mark.slow
def test_an_extension_killed_in_scoring_shows_no_earlier_scores(dataset_overrides, run_directory):
    command = ["--resume", *build_recipe_arguments(SOURCE, dataset_overrides, run_directory, {"SOLVER.MAX_ITER": 7})]
    assert Job(command, DuringInference(signal_current_process(SIGKILL))).wait() == -SIGKILL
    (run,) = read_runs([run_directory])
    assert run.iteration_count == 7 and not run.scores and not run.unsupervised_metrics


def test_a_missing_or_reset_marker_is_resolved(run_directory):
    (run_directory / "last_checkpoint").write_text("model_0000002.pth\n")
    state = read_run_state(run_directory)
    assert (state.iteration_count, state.is_finished) == (3, False) and "results.json" in state.stale_files
    (run_directory / "last_checkpoint").unlink()
    state = read_run_state(run_directory)
    assert (state.checkpoint.name, state.is_finished, state.stale_files) == ("model_final.pth", True, ())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("key", "change_dataset"), [("DATASETS.TRAIN", move_first_box), ("DATASETS.UNLABELED", replace_first_image)]
)
def test_resuming_on_changed_data_needs_another_entry(key, change_dataset, datasets, tmp_path):
    run_directory, two_iterations = tmp_path / "run", ONE_ITERATION | {"SOLVER.MAX_ITER": 2}
    train_model(build_recipe_config(SOURCE, datasets, run_directory, ONE_ITERATION))
    checkpoint = (run_directory / "model_final.pth").read_bytes()
    assert bytes(tmp_path) not in checkpoint
    change_dataset(datasets[key])
    with pytest.raises(DGODError, match=f"{key} entry {datasets[key]} have changed"):
        train_model(build_recipe_config(SOURCE, datasets, run_directory, two_iterations), resume=True)
    assert (run_directory / "model_final.pth").read_bytes() == checkpoint
    (tmp_path / "link").symlink_to(tmp_path / "data")
    train_model(
        build_recipe_config(
            SOURCE, datasets | {key: tmp_path / "link" / datasets[key].name}, run_directory, two_iterations
        ),
        True,
    )
    assert read_run_state(run_directory).iteration_count == 2


@pytest.mark.slow
def test_a_fingerprint_depends_on_content_and_not_on_location(dataset_overrides, datasets):
    def compute_both(path):
        return [compute_dataset_fingerprint(str(path), labeled) for labeled in (False, True)]

    path, (images, annotations) = datasets["DATASETS.TRAIN"], compute_both(dataset_overrides["DATASETS.TRAIN"])
    assert compute_both(path) == [images, annotations]
    move_first_box(path)
    assert compute_both(path)[0] == images and compute_both(path)[1] != annotations
    seen_fingerprints = {annotations, compute_both(path)[1]}
    content = json.loads(path.read_bytes())
    for change in (
        {"iscrowd": 1},
        {"category_id": 3 - content["annotations"][0]["category_id"]},
        {"segmentation": [[1, 1, 9, 1, 9, 9], [1, 1, 5, 1, 5, 5, 1, 5]]},
        {"segmentation": [[1, 1, 9, 1, 9, 8], [1, 1, 5, 1, 5, 5, 1, 5]]},
        {"segmentation": {"size": [64, 64], "counts": [4000, 96]}},
    ):
        content["annotations"][0] |= change
        path.write_text(json.dumps(content))
        seen_fingerprints.add(compute_both(path)[1])
    assert len(seen_fingerprints) == 7


def test_a_checksum_covers_a_small_file_and_both_ends_of_a_large_one(tmp_path):
    rng, path = random.Random(0), tmp_path / "image"
    for size, byte_budget in [(rng.randrange(1, 50_000), 2**16) for _ in range(20)] + [(10**6, 1)]:
        content = bytearray(rng.randbytes(size))
        checksums = set()
        for index in (0, size - 1, rng.randrange(size) if size < byte_budget else size // 2):
            content[index] = (content[index] + 1) % 256
            path.write_bytes(content)
            checksums.add(fingerprint._compute_checksum(str(path), byte_budget))
        assert len(checksums) == 3


def test_an_image_set_fingerprint_omits_the_labels_of_an_unlabeled_set(datasets, tmp_path):
    class_directory = shutil.copytree(datasets["DATASETS.UNLABELED"], tmp_path / "set/a")
    keys = ("DATASETS.TRAIN", "DATASETS.UNLABELED")
    before = [compute_image_set_fingerprint(str(tmp_path / "set"), key) for key in keys]
    class_directory.rename(tmp_path / "set/b")
    after = [compute_image_set_fingerprint(str(tmp_path / "set"), key) for key in keys]
    assert before[0] != after[0] and before[1] == after[1]


def test_a_stage_accepts_moved_data_and_refuses_changed_data(dataset_overrides, datasets, tmp_path):
    def open_stage(overrides):
        return prepare_stage_directory(
            build_recipe_config(SOURCE, overrides, tmp_path / "run"), "stage", ("DATASETS.UNLABELED",)
        )

    (open_stage(dataset_overrides) / "output").touch()
    open_stage(datasets)
    replace_first_image(datasets["DATASETS.UNLABELED"])
    with pytest.raises(DGODError, match=r"night have changed since .*stage was made"):
        open_stage(datasets)
    with pytest.raises(DGODError, match=r"made with DATASETS\.UNLABELED"):
        open_stage(dataset_overrides | {"DATASETS.UNLABELED": dataset_overrides["DATASETS.TEST"]})


@pytest.mark.slow
def test_pseudo_labels_from_an_edited_label_file_are_refused(datasets, tmp_path):
    label_path = datasets["DATASETS.UNLABELED"].with_suffix(".json")
    overrides = {"DGOD.COMPONENTS": "SelfTraining", "DGOD.SELF_TRAINING.LABELER": label_path}
    cfg = build_recipe_config(SOURCE, datasets, tmp_path / "run", ONE_ITERATION | overrides)
    train_model(cfg)
    move_first_box(label_path)
    with pytest.raises(DGODError, match="LABELER file digest"):
        train_model(cfg, resume=True)


@pytest.mark.slow
def test_a_comparison_reuses_runs_by_config_and_data(datasets, tmp_path):
    def get_checkpoint_times():
        paths = output_directory.rglob("model_final.pth")
        return {path.parent.parent.name: path.stat().st_mtime_ns for path in paths}

    first, second = (
        build_recipe_config(SOURCE, datasets, "unused", ONE_ITERATION | {"SOLVER.BASE_LR": lr}) for lr in (0.01, 0.02)
    )
    output_directory = tmp_path / "table"
    compare_configs({"a": first}, [1], output_directory)
    first_times = get_checkpoint_times()
    configs = {"a": second, "configs/a": first}  # the added config takes the first run's name
    table = compare_configs(configs, [1], output_directory)
    times = get_checkpoint_times()
    assert times.keys() == {"a", "a_2"} and times["a"] == first_times["a"]
    assert compare_configs(configs, [1], output_directory) == table

    record_path = output_directory / "a/seed_1/comparison.json"
    record_path.write_text(json.dumps(json.loads(record_path.read_bytes()) | {"scores": {"stale": 1}}))
    move_first_box(datasets["DATASETS.TEST"])
    assert "stale" not in compare_configs({"b": first}, [1], output_directory)
    move_first_box(datasets["DATASETS.TRAIN"])
    with pytest.raises(DGODError, match=r"day\.json have changed since .*seed_1 was trained"):
        compare_configs({"b": first}, [1], output_directory)
    assert get_checkpoint_times() == times


def test_a_flipped_bit_in_any_tensor_is_refused(tmp_path):
    rng, path = random.Random(0), tmp_path / "model.pth"
    weights = {str(index): torch.rand(rng.randrange(4, 400_000)) for index in range(4)}
    torch.save({"model": weights}, path)
    content = path.read_bytes()
    for tensor in weights.values():
        damaged = bytearray(content)
        damaged[content.index(tensor.numpy().tobytes()) + rng.randrange(tensor.nbytes)] ^= 1
        path.write_bytes(damaged)
        with pytest.raises(DGODError, match=r"model\.pth is damaged: Bad CRC-32"):
            read_checkpoint(path)


def test_the_old_torch_format_loads_wherever_torch_can_load_it_safely(tmp_path):
    weights, path = {"weight": torch.rand(9)}, tmp_path / "model.pth"
    torch.save(weights, path, _use_new_zipfile_serialization=False)
    try:
        torch.load(path, weights_only=True)
    except pickle.UnpicklingError:
        with pytest.raises(DGODError, match=r"format from before torch 1\.6.*save it again"):
            read_checkpoint(path)
    else:
        assert have_equal_weights(read_checkpoint(path)["model"], weights)


def test_a_file_without_crcs_loads(tmp_path):
    weights, path = {"weight": torch.rand(9)}, tmp_path / "model.pth"
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        torch.save(weights, path)
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is not None
    assert have_equal_weights(read_checkpoint(path)["model"], weights)


def test_a_flipped_bit_in_a_style_bank_is_refused(dataset_overrides, tmp_path):
    cfg, path = build_recipe_config("small/secot.yaml", dataset_overrides, tmp_path), tmp_path / "bank.safetensors"
    bank = StyleBank(torch.rand(2, 3), torch.rand(4), {"format_version": 1, "learnt_for": get_compatibility_keys(cfg)})
    bank.save(path)
    assert read_bank(cfg, path).about == bank.about
    content = bytearray(path.read_bytes())
    content[-4] ^= 1
    path.write_bytes(content)
    with pytest.raises(DGODError, match="fail their CRC-32"):
        read_bank(cfg, path)
