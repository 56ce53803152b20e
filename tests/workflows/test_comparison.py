import json
import statistics

import pytest

from dgod_d2.cli.main import main
from dgod_d2.workflows.comparison import format_results_table
from support.tiny import build_run_arguments, have_equal_weights, load_final_checkpoint


def test_the_table_gives_the_mean_and_the_standard_deviation():
    common = {"steps": 9, "hardware": "a chip"}
    scores = [{"/data/a.json": score, "b": None} for score in (10, 20, 60)]
    records = [common | {"seed": seed, "seconds": 30 * seed, "scores": s} for seed, s in enumerate(scores, 1)]
    header, _, row = (
        [column.strip() for column in line.split("|")[1:-1]]
        for line in format_results_table({"x": records}).split("\n")
    )
    assert header[:3] == ["Config", "a", "b"]
    assert row == ["x", f"30.0 ± {statistics.stdev([10, 20, 60]):.1f}", "", "1, 2, 3", "9", "1.0", "a chip"]


@pytest.mark.slow
def test_each_config_runs_once_with_each_seed(dataset_overrides, tmp_path, capsys):
    def run_compare(overrides=None):
        options = [
            "--config-files",
            "small/source.yaml",
            "small/msda.yaml",
            "--seeds",
            "4",
            "5",
            "--output",
            str(tmp_path),
        ]
        main(["compare", *options, *build_run_arguments("", dataset_overrides, "unused", overrides)[2:]])
        return (tmp_path / "table.md").read_text(encoding="utf-8")

    table = run_compare()
    results = json.loads((tmp_path / "msda/seed_5/results.json").read_text())
    record = json.loads((tmp_path / "msda/seed_5/comparison.json").read_text())
    assert record["scores"] == {entry: tasks["bbox"]["AP50"] for entry, tasks in results.items()}
    assert table in capsys.readouterr().out and table.count("±") == 2
    assert not have_equal_weights(
        *(load_final_checkpoint(tmp_path / f"source/seed_{seed}")["model"] for seed in (4, 5))
    )
    assert run_compare() == table and "Saving checkpoint" not in capsys.readouterr().out
    with pytest.raises(SystemExit, match=r"another SOLVER\.BASE_LR"):
        run_compare({"SOLVER.BASE_LR": 0.5})


@pytest.mark.slow
def test_the_table_lists_overlap_and_binding_limits_below_its_rows(dataset_overrides, tmp_path):
    overrides = {
        "DATASETS.TEST": dataset_overrides["DATASETS.TRAIN"],
        "TEST.DETECTIONS_PER_IMAGE": 1,
        "MODEL.ROI_HEADS.SCORE_THRESH_TEST": 0.0,
        "DGOD.TEST.SCORE_THRESH": 0.0,
        "SOLVER.MAX_ITER": 1,
    }
    options = ["--config-files", "small/source.yaml", "--seeds", "1", "2", "--output", str(tmp_path)]
    command = ["compare", *options, *build_run_arguments("", dataset_overrides, "unused", overrides)[2:]]
    for _ in range(2):  # the second table is built from the stored records
        main(command)
        _, overlap, limit = (tmp_path / "table.md").read_text(encoding="utf-8").split("\n\n")
        assert overlap.startswith("source, day.json: ") and "DATASETS.TRAIN" in overlap
        assert limit.startswith("source, day.json: 8 image(s)") and "TEST.DETECTIONS_PER_IMAGE" in limit
