"""A run directory, a bundle and a style bank of format 1, which `generate.py` wrote, open, predict and resume."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from dgod_d2 import DGODTrainer, Predictor, load_config, model_zoo
from dgod_d2.checkpoint.run_state import read_run_state
from dgod_d2.data.imaging.images import read_image
from dgod_d2.inference.export import export_run
from dgod_d2.methods.secot.bank import read_bank
from dgod_d2.methods.secot.stage import make_bank
from dgod_d2.report.runs import read_runs
from dgod_d2.workflows.comparison import compare_configs
from dgod_d2.workflows.run import train_model
from format_1.generate import OVERRIDES
from support.saved_runs import assert_same_boxes, convert_to_arrays

RUN = Path("table/secot/seed_1")
BANK = RUN / "stages/styles/bank.safetensors"


@pytest.fixture(autouse=True)
def _copy_stored_files(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).with_name("data"), tmp_path, dirs_exist_ok=True)
    shutil.copytree(Path(__file__).parents[1] / "tiny_clip", tmp_path / "tiny_clip")
    for path in (tmp_path / RUN).rglob("*"):
        if path.suffix in (".json", ".yaml"):
            path.write_bytes(path.read_bytes().replace(b"/data/", bytes(tmp_path) + b"/"))
    monkeypatch.chdir(tmp_path)


def export_scores():
    export_run(RUN, "bundle", "exported")
    return json.loads(Path("exported/bundle.json").read_bytes())["scores"]


@pytest.mark.parametrize("source", [RUN, RUN / "model_final.pth", Path("bundle")], ids=str)
def test_stored_weights_give_the_stored_detections(source):
    expected = json.loads(Path("detections.json").read_bytes())
    detections = convert_to_arrays(Predictor(source)(read_image("day/0000.png")))
    assert_same_boxes(detections, [np.array(expected[key]) for key in ("boxes", "scores", "classes")])


def test_a_stored_run_is_finished_and_keeps_its_scores():
    (run,) = read_runs([RUN])
    assert run.state.is_finished and run.scores and run.unsupervised_metrics and not run.notes
    assert export_scores() == json.loads(Path("bundle/bundle.json").read_bytes())["scores"] != {}


def test_a_stored_style_bank_is_read_and_reused():
    cfg = load_config(RUN / "config.yaml")
    expected = torch.load(RUN / "model_final.pth")["trainer"]["hooks"]["StyleStage"]
    for bank in (read_bank(cfg, BANK), read_bank(cfg, RUN / "model_final.pth"), make_bank(cfg)):
        assert torch.equal(bank.styles, expected["styles"]) and bank.about == expected["about"]


@pytest.mark.slow
def test_a_stored_run_resumes_with_all_its_state():
    cfg, stored = load_config(RUN / "config.yaml", ["SOLVER.MAX_ITER", 10]), torch.load(RUN / "model_final.pth")
    trainer = DGODTrainer(cfg)
    trainer.resume_or_load(resume=True)
    assert trainer.start_iter == 8
    restored = trainer.model.state_dict(), trainer.ema.averaged, trainer.state_dict()["optimizer"]
    torch.testing.assert_close(
        restored, (stored["model"], stored["ema"], stored["trainer"]["optimizer"]), atol=0, rtol=0
    )
    train_model(cfg, resume=True)
    state = read_run_state(RUN)
    assert (state.iteration_count, state.is_finished, state.stale_files) == (10, True, ())
    assert (RUN / "scores/step_8/signals.json").exists()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["model_resume.pth", "model_final.pth"], ids=["in_training", "in_scoring"])
def test_the_scores_of_a_stored_run_that_was_extended_and_killed_are_stale(name):
    torch.save(torch.load(RUN / "model_final.pth") | {"iteration": 9}, RUN / name)
    (RUN / "last_checkpoint").write_text(name)
    with (RUN / "log.txt").open("a") as stream:
        stream.write(f"Saving checkpoint to {RUN / name}\n")
    results = (RUN / "results.json").read_bytes()
    (run,) = read_runs([RUN])
    assert run.state.checkpoint.name == name and not run.scores and not run.unsupervised_metrics
    assert export_scores() == {}
    cfg = load_config(RUN / "config.yaml", ["SOLVER.MAX_ITER", 10])
    DGODTrainer(cfg).resume_or_load(resume=True)
    assert (RUN / "scores/earlier/results.json").read_bytes() == results and not (RUN / "results.json").exists()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["secot", "small/secot"])
def test_a_stored_comparison_is_reused_under_any_name(name):
    overrides = [*OVERRIDES.split(), "DGOD.CLIP.PRETRAINED", "", "MODEL.WEIGHTS", ""]
    cfg = load_config(model_zoo.get_config_file("small/secot.yaml"), overrides)
    expected_columns = Path("table/table.md").read_text().splitlines()[-1].split("|")[2:]
    log = (RUN / "log.txt").read_bytes()
    assert compare_configs({name: cfg}, [1], Path("table")).splitlines()[-1].split("|")[2:] == expected_columns
    assert (RUN / "log.txt").read_bytes() == log and not Path("table/small").exists()
