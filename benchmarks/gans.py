"""
The steps of OSGAN and CoCoGAN on random images, beside the same models in eager float32.

    python benchmarks/gans.py [--case NAME ...]
"""

import argparse
import itertools
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.modeling import build_model
from harness import ON_GPU, get_synchronized_time, load_shipped_config, print_table, run_in_subprocess

from dgod_d2.engine.gan_training import GANModel
from dgod_d2.engine.step import StepOptions, StepRunner
from dgod_d2.methods.cocogan.domains import get_channel_count
from dgod_d2.methods.progressive.osgan import build_osgan
from dgod_d2.modeling.acceleration import accelerate_training

CASES = {
    "osgan_small": "small/progressive",
    "osgan_paper": "progressive/vgg16_air_sarship",
    "cocogan_small": "small/cocogan",
    "cocogan_paper": "cocogan/grey_to_negative",
}
_SECONDS = 5


def build_gan_and_batch(cfg: CfgNode) -> tuple[GANModel, list[dict[str, Any]]]:
    def make_images(*shape: int) -> torch.Tensor:
        return torch.randint(0, 256, shape, dtype=torch.uint8)

    if cfg.MODEL.META_ARCHITECTURE == "CoCoGAN":
        gan_cfg, half = cfg.DGOD.COCOGAN, cfg.SOLVER.IMS_PER_BATCH // 2
        cfg.DGOD.DATA.CLASSES = tuple("0123456789")
        domains = dict.fromkeys(("task_source", "unrelated_source"), gan_cfg.SOURCE_DOMAIN)
        domains["unrelated_target"] = gan_cfg.TARGET_DOMAIN
        gan = build_model(cfg)
        accelerate_training(cfg, gan, cfg.SOLVER.MAX_ITER)
        return gan, [{name: make_images(half, get_channel_count(domain), 28, 28) for name, domain in domains.items()}]
    gan_cfg = cfg.DGOD.OSGAN
    shape = (gan_cfg.CROPS_PER_IMAGE, gan_cfg.CROP_SIZE, gan_cfg.CROP_SIZE, 3 + gan_cfg.RADAR_MODEL)
    return build_osgan(cfg), [
        {"crops": make_images(*shape), "is_target": slot % 2} for slot in range(gan_cfg.IMS_PER_BATCH)
    ]


def time_iteration(config: str, fast: bool) -> float:
    """Milliseconds a step."""
    gan, batch = build_gan_and_batch(load_shipped_config(config, ("DGOD.FAST.ENABLED", fast)))
    step_runner = StepRunner(gan, itertools.repeat(batch), gan.create_optimizer(1e-4), StepOptions(1, "", ""))
    for step in range(10 if ON_GPU else 1):
        step_runner.run_iteration(step)
    start, iteration_count = get_synchronized_time(), 0
    while get_synchronized_time() - start < _SECONDS:
        step_runner.run_iteration(iteration_count := iteration_count + 1)
    return 1000 * (get_synchronized_time() - start) / iteration_count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--case", action="append", choices=CASES, help="default: all")
    rows = []
    for name in parser.parse_args().case or CASES:
        plain, fast = (run_in_subprocess(time_iteration, CASES[name], fast) for fast in (False, True))
        rows.append({"case": name, "float32 ms": plain, "our ms": fast, "speed-up": plain / fast})
    print_table(rows)


if __name__ == "__main__":
    main()
