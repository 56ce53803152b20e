"""An ordinary Detectron2 training script. The lines marked `dgod` are all that it needs for our methods."""

from argparse import Namespace
from collections.abc import Iterable

import my_component  # noqa: F401  # dgod: only for a component of your own
import my_project
from detectron2.config import CfgNode
from detectron2.engine import DefaultTrainer, default_argument_parser, default_setup, launch
from detectron2.evaluation import COCOEvaluator

import dgod_d2  # dgod


class Trainer(DefaultTrainer):
    build_optimizer = staticmethod(dgod_d2.build_optimizer)  # dgod

    @classmethod
    def build_train_loader(cls, cfg: CfgNode) -> Iterable[list[dict]]:
        mapper = my_project.build_mapper(cfg)
        return dgod_d2.build_train_loader(cfg, mapper=mapper)  # dgod: was build_detection_train_loader

    @classmethod
    def build_evaluator(cls, cfg: CfgNode, dataset_name: str) -> COCOEvaluator:
        return COCOEvaluator(dataset_name, output_dir=cfg.OUTPUT_DIR)


def build_trainer(args: Namespace) -> Trainer:
    cfg = dgod_d2.load_config(args.config_file, args.opts)  # dgod: was get_cfg and two merges
    dgod_d2.setup_datasets(cfg)  # dgod
    cfg.freeze()
    default_setup(cfg, args)
    trainer = Trainer(cfg)
    trainer.register_hooks(dgod_d2.build_method_hooks(cfg))  # dgod
    trainer.resume_or_load(resume=args.resume)
    return trainer


def main(args: Namespace) -> None:
    build_trainer(args).train()


if __name__ == "__main__":
    args = default_argument_parser().parse_args()
    launch(main, args.num_gpus, args.num_machines, args.machine_rank, args.dist_url, args=(args,))
