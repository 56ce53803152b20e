"""`dgod adapt` on a model that stock Detectron2 built and saved."""

import json
from functools import partial

import pytest
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import get_cfg
from detectron2.engine import DefaultPredictor
from detectron2.modeling import build_model

from dgod_d2 import DGODTrainer, Predictor
from dgod_d2.cli.main import main
from dgod_d2.data.imaging.images import read_image
from dgod_d2.inference.export import export_run
from dgod_d2.workflows.adapt import build_adaptation_config
from support.adapt_job import adapt_on_two_ranks
from support.jobs import Job
from support.saved_runs import assert_same_boxes, convert_to_arrays, make_random_image, save_run, widen_score_range
from support.tiny import load_final_checkpoint, read_last_metrics

pytestmark = pytest.mark.filterwarnings("ignore:__array__", "ignore:The given NumPy array")  # from pycocotools' masks

STOCK_YAML = """
VERSION: 2
MODEL:
  META_ARCHITECTURE: "GeneralizedRCNN"
  WEIGHTS: "gone.pkl"
  DEVICE: cpu
  MASK_ON: {masks}
  PIXEL_STD: [57.375, 57.12, 58.395]
  BACKBONE: {{NAME: "build_resnet_fpn_backbone"}}
  RESNETS: {{OUT_FEATURES: [res4, res5], STEM_OUT_CHANNELS: 8, WIDTH_PER_GROUP: 2, RES2_OUT_CHANNELS: 8}}
  FPN: {{IN_FEATURES: [res4, res5], OUT_CHANNELS: 8}}
  ANCHOR_GENERATOR: {{SIZES: [[16], [32]]}}
  RPN: {{IN_FEATURES: [p4, p5], POST_NMS_TOPK_TRAIN: 20, POST_NMS_TOPK_TEST: 10}}
  ROI_HEADS: {{NAME: "StandardROIHeads", IN_FEATURES: [p4, p5], NUM_CLASSES: 2, BATCH_SIZE_PER_IMAGE: 16}}
  ROI_BOX_HEAD: {{NAME: "FastRCNNConvFCHead", NUM_FC: 1, FC_DIM: 16, POOLER_RESOLUTION: 3}}
  ROI_MASK_HEAD: {{NUM_CONV: 1, CONV_DIM: 8, POOLER_RESOLUTION: 4}}
DATASETS:
  TRAIN: ("registered_by_the_users_script",)
  TEST: ("coco_2017_val",)
DATALOADER: {{NUM_WORKERS: 0, SAMPLER_TRAIN: "RepeatFactorTrainingSampler"}}
SOLVER:
  STEPS: (210000, 250000)
  MAX_ITER: 270000
INPUT:
  MIN_SIZE_TRAIN: (56, 64)
  MIN_SIZE_TEST: 64
"""
SHORT = ["SOLVER.MAX_ITER", "4", "SOLVER.IMS_PER_BATCH", "4", "DGOD.SELF_TRAINING.SCORE_THRESH", "0.3"]


def save_stock_model(directory, masks=False):
    (directory / "stock.yaml").write_text(STOCK_YAML.format(masks=masks))
    cfg = get_cfg()
    cfg.merge_from_file(directory / "stock.yaml")
    model = widen_score_range(build_model(cfg))
    if masks:
        torch.nn.init.constant_(model.roi_heads.mask_head.predictor.bias, 0.1)  # so that masks are not empty
    DetectionCheckpointer(model, str(directory)).save("model_final")
    cfg.MODEL.WEIGHTS = str(directory / "model_final.pth")
    return cfg


def run_adapt(directory, dataset_overrides, *arguments, output="adapted"):
    paths = {
        "--config-file": directory / "stock.yaml",
        "--weights": directory / "model_final.pth",
        "--output": directory / output,
    }
    options = [item for pair in paths.items() for item in pair]
    main(list(map(str, ["adapt", *options, "--images", dataset_overrides["DATASETS.UNLABELED"], *arguments])))
    return directory / output


def test_a_warm_start_gives_the_original_detections_at_iteration_0(dataset_overrides, tmp_path):
    stock = save_stock_model(tmp_path, masks=True)
    inputs = {
        "source": [str(dataset_overrides["DATASETS.TRAIN"])],
        "classes": ["crate", "ball"],
        "methods": ["MultiscaleAlignment"],
    }
    images = str(dataset_overrides["DATASETS.UNLABELED"])
    trainer = DGODTrainer(
        build_adaptation_config(tmp_path / "stock.yaml", stock.MODEL.WEIGHTS, images, tmp_path, **inputs)
    )
    trainer.resume_or_load(resume=False)
    image = make_random_image(64, 80)
    expected = DefaultPredictor(stock)(image)["instances"]
    with torch.no_grad(), trainer.ema.use_average():
        (prediction,) = trainer.model.eval()([{"image": torch.from_numpy(image).permute(2, 0, 1)}])
    assert_same_boxes(convert_to_arrays(prediction["instances"]), convert_to_arrays(expected))
    assert (prediction["instances"].pred_masks != expected.pred_masks).float().mean() < 1e-3
    assert trainer.cfg.DGOD.DATA.CLASSES == ("crate", "ball")  # the model's order, not the dataset's


@pytest.mark.slow
def test_a_mask_rcnn_adapts_with_only_a_directory_and_exports_to_stock_detectron2(dataset_overrides, tmp_path):
    stock = save_stock_model(tmp_path, masks=True)
    run = run_adapt(tmp_path, dataset_overrides, *SHORT)
    before, after = load_final_checkpoint(tmp_path)["model"], load_final_checkpoint(run)["model"]
    for layer in ("roi_heads.mask_head.predictor.bias", "roi_heads.box_predictor.cls_score.bias"):
        assert not torch.allclose(before[layer], after[layer], atol=1e-5, rtol=0)
    assert read_last_metrics(run)["loss_mask"] > 0 and read_last_metrics(run)["pseudo_labels/images"] > 0
    assert all("segmentation" in box for box in json.loads((run / "first_labels.json").read_bytes())["annotations"])
    predictor = Predictor(run)
    assert predictor.class_names == ["class_0", "class_1"]
    assert predictor(read_image(dataset_overrides["DATASETS.UNLABELED"] / "0000.png")).has("pred_masks")
    export_run(run, "detectron2", tmp_path / "back")
    exported = get_cfg()
    exported.merge_from_file(tmp_path / "back/config.yaml")
    exported.MODEL.WEIGHTS, exported.MODEL.RETINANET = stock.MODEL.WEIGHTS, stock.MODEL.RETINANET
    assert exported.MODEL == stock.MODEL and exported.INPUT.FORMAT == "BGR"


@pytest.mark.slow
def test_two_ranks_split_the_first_labeling_and_equal_one_rank(dataset_overrides, tmp_path):
    stock = save_stock_model(tmp_path, masks=True)
    overrides = [*SHORT, "SOLVER.MAX_ITER", "1"]
    images, output_directory = str(dataset_overrides["DATASETS.UNLABELED"]), tmp_path / "two"
    cfg = build_adaptation_config(
        tmp_path / "stock.yaml", stock.MODEL.WEIGHTS, images, output_directory, overrides=overrides
    )
    assert Job([], command=partial(adapt_on_two_ranks, cfg)).wait() == 0
    summaries = [json.loads((output_directory / f"rank_{rank}.json").read_bytes()) for rank in (0, 1)]
    assert [summary["chunk_sizes"][0] for summary in summaries] == [16, 4]
    assert all(summary["timeout_seconds"] == 12 * 3600 for summary in summaries)
    labels = json.loads((output_directory / "first_labels.json").read_bytes())
    assert labels == json.loads((run_adapt(tmp_path, dataset_overrides, *overrides) / "first_labels.json").read_bytes())
    assert labels["annotations"] and all("segmentation" in annotation for annotation in labels["annotations"])


@pytest.mark.slow
def test_images_without_masks_do_not_change_the_mask_head(dataset_overrides, tmp_path):
    save_stock_model(tmp_path, masks=True)
    run = run_adapt(
        tmp_path, dataset_overrides, *SHORT, "DGOD.SELF_TRAINING.START", 0, "DGOD.SELF_TRAINING.KEEP_SOURCE", False
    )
    assert read_last_metrics(run)["loss_mask"] == 0 and read_last_metrics(run)["loss_box_reg"] > 0
    layer = "roi_heads.mask_head.predictor.weight"
    torch.testing.assert_close(
        load_final_checkpoint(run)["model"][layer], load_final_checkpoint(tmp_path)["model"][layer]
    )


@pytest.mark.slow
def test_source_data_allows_alignment_and_a_test_set_is_scored_twice(dataset_overrides, tmp_path, capsys):
    save_stock_model(tmp_path)
    options = [
        "--source",
        dataset_overrides["DATASETS.TRAIN"],
        "--test",
        dataset_overrides["DATASETS.TEST"],
        "--method",
        "MultiscaleAlignment",
    ]
    run = run_adapt(tmp_path, dataset_overrides, *options, *SHORT)
    assert read_last_metrics(run)["loss_domain_res3"] > 0 and not (run / "first_labels.json").exists()
    assert Predictor(run).class_names == ["ball", "crate"]
    assert (run / "scores/before/results.json").exists() and " before, " in capsys.readouterr().out
    with pytest.raises(SystemExit, match="--resume"):
        run_adapt(tmp_path, dataset_overrides, *options, *SHORT)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "metric_names"),
    [("msda", {"loss_domain_res5", "pseudo_labels/images"}), ("best_da", {"pseudo_labels/boxes_per_image"})],
)
def test_a_run_with_a_burn_in_adapts_with_its_configured_method(dataset_overrides, tmp_path, name, metric_names):
    run = save_run(tmp_path / "run", f"small/{name}.yaml", {"DGOD.MSDA.START": 0.5})
    data = {"source": [str(dataset_overrides["DATASETS.TRAIN"])], "overrides": SHORT}
    cfg = build_adaptation_config(
        run / "config.yaml",
        str(run / "model_final.pth"),
        str(dataset_overrides["DATASETS.UNLABELED"]),
        tmp_path / "out",
        **data,
    )
    DGODTrainer(cfg).train()
    assert metric_names <= read_last_metrics(tmp_path / "out").keys()


@pytest.mark.slow
def test_a_resumed_adaptation_keeps_its_first_labels(dataset_overrides, tmp_path):
    save_stock_model(tmp_path)
    run = run_adapt(tmp_path, dataset_overrides, *SHORT)
    weights, modification_time = load_final_checkpoint(run)["ema"], (run / "first_labels.json").stat().st_mtime_ns
    (run / "last_checkpoint").write_text("model_0000001.pth")
    (run / "model_final.pth").unlink()
    run_adapt(tmp_path, dataset_overrides, "--resume", *SHORT)
    torch.testing.assert_close(load_final_checkpoint(run)["ema"], weights, atol=0, rtol=0)
    assert (run / "first_labels.json").stat().st_mtime_ns == modification_time


def test_builtin_class_names_need_no_dataset_files(tmp_path):
    (tmp_path / "coco.yaml").write_text('DATASETS:\n  TRAIN: ("coco_2017_train",)')
    torch.save({"model": {"weight": torch.zeros(1)}}, tmp_path / "a.pth")
    cfg = build_adaptation_config(tmp_path / "coco.yaml", str(tmp_path / "a.pth"), "images", "out")
    assert cfg.DGOD.DATA.CLASSES[:2] == ("person", "bicycle") and not cfg.DATASETS.TRAIN


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "output", "message"),
    [
        (["--classes", "a,b,c"], "out", "has 2 classes"),
        (["--test", "night.json"], "out", "--classes"),
        (["--method", "MultiscaleAlignment"], "out", "--source"),
        (["--method", "Nothing"], "out", "not registered"),
        (["MODEL.ROI_HEADS.NUM_CLASSES", 5], "out", "do not fit"),
        (["MODEL.META_ARCHITECTURE", "ProposalNetwork"], "out", "predicts no boxes with classes"),
        (["DGOD.SELF_TRAINING.SCORE_THRESH", 1], "out", "nothing to learn from"),
        (["--resume"], ".", "holds the weights being adapted"),
    ],
)
def test_invalid_input_is_named_and_changes_no_file(dataset_overrides, tmp_path, arguments, output, message):
    save_stock_model(tmp_path)
    weights = (tmp_path / "model_final.pth").read_bytes()
    with pytest.raises(SystemExit, match=message):
        run_adapt(tmp_path, dataset_overrides, *arguments, output=output)
    assert (tmp_path / "model_final.pth").read_bytes() == weights and not (tmp_path / output / "config.yaml").exists()


def test_a_detection_limit_in_the_overrides_is_fixed(tmp_path):
    stock = save_stock_model(tmp_path)
    build = partial(build_adaptation_config, tmp_path / "stock.yaml", stock.MODEL.WEIGHTS, "images", "out")
    assert build().DGOD.TEST.RAISE_DETECTION_LIMIT
    assert not build(overrides=["TEST.DETECTIONS_PER_IMAGE", 100]).DGOD.TEST.RAISE_DETECTION_LIMIT
