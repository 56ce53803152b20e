"""
Resident host memory over a long run and over repeated scoring, on Linux. The model is tiny, so that a leak stands out.

    python benchmarks/memory.py [--steps 5000] [--scorings 50] [KEY VALUE ...]
"""

import argparse
import logging
import os
import tempfile
from pathlib import Path

from detectron2.engine import HookBase
from tabulate import tabulate

from dgod_d2 import DGODTrainer, load_config, model_zoo
from dgod_d2.data.generated import write_scenes

TINY = {
    "DGOD.TIMM.NAME": "test_resnet",
    "DGOD.TIMM.PRETRAINED": False,
    "DGOD.EMA.ENABLED": True,
    "DGOD.LOADER.TARGET_FRACTION": 0.5,
    "MODEL.FPN.OUT_CHANNELS": 8,
    "MODEL.ROI_BOX_HEAD.FC_DIM": 16,
    "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 8,
    "MODEL.RPN.PRE_NMS_TOPK_TRAIN": 20,
    "MODEL.RPN.POST_NMS_TOPK_TRAIN": 20,
    "MODEL.RPN.POST_NMS_TOPK_TEST": 20,
    "INPUT.MIN_SIZE_TRAIN": 64,
    "INPUT.MIN_SIZE_TEST": 64,
    "DATALOADER.NUM_WORKERS": 0,  # so that loading is in the measured process
    "SOLVER.IMS_PER_BATCH": 2,
    "SOLVER.BASE_LR": 0.001,
    "SEED": 1,
}
SAMPLE_COUNT = 5


def get_resident_megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


class MemoryHook(HookBase):
    def __init__(self) -> None:
        self.rows: list[tuple[str, float]] = []

    def record_memory(self, unit: str, done: int, total: int) -> None:
        if done % max(total // SAMPLE_COUNT, 1) == 0:
            self.rows.append((f"{done} {unit}", get_resident_megabytes()))

    def after_step(self) -> None:
        self.record_memory("steps", self.trainer.iter + 1, self.trainer.max_iter)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--scorings", type=int, default=50)
    parser.add_argument("overrides", nargs=argparse.REMAINDER, help="config overrides")
    args = parser.parse_args()
    logging.disable(logging.INFO)
    with tempfile.TemporaryDirectory() as directory:
        day = write_scenes(Path(directory, "day.json"), 64, night=False, seed=1, size=(64, 64))
        night = write_scenes(Path(directory, "night.json"), 32, night=True, seed=2, size=(64, 64))
        data = {"DATASETS.TRAIN": day, "DATASETS.UNLABELED": night, "DATASETS.TEST": night}
        config_values = TINY | data | {"SOLVER.MAX_ITER": args.steps, "OUTPUT_DIR": directory}
        overrides = [item for pair in config_values.items() for item in pair] + args.overrides
        trainer = DGODTrainer(load_config(model_zoo.get_config_file("small/msda.yaml"), overrides))
        memory_hook = MemoryHook()
        trainer.register_hooks([memory_hook])
        trainer.train()
        for done in range(1, args.scorings + 1):
            trainer.test(trainer.cfg, trainer.model)
            memory_hook.record_memory("scorings", done, args.scorings)
    print(tabulate(memory_hook.rows, ["after", "resident MB"], "github", floatfmt=".1f"))


if __name__ == "__main__":
    main()
