"""
Write the format 1 files in this directory. Run it with commit 28d24a0 on PYTHONPATH, and with no later one:
the files stand for what users stored then. Dataset paths are stored under the placeholder `/data`.
"""

import json
import shutil
import tempfile
from contextlib import chdir
from pathlib import Path

from dgod_d2 import Predictor, load_config, model_zoo
from dgod_d2.data.generated import write_scenes
from dgod_d2.inference.export import export_run

OVERRIDES = """
MODEL.DEVICE cpu  MODEL.BACKBONE.NAME build_resnet_backbone  MODEL.BACKBONE.FREEZE_AT 0
MODEL.RESNETS.DEPTH 50  MODEL.RESNETS.OUT_FEATURES [res2]  MODEL.RESNETS.STEM_OUT_CHANNELS 4
MODEL.RESNETS.WIDTH_PER_GROUP 2  MODEL.RESNETS.RES2_OUT_CHANNELS 8  MODEL.RESNETS.NORM FrozenBN
MODEL.ANCHOR_GENERATOR.SIZES [[16]]
MODEL.RPN.IN_FEATURES [res2]  MODEL.RPN.POST_NMS_TOPK_TRAIN 20  MODEL.RPN.POST_NMS_TOPK_TEST 10
MODEL.ROI_HEADS.IN_FEATURES [res2]  MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE 8  MODEL.ROI_HEADS.SCORE_THRESH_TEST 0.0
MODEL.ROI_BOX_HEAD.FC_DIM 16  MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION 3
INPUT.MIN_SIZE_TRAIN 64  INPUT.MIN_SIZE_TEST 64  DATALOADER.NUM_WORKERS 0
SOLVER.IMS_PER_BATCH 2  SOLVER.MAX_ITER 8  SOLVER.STEPS []  SOLVER.WARMUP_ITERS 1  SOLVER.BASE_LR 0.01
DGOD.FAST.BF16 False  DGOD.EMA.ENABLED True  DGOD.TIMM.PRETRAINED False  DGOD.CLIP.NAME local-dir:tiny_clip
DGOD.SECOT.STYLES.COUNT 2  DGOD.SECOT.STYLES.AT_ONCE 2  DGOD.SECOT.STYLES.STEPS 2  DGOD.SECOT.STYLES.IMAGES 2
DATASETS.TRAIN day.json  DATASETS.TEST night.json  DATASETS.UNLABELED night
"""


def generate_files(output_directory):
    # These module paths exist only in 28d24a0, and the tests import OVERRIDES with later code.
    from dgod_d2.data.images import read_image
    from dgod_d2.engine.comparison import compare

    shutil.copytree(output_directory.with_name("tiny_clip"), "tiny_clip")
    write_scenes(Path("day.json"), 3, night=False, seed=1, size=(64, 64))
    write_scenes(Path("night.json"), 1, night=True, seed=2, size=(64, 64))
    overrides = [*OVERRIDES.split(), "DGOD.CLIP.PRETRAINED", "", "MODEL.WEIGHTS", ""]
    compare({"secot": load_config(model_zoo.get_config_file("small/secot.yaml"), overrides)}, [1], Path("table"))
    run_directory = Path("table/secot/seed_1")
    export_run(run_directory, "bundle", "bundle")
    instances = Predictor(run_directory)(read_image("day/0000.png"))
    detections = {
        "boxes": instances.pred_boxes.tensor.tolist(),
        "scores": instances.scores.tolist(),
        "classes": instances.pred_classes.tolist(),
    }
    Path("detections.json").write_text(json.dumps(detections))
    shutil.rmtree("tiny_clip")
    ignored_files = shutil.ignore_patterns("events.*", ".lock", "sheet.png", "review.png")
    for path in Path().rglob("*"):
        if path.suffix in (".json", ".yaml", ".txt"):
            path.write_bytes(path.read_bytes().replace(bytes(Path.cwd()), b"/data"))
    shutil.copytree(".", output_directory / "data", ignore=ignored_files)


if __name__ == "__main__":
    output_directory = Path(__file__).resolve().parent
    with tempfile.TemporaryDirectory() as working_directory, chdir(working_directory):
        generate_files(output_directory)
