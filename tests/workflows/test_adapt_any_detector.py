"""`dgod adapt` on detectors that call no components, and on the run of every recipe."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import get_cfg
from detectron2.engine import DefaultPredictor
from detectron2.modeling import META_ARCH_REGISTRY, RetinaNet, build_model
from torch import nn

from dgod_d2 import DGODTrainer, Predictor, load_config, model_zoo
from dgod_d2.data.loading.loader import Streams
from dgod_d2.engine.build_loader import build_batch_layout
from dgod_d2.engine.hooks.burn_in import BurnInHook
from dgod_d2.engine.unused_keys import check_unused_keys
from dgod_d2.errors import DGODError
from dgod_d2.inference.export import export_run
from dgod_d2.modeling.components import get_component_classes
from dgod_d2.workflows.adapt import adapt_model, build_adaptation_config
from support.recipes import DETECTORS
from support.saved_runs import assert_same_boxes, convert_to_arrays, make_random_image, save_run, widen_score_range
from support.tiny import flatten_overrides, load_final_checkpoint, read_last_metrics

pytestmark = pytest.mark.filterwarnings("ignore:__array__", "ignore:The given NumPy array")  # from pycocotools' masks

COMMON = {
    "MODEL.DEVICE": "cpu",
    "MODEL.PIXEL_STD": [57.375, 57.12, 58.395],
    "MODEL.BACKBONE.NAME": "build_resnet_fpn_backbone",
    "MODEL.RESNETS.OUT_FEATURES": ["res4", "res5"],
    "MODEL.RESNETS.STEM_OUT_CHANNELS": 8,
    "MODEL.RESNETS.WIDTH_PER_GROUP": 2,
    "MODEL.RESNETS.RES2_OUT_CHANNELS": 8,
    "MODEL.FPN.IN_FEATURES": ["res4", "res5"],
    "MODEL.FPN.OUT_CHANNELS": 8,
    "MODEL.ANCHOR_GENERATOR.SIZES": [[16], [32]],
    "INPUT.MIN_SIZE_TRAIN": (64,),
    "INPUT.MIN_SIZE_TEST": 64,
    "DATALOADER.NUM_WORKERS": 0,
}
RETINANET = {
    "MODEL.META_ARCHITECTURE": "RetinaNet",
    "MODEL.RETINANET.IN_FEATURES": ["p4", "p5"],
    "MODEL.RETINANET.NUM_CLASSES": 2,
    "MODEL.RETINANET.NUM_CONVS": 1,
    "MODEL.RETINANET.PRIOR_PROB": 0.5,
    "MODEL.RETINANET.SCORE_THRESH_TEST": 0.45,
    "MODEL.RETINANET.TOPK_CANDIDATES_TEST": 10,
}
RCNN = {
    "MODEL.RPN.IN_FEATURES": ["p4", "p5"],
    "MODEL.RPN.POST_NMS_TOPK_TRAIN": 20,
    "MODEL.RPN.POST_NMS_TOPK_TEST": 10,
    "MODEL.ROI_HEADS.NAME": "StandardROIHeads",
    "MODEL.ROI_HEADS.IN_FEATURES": ["p4", "p5"],
    "MODEL.ROI_HEADS.NUM_CLASSES": 2,
    "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 16,
    "MODEL.ROI_BOX_HEAD.NAME": "FastRCNNConvFCHead",
    "MODEL.ROI_BOX_HEAD.NUM_FC": 1,
    "MODEL.ROI_BOX_HEAD.FC_DIM": 16,
    "MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION": 3,
}
CASCADE = RCNN | {
    "MODEL.MASK_ON": True,
    "MODEL.ROI_HEADS.NAME": "CascadeROIHeads",
    "MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG": True,
    "MODEL.ROI_MASK_HEAD.CONV_DIM": 8,
    "MODEL.ROI_MASK_HEAD.POOLER_RESOLUTION": 4,
}
SHORT = {"SOLVER.MAX_ITER": 4, "SOLVER.IMS_PER_BATCH": 4, "DGOD.MONITOR.IMAGES": 0}
LOW_THRESHOLD = {"DGOD.SELF_TRAINING.SCORE_THRESH": 0.2}
STOCK_SCRIPT = """
import sys
import torch
from detectron2.config import get_cfg
from detectron2.engine import DefaultPredictor

for directory in sys.argv[2:]:
    cfg = get_cfg()
    cfg.merge_from_file(f"{directory}/config.yaml")
    torch.save(DefaultPredictor(cfg)(torch.load(sys.argv[1]).numpy())["instances"], f"{directory}/detections.pth")
assert "dgod_d2" not in sys.modules
"""


@META_ARCH_REGISTRY.register()
class WrappedRetinaNet(nn.Module):
    """A user's meta-architecture, which inherits from no detector."""

    def __init__(self, cfg):
        super().__init__()
        self.network = RetinaNet(cfg)

    def forward(self, inputs):
        return self.network(inputs)


def save_stock_model(directory, values):
    cfg = get_cfg()
    cfg.merge_from_list(flatten_overrides(COMMON, values))
    model = widen_score_range(build_model(cfg))
    if cfg.MODEL.MASK_ON:
        nn.init.constant_(model.roi_heads.mask_head.predictor.bias, 0.1)  # so that masks are not empty
    directory.mkdir()
    DetectionCheckpointer(model, str(directory)).save("model_final")
    (directory / "config.yaml").write_text(cfg.dump())
    cfg.MODEL.WEIGHTS = str(directory / "model_final.pth")
    return cfg


def build_config(directory, dataset_overrides, overrides, *, with_source=False, **options):
    return build_adaptation_config(
        directory / "config.yaml",
        str(directory / "model_final.pth"),
        str(dataset_overrides["DATASETS.UNLABELED"]),
        directory / "adapted",
        source=[str(dataset_overrides["DATASETS.TRAIN"])] if with_source else [],
        overrides=flatten_overrides(SHORT, overrides),
        **options,
    )


@pytest.mark.slow
def test_retinanet_and_cascade_rcnn_start_unchanged_adapt_and_export_to_detectron2(dataset_overrides, tmp_path):
    image = make_random_image(64, 80)
    torch.save(torch.from_numpy(image), tmp_path / "image.pth")
    directories = [tmp_path / "retinanet", tmp_path / "cascade"]
    for directory, values, overrides in zip(directories, (RETINANET, CASCADE), ({}, LOW_THRESHOLD), strict=True):
        stock_cfg = save_stock_model(directory, values)
        cfg = build_config(directory, dataset_overrides, overrides)
        adapt_model(cfg)
        export_run(directory / "adapted", "detectron2", directory / "stock")
        metrics = read_last_metrics(directory / "adapted")
        assert metrics["pseudo_labels/images"] > 0 and (not cfg.MODEL.MASK_ON or metrics["loss_mask"] > 0)
        before, after = load_final_checkpoint(directory)["model"], load_final_checkpoint(directory / "adapted")["ema"]
        assert before.keys() == after.keys()
        assert all(not torch.equal(before[name], after[name]) for name in before if name.endswith("cls_score.bias"))

        trainer = DGODTrainer(load_config(directory / "adapted/config.yaml"))
        trainer.resume_or_load(resume=False)
        with torch.no_grad(), trainer.ema.use_average():
            (prediction,) = trainer.model.eval()([{"image": torch.from_numpy(image).permute(2, 0, 1).float()}])
        expected = DefaultPredictor(stock_cfg)(image)["instances"]
        assert len(expected) > 2
        torch.testing.assert_close(convert_to_arrays(prediction["instances"]), convert_to_arrays(expected))

    exports = [directory / "stock" for directory in directories]
    subprocess.run([sys.executable, "-c", STOCK_SCRIPT, tmp_path / "image.pth", *exports], check=True)
    for directory in directories:
        actual = torch.load(directory / "stock/detections.pth", weights_only=False)
        expected = Predictor(directory / "adapted")(image[..., ::-1].copy())
        assert_same_boxes(convert_to_arrays(actual), convert_to_arrays(expected))


@pytest.mark.slow
def test_a_resumed_retinanet_equals_the_uninterrupted_run(dataset_overrides, tmp_path):
    save_stock_model(tmp_path / "model", RETINANET)
    cfg = build_config(tmp_path / "model", dataset_overrides, {}, with_source=True)
    adapt_model(cfg)
    run = Path(cfg.OUTPUT_DIR)
    expected = load_final_checkpoint(run)
    (run / "last_checkpoint").write_text("model_0000001.pth")
    (run / "model_final.pth").unlink()
    adapt_model(cfg, resume=True)
    actual = load_final_checkpoint(run)
    assert actual["trainer"]["loss_normalizer"] == expected["trainer"]["loss_normalizer"] != 100
    torch.testing.assert_close(actual["model"], expected["model"], atol=0, rtol=0)


@pytest.mark.parametrize(
    "values",
    [RCNN | {"MODEL.ROI_BOX_HEAD.POOLER_TYPE": "ROIPool"}, RETINANET | {"MODEL.META_ARCHITECTURE": "WrappedRetinaNet"}],
)
def test_other_detectors_train_on_augmented_images_from_the_start_fraction(dataset_overrides, tmp_path, values):
    stock_cfg = save_stock_model(tmp_path / "model", values)
    overrides = LOW_THRESHOLD | {"DGOD.STRONG.GREY_PROB": 1.0, "DGOD.STRONG.START": 0.5}
    trainer = DGODTrainer(build_config(tmp_path / "model", dataset_overrides, overrides, with_source=True))
    assert trainer.cfg.MODEL.META_ARCHITECTURE == stock_cfg.MODEL.META_ARCHITECTURE
    gray_flags = []

    def record_inputs(model, arguments, _):
        if model.training:
            gray_flags.append(all(torch.equal(*sample["image"][:2]) for sample in arguments[0]))

    trainer.model.register_forward_hook(record_inputs)
    trainer.resume_or_load(resume=False)
    trainer.train()
    assert gray_flags == [False, False, True, True]


def test_one_stage_detectors_have_a_lower_default_threshold_and_their_own_class_count(dataset_overrides, tmp_path):
    def get_threshold(name, overrides):
        return build_config(tmp_path / name, dataset_overrides, overrides).DGOD.SELF_TRAINING.SCORE_THRESH

    save_stock_model(tmp_path / "retinanet", RETINANET)
    save_stock_model(tmp_path / "cascade", CASCADE)
    assert (get_threshold("retinanet", {}), get_threshold("cascade", {})) == (0.5, 0.8)
    assert get_threshold("retinanet", {"DGOD.SELF_TRAINING.SCORE_THRESH": 0.8}) == 0.8
    with pytest.raises(DGODError, match=r"2 classes \(MODEL.RETINANET.NUM_CLASSES\)"):
        build_config(tmp_path / "retinanet", dataset_overrides, {}, classes=["a", "b", "c"])


@pytest.mark.slow
@pytest.mark.parametrize("name", DETECTORS)
def test_the_stored_config_of_each_recipe_is_accepted_with_and_without_source(name, tmp_path):
    (tmp_path / "config.yaml").write_text(model_zoo.get_config(name, overrides=["DGOD.DATA.CLASSES", ["a"]]).dump())
    for source in (["day.json"], []):
        overrides = ["MODEL.ROI_HEADS.NUM_CLASSES", 1]  # as training stores it
        cfg = build_adaptation_config(
            tmp_path / "config.yaml", "model.pth", "images", tmp_path / "out", source=source, overrides=overrides
        )
        check_unused_keys(cfg)
        BurnInHook(cfg)
        build_batch_layout(cfg).compute_stream_counts(Streams([{}], [{}]))
        components = get_component_classes(cfg)
        assert len(components.keys() & {"SelfTraining", "MeanTeacher"}) == 1
        assert source or not any(component.aligns_domains for component in components.values())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["best_da", "progressive", "csda_fcos", "msda_yolo"])
def test_a_run_with_domain_alignment_adapts_without_source(name, dataset_overrides, tmp_path):
    overrides = {"DGOD.ALLOW_UNUSED_SETTINGS": False, "DGOD.SELF_TRAINING.SCORE_THRESH": 0.0}
    run = save_run(tmp_path / "run", f"small/{name}.yaml", overrides | {"TEST.DETECTIONS_PER_IMAGE": 5})
    adapt_model(build_config(run, dataset_overrides, {}))
    assert read_last_metrics(run / "adapted")["pseudo_labels/images"] > 0
    assert not (run / "adapted/stages/transition").exists()
