"""Burn-in, and the phase controller that it uses together with self-training."""

import pytest
import torch

from dgod_d2 import DGODError, DGODTrainer
from dgod_d2.engine import phases
from dgod_d2.workflows.run import train_model
from support.tiny import build_run_config, have_equal_weights, load_final_checkpoint


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "baseline", "overrides"),
    [
        ("secot", "source", {"DGOD.SECOT.START": 0.5, "DGOD.SECOT.DISENTANGLE": True}),
        ("csda_fcos", "source_fcos", {"DGOD.CSDA.START": 0.5, "SOLVER.IMS_PER_BATCH": 8}),
        ("msda_yolo", "source_yolo", {"DGOD.MSDA.START": 0.5, "SOLVER.IMS_PER_BATCH": 8}),
    ],
)
def test_the_burn_in_equals_the_source_only_run(name, baseline, overrides, dataset_overrides, tmp_path):
    for recipe, recipe_overrides in ((name, overrides), (baseline, {})):
        train_model(
            build_run_config(
                f"small/{recipe}.yaml",
                dataset_overrides,
                tmp_path / recipe,
                recipe_overrides | {"SOLVER.CHECKPOINT_PERIOD": 1},
            )
        )
    for iteration, is_equal in ((2, True), (4, False)):
        method_state, baseline_state = (
            torch.load(tmp_path / recipe / f"model_000000{iteration}.pth")["model"] for recipe in (name, baseline)
        )
        assert have_equal_weights({key: method_state[key] for key in baseline_state}, baseline_state) == is_equal


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"DGOD.MSDA.START": 1}, "fraction of SOLVER.MAX_ITER"),
        ({"DGOD.MSDA.START": 0.9, "DGOD.COMPONENTS": "SelfTraining"}, "less than DGOD.SELF_TRAINING.START"),
    ],
)
def test_an_invalid_start_fraction_is_refused(overrides, message, dataset_overrides, tmp_path):
    with pytest.raises(DGODError, match=message):
        train_model(build_run_config("small/msda.yaml", dataset_overrides, tmp_path, overrides))


@pytest.mark.slow
def test_resuming_in_the_rounds_does_not_start_alignment_again(dataset_overrides, tmp_path):
    overrides = {"DGOD.COMPONENTS": "[SelfTraining,MultiscaleAlignment]", "DGOD.MSDA.START": 0.17}
    cfg = build_run_config(
        "small/source.yaml", dataset_overrides, tmp_path, overrides | {"SOLVER.CHECKPOINT_PERIOD": 3}
    )
    train_model(cfg)
    reference_state = load_final_checkpoint(tmp_path)["model"]
    (tmp_path / "model_final.pth").unlink()
    (tmp_path / "last_checkpoint").write_text("model_0000002.pth")
    train_model(cfg, resume=True)
    assert have_equal_weights(load_final_checkpoint(tmp_path)["model"], reference_state)


def test_switching_the_phase_updates_gradients_ddp_and_batches(dataset_overrides, tmp_path, monkeypatch):
    trainer = DGODTrainer(build_run_config("small/msda.yaml", dataset_overrides, tmp_path))
    wrapped_models = []
    monkeypatch.setattr(phases, "wrap_ddp", lambda model: wrapped_models.append(model) or model)
    component = trainer.model.components["MultiscaleAlignment"]
    for is_active, expected_wrap_count in ((True, 0), (False, 1), (False, 1), (True, 2)):
        phases.switch_phase(trainer, {"MultiscaleAlignment": is_active, "NotInTheModel": False})
        assert {parameter.requires_grad for parameter in component.parameters()} == {is_active}
        assert any(sample["is_target"] for sample in next(iter(trainer.data_loader))) == is_active
        assert len(wrapped_models) == expected_wrap_count
