"""Shipped configs reduced to run in under a second, and random inputs for them."""

import copy
import json
from pathlib import Path

import torch
from detectron2.modeling import build_model
from detectron2.structures import Boxes, Instances

from dgod_d2 import load_config, model_zoo
from dgod_d2.methods.secot.bank import StyleBank
from dgod_d2.modeling.backbones.stages import get_stage_shapes

TINY = {
    "DGOD.ALLOW_UNUSED_SETTINGS": True,  # these overrides serve every method
    "MODEL.DEVICE": "cpu",
    "MODEL.FPN.OUT_CHANNELS": 16,
    "MODEL.ROI_BOX_HEAD.FC_DIM": 32,
    "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 8,
    "MODEL.RPN.POST_NMS_TOPK_TRAIN": 20,
    "MODEL.RPN.POST_NMS_TOPK_TEST": 20,
    "DGOD.TIMM.PRETRAINED": False,
    "DGOD.CLIP.NAME": f"local-dir:{Path(__file__).parents[1] / 'tiny_clip'}",
    "DGOD.CLIP.PRETRAINED": "",
    "DGOD.SECOT.EXTRACTORS.WIDTH": 8,
    "DGOD.CSDA.PIXEL_WIDTH": 8,
    "DGOD.CSDA.INSTANCE_WIDTH": 8,
    "DGOD.CSDA.NODES": 10,
    "DGOD.YOLO.WIDTH": 4,
    "SEED": 1,
}
# timm's smallest test network keeps iterations and checkpoints small.
QUICK_RUN = {
    "DGOD.TIMM.NAME": "test_resnet",
    "INPUT.MIN_SIZE_TRAIN": (64,),
    "INPUT.MIN_SIZE_TEST": 64,
    "DATALOADER.NUM_WORKERS": 0,
    "SOLVER.IMS_PER_BATCH": 4,
    "SOLVER.MAX_ITER": 6,
    "SOLVER.STEPS": (4,),
    "SOLVER.WARMUP_ITERS": 2,
    "DGOD.LOADER.TARGET_FRACTION": 0.5,
    "DGOD.OSGAN.WIDTH": 4,
    "DGOD.OSGAN.BLOCKS": 1,
    "DGOD.OSGAN.MAX_ITER": 4,
    "DGOD.OSGAN.CHECKPOINT_PERIOD": 2,
    "DGOD.OSGAN.IMS_PER_BATCH": 4,
    "DGOD.OSGAN.CROP_SIZE": 32,
    "DGOD.SECOT.STYLES.COUNT": 5,
    "DGOD.SECOT.STYLES.AT_ONCE": 2,
    "DGOD.SECOT.STYLES.STEPS": 2,
    "DGOD.SECOT.STYLES.IMAGES": 4,
    "DGOD.MEAN_TEACHER.START": 0.34,
    "DGOD.RELIGHTING.START": 0.17,
    "DGOD.MSDA.START": 0.17,
    "DGOD.CSDA.START": 0.17,
    "DGOD.MEAN_TEACHER.SCORE_THRESH": 0.1,
    "DGOD.SELF_TRAINING.START": 0.34,
    "DGOD.SELF_TRAINING.FRACTIONS": (0.5, 1.0),
    "DGOD.SELF_TRAINING.SCORE_THRESH": 0.1,
}


def flatten_overrides(*groups):
    """Convert dicts of config overrides to one `KEY VALUE` list."""
    return [item for group in groups for pair in group.items() for item in pair]


def build_model_config(name="small/source.yaml", overrides=None):
    """Load the shipped config `name` with the `TINY` overrides and three classes."""
    return load_config(
        model_zoo.get_config_file(name), flatten_overrides(TINY, {"MODEL.ROI_HEADS.NUM_CLASSES": 3}, overrides or {})
    )


def build_trainable_model(cfg):
    """Build the model with the state that hooks would provide: a random style bank and a teacher."""
    model = build_model(cfg)
    if "StyleEvolution" in model.components:
        component = model.components["StyleEvolution"]
        channels = get_stage_shapes(model.backbone)[component.layer].channels if component.layer else 3
        width = len(component.space.create_initial_style(torch.rand(1, channels, 2, 2)))
        component.set_bank(StyleBank(torch.rand(3, width), torch.randn(12), {}))
    if "MeanTeacher" in model.components:
        model.components["MeanTeacher"].teachers = [copy.deepcopy(model).eval().requires_grad_(False)]
    return model


def build_run_config(name, dataset_overrides, directory, overrides=None):
    """Load the shipped config `name` for a six-iteration run in `directory`."""
    return build_model_config(name, QUICK_RUN | dataset_overrides | {"OUTPUT_DIR": directory} | (overrides or {}))


def build_run_arguments(name, dataset_overrides, directory, overrides=None):
    """Return the command-line arguments that correspond to `build_run_config`."""
    pairs = flatten_overrides(TINY, QUICK_RUN, dataset_overrides, {"OUTPUT_DIR": directory}, overrides or {})
    return ["--config-file", name, *map(str, pairs)]


def make_random_boxes(count, height, width):
    """Return [count, 4] XYXY boxes inside the image, with sides of at least 6 pixels."""
    limits = torch.tensor([width, height])
    top_left = torch.rand(count, 2) * (limits - 8)
    return torch.cat([top_left, top_left + 6 + torch.rand(count, 2) * (limits - top_left - 6)], 1)


def make_random_input(height, width, boxes=None, classes=3):
    """Return a Detectron2 input with a random image and ground truth. Without a box count it is unlabeled."""
    sample = {"image": torch.randint(0, 256, (3, height, width), dtype=torch.uint8)}
    if boxes is not None:
        sample["instances"] = Instances(
            (height, width),
            gt_boxes=Boxes(make_random_boxes(boxes, height, width)),
            gt_classes=torch.randint(0, classes, (boxes,)),
        )
    return sample


def have_equal_weights(first_state, second_state):
    """Whether two state dicts are identical."""
    return first_state.keys() == second_state.keys() and all(
        torch.equal(first_state[name], second_state[name]) for name in first_state
    )


def load_final_checkpoint(directory):
    """Load the final checkpoint of the run in `directory`."""
    return torch.load(directory / "model_final.pth")


def read_last_metrics(directory):
    """Return the last logged value of each metric."""
    lines = (directory / "metrics.json").read_text().splitlines()
    return {name: value for line in lines for name, value in json.loads(line).items()}
