import json
import logging
import shutil
from functools import partial
from pathlib import Path

import pytest
from detectron2.data import MetadataCatalog, build_detection_test_loader
from detectron2.evaluation import inference_on_dataset
from detectron2.modeling import build_model

from dgod_d2.config import load_config
from dgod_d2.data.catalog import setup_datasets
from dgod_d2.errors import DGODError
from dgod_d2.evaluation import DomainEvaluator, evaluate
from support.jobs import Job
from support.recipes import SOURCE
from support.scoring import build_cfar_config, evaluate_as_rank, write_ship_dataset

REPO = Path(__file__).parents[2]
SAR_TEST = REPO.parent / "shared/data/ships/sar_test.json"


def test_every_domain_is_scored_logged_and_written(tmp_path, caplog, monkeypatch):
    harbor, empty = write_ship_dataset(tmp_path, "harbor", 3), write_ship_dataset(tmp_path, "empty", 2, labeled=False)
    cfg = build_cfar_config(tmp_path, (harbor, empty), "DGOD.DATA.CLASSES", ("ship", "buoy"))
    monkeypatch.setattr(logging.getLogger("dgod_d2"), "propagate", True)
    with caplog.at_level(logging.INFO, "dgod_d2"):
        results = evaluate(cfg, build_model(cfg))
    assert json.loads((tmp_path / "out/results.json").read_text()) == results
    scores = results[harbor]["bbox"]
    assert [scores[key] for key in ("precision", "recall", "F1", "false_alarms_per_image")] == [50, 50, 50, 1]
    assert 0 < scores["AP50"] == scores["AP50-ship"] < 51 and "AP50-buoy" not in scores
    assert {type(value) for value in scores.values()} == {float}
    assert results[empty] == {"bbox": {"false_alarms_per_image": 2}}
    for text in ("harbor.json", "empty.json", "COCO 101-point", "score >= 0.5 and IoU >= 0.5"):
        assert text in caplog.text


def test_the_stock_loop_gives_the_same_scores(tmp_path):
    entry = write_ship_dataset(tmp_path, "harbor", 3)
    cfg = build_cfar_config(tmp_path, (entry,))
    model = build_model(cfg)
    stock = inference_on_dataset(model, build_detection_test_loader(cfg, entry), DomainEvaluator(cfg, entry))
    assert stock == evaluate(cfg, model)[entry]


def test_the_ap_definition_is_the_datasets_unless_the_config_names_one(tmp_path):
    entry = write_ship_dataset(tmp_path, "harbor", 1)
    MetadataCatalog.get(entry).ap_definition = "voc07"
    for definition, expected in (("", 600 / 11), ("voc12", 50), ("coco", 5100 / 101)):
        cfg = build_cfar_config(tmp_path, (entry,), "DGOD.TEST.AP_DEFINITION", definition)
        assert evaluate(cfg, build_model(cfg))[entry]["bbox"]["AP50"] == pytest.approx(expected)
    with pytest.raises(DGODError, match="'lvis'; choose from coco"):
        DomainEvaluator(build_cfar_config(tmp_path, (entry,), "DGOD.TEST.AP_DEFINITION", "lvis"), entry)


def test_source_test_sets_are_read_under_the_source_config(tmp_path):
    optical, sar = write_ship_dataset(tmp_path, "optical", 1), write_ship_dataset(tmp_path, "sar", 1)
    overrides = ["DGOD.SCENES.SOURCE.NODATA", 200, "DGOD.SCENES.SOURCE_TESTS", optical]
    cfg = build_cfar_config(tmp_path, (optical, sar), *overrides)
    results = evaluate(cfg, build_model(cfg))
    assert (results[optical]["bbox"]["recall"], results[sar]["bbox"]["recall"]) == (0, 50)


@pytest.mark.slow
def test_two_ranks_score_one_or_three_images_as_one_rank_does(tmp_path):
    entries = write_ship_dataset(tmp_path, "one", 1), write_ship_dataset(tmp_path, "three", 3)
    jobs = [Job([], command=partial(evaluate_as_rank, rank, tmp_path, entries)) for rank in (0, 1)]
    assert [job.wait() for job in jobs] == [0, 0]
    cfg = build_cfar_config(tmp_path, entries)
    gathered = [json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in (0, 1)]
    assert gathered == [evaluate(cfg, build_model(cfg)), {}]


def test_evaluate_refuses_a_users_results_file_before_it_runs_the_model(tmp_path):
    cfg = build_cfar_config(tmp_path, (write_ship_dataset(tmp_path, "harbor", 1),), "OUTPUT_DIR", tmp_path)
    (tmp_path / "results.json").write_text('{"experiment": 3}')
    with pytest.raises(DGODError, match=r"results\.json exists and is not the scores of a run"):
        evaluate(cfg, None)
    assert (tmp_path / "results.json").read_text() == '{"experiment": 3}'


@pytest.mark.parametrize("weights", ["", "model_final.pth"])
def test_evaluate_with_another_model_preserves_the_scores_of_a_run(weights, reference_run, tmp_path):
    run_directory = shutil.copytree(reference_run(SOURCE), tmp_path / "run")
    stored_results = (run_directory / "results.json").read_bytes()
    overrides = ["OUTPUT_DIR", run_directory, "MODEL.WEIGHTS", weights and run_directory / weights]
    cfg = load_config(run_directory / "config.yaml", overrides)
    setup_datasets(cfg)
    model = build_model(cfg)
    model.roi_heads.box_predictor.cls_score.bias.data[0] = 20  # so that the scores differ from the run's
    results = evaluate(cfg, model)
    assert (run_directory / "results.json").read_bytes() == stored_results
    (results_path,) = run_directory.glob("scores/*/results.json")
    assert json.loads(results_path.read_bytes()) == results != json.loads(stored_results)


@pytest.mark.skipif(not SAR_TEST.exists(), reason="needs the SAR images")
def test_cfar_keeps_its_documented_score_on_real_sar(tmp_path):
    cfg = build_cfar_config(tmp_path, (str(SAR_TEST),))
    (result,) = evaluate(cfg, build_model(cfg)).values()
    assert (result["bbox"]["AP50"], result["bbox"]["F1"]) == pytest.approx((30.5, 47.0), abs=1)
