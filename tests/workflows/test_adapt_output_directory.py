"""`dgod adapt` refuses an output directory that holds another model's run or a user's file."""

import pytest

from dgod_d2.cli.main import main
from support.saved_runs import save_run


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def run_adapt(run_directory, images, output_directory, *arguments):
    options = ["--config-file", run_directory / "config.yaml", "--weights", run_directory, "--images", images]
    main(list(map(str, ["adapt", *options, "--output", output_directory, *arguments])))


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    return save_run(tmp_path_factory.mktemp("input") / "run", "small/source.yaml")


@pytest.mark.parametrize("arguments", [[], ["--resume"]])
def test_the_input_run_is_refused_as_the_output(run_directory, dataset_overrides, arguments):
    files = read_files(run_directory)
    with pytest.raises(SystemExit, match="holds the weights being adapted"):
        run_adapt(run_directory, dataset_overrides["DATASETS.UNLABELED"], run_directory, *arguments)
    assert read_files(run_directory) == files


@pytest.mark.parametrize("initial_weights", ["", "other.pth"])
def test_resume_refuses_a_run_that_started_from_other_weights(
    run_directory, dataset_overrides, tmp_path, monkeypatch, initial_weights
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.pth").write_bytes(b"other weights")
    images, output_directory = dataset_overrides["DATASETS.UNLABELED"], tmp_path / "adapted"
    output_directory.mkdir()
    config = f"MODEL: {{WEIGHTS: '{initial_weights}'}}\nDATASETS: {{UNLABELED: ['{images}']}}"
    (output_directory / "config.yaml").write_text(config)
    files = read_files(tmp_path)
    with pytest.raises(SystemExit, match=r"started from MODEL\.WEIGHTS"):
        run_adapt(run_directory, images, output_directory, "--resume")
    assert read_files(tmp_path) == files


def test_an_overridden_output_directory_keeps_a_users_labels(run_directory, dataset_overrides, tmp_path):
    (tmp_path / "first_labels.json").write_text('{"annotations": [{"id": 1}]}')
    files = read_files(tmp_path)
    with pytest.raises(SystemExit, match=r"first_labels\.json exists"):
        run_adapt(run_directory, dataset_overrides["DATASETS.UNLABELED"], tmp_path / "unused", "OUTPUT_DIR", tmp_path)
    assert read_files(tmp_path) == files
