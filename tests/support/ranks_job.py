"""The jobs that each rank runs in `test_ranks.py`. One launch covers many cases, since starting ranks is slow."""

import os
from pathlib import Path

import torch
from detectron2.engine.hooks import CallbackHook
from detectron2.utils import comm

from dgod_d2 import COMPONENT_REGISTRY, Component, DGODError, DGODTrainer
from dgod_d2.engine.distributed.ddp import unwrap_ddp
from dgod_d2.workflows.run import evaluate_only
from support.recipes import RECIPES, SOURCE, build_recipe_config

_OVERRIDES = {
    SOURCE: {"MODEL.RESNETS.NORM": "BN", "DGOD.SOLVER.ACCUMULATE": 2},
    "small/msda.yaml": {"MODEL.ROI_HEADS.NAME": "MSDAROIHeads", "DGOD.COMPONENTS": "NanOnOneRank"},
    "small/progressive.yaml": {"DGOD.TEST.SCORE_THRESH": 0.3},
    "small/cocogan.yaml": {"TEST.EVAL_PERIOD": 4},
}
CASES = {Path(name).stem: (name, _OVERRIDES.get(name, {})) for name in RECIPES}
CASES["secot_paper"] = ("secot/ablations/all.yaml", {"DGOD.SECOT.START": 0.34})
CASES["mean_teacher_yolo"] = (
    "small/source_yolo.yaml",
    {"DGOD.COMPONENTS": "MeanTeacher", "DGOD.MEAN_TEACHER.SOFT": False, "DGOD.EMA.ENABLED": True},
)
ADVERSARIAL_CASES = ("csda", "csda_fcos", "msda_yolo")


@COMPONENT_REGISTRY.register()
class NanOnOneRank(Component):
    call_count = 0

    def add_losses(self, step):
        self.call_count += 1
        step.losses["loss_nan"] = torch.tensor(torch.nan if (self.call_count, comm.get_rank()) == (2, 1) else 0.0)


def run_case(cfg):
    trainer = DGODTrainer(cfg)
    model, sums = unwrap_ddp(trainer.model), []
    record_sums = CallbackHook(
        after_step=lambda _: sums.append(torch.stack([p.detach().sum() for p in model.parameters()]))
    )
    trainer.register_hooks([record_sums])
    trainer.train()
    streams = getattr(trainer.data_loader, "streams", None)
    state = {
        "weights": model.state_dict(),
        "ema": trainer.ema.averaged if trainer.ema else {},
        "sums": sums,
        "styles": [module.styles for module in model.modules() if hasattr(module, "styles")],
        "pseudo_labels": streams
        and [(r["image_id"], [a["bbox"] for a in r["annotations"]]) for r in streams.labeled_target],
    }
    torch.save(state, Path(cfg.OUTPUT_DIR, f"rank_{comm.get_rank()}.pth"))


def train_without_alignment_nodes(dataset_overrides, directory: Path):
    """No target region reaches the score threshold, and half of the source images have no box."""
    torch.set_num_threads(1)
    overrides = {"SOLVER.IMS_PER_BATCH": 8, "DATALOADER.FILTER_EMPTY_ANNOTATIONS": False, "DGOD.CSDA.SCORE_THRESH": 1.0}
    overrides["DGOD.SOLVER.MAX_BAD_STEPS"] = 1
    for case in ADVERSARIAL_CASES:
        run_case(build_recipe_config(f"small/{case}.yaml", dataset_overrides, directory / case, overrides))


def build_evaluation_config(dataset_overrides, directory, output):
    """One test image, so that a second rank has none."""
    overrides = {"MODEL.WEIGHTS": directory / "source/model_final.pth", "DGOD.TEST.SCORE_THRESH": 0.1}
    return build_recipe_config(
        SOURCE, dataset_overrides | {"DATASETS.TEST": directory / "single.json"}, output, _OVERRIDES[SOURCE] | overrides
    )


def run_cases(dataset_overrides, digits, directory: Path):
    os.environ["DETECTRON2_DATASETS"] = str(digits)
    torch.set_num_threads(1)
    for case, (name, overrides) in CASES.items():
        run_case(build_recipe_config(name, dataset_overrides, directory / case, overrides))
    evaluate_only(build_evaluation_config(dataset_overrides, directory, directory / "scored"))
    comm.synchronize()
    if comm.get_rank() == 1:
        raise DGODError("rank 1 fails")
    comm.synchronize()
