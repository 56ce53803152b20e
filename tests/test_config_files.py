from pathlib import Path

import pytest
import yaml
from detectron2.config import get_cfg

from dgod_d2 import DGODError, load_config, model_zoo
from dgod_d2.config import flatten, to_flat_json

IS_GIT_MAIN = "FLOAT32_PRECISION" in get_cfg()


def write_dump(directory, extra_values=(), removed_key=None):
    values = dict(flatten(yaml.safe_load(get_cfg().dump()))) | dict(extra_values)
    values.pop(removed_key, None)
    (path := directory / "config.yaml").write_text(yaml.safe_dump(values))
    return path


@pytest.mark.parametrize(
    "name", ["COCO-Detection/retinanet_R_50_FPN_1x.yaml", "Misc/cascade_mask_rcnn_R_50_FPN_1x.yaml"]
)
def test_zoo_files_give_the_values_that_detectron2_reads(name):
    path, expected = model_zoo.get_config_file(name), get_cfg()
    expected.merge_from_file(path)
    actual, expected.MODEL.DEVICE = load_config(path, ["MODEL.DEVICE", "cpu"]), "cpu"
    assert (actual.MODEL, actual.SOLVER) == (expected.MODEL, expected.SOLVER)


@pytest.mark.parametrize(
    "expression",
    [
        "[open('created', 'w') for x in [1]]",
        "[x.real for x in [1]]",
        "[9**9**9 for x in [1]]",
        "[[x] * 9 for x in [1]]",
    ],
)
def test_the_eval_tag_computes_only_bounded_arithmetic(tmp_path, monkeypatch, expression):
    monkeypatch.chdir(tmp_path)
    Path("custom.yaml").write_text(f'SOLVER:\n  STEPS: !!python/object/apply:eval ["{expression}"]')
    with pytest.raises(DGODError, match="eval tag on line 2"):
        load_config("custom.yaml")
    assert not Path("created").exists()


def test_a_config_written_by_yaml_dump_loads(tmp_path):
    cfg = get_cfg()
    cfg.SOLVER.STEPS = (3, 5)
    (tmp_path / "config.yaml").write_text(yaml.dump(cfg))
    assert load_config(tmp_path / "config.yaml").SOLVER == cfg.SOLVER


@pytest.mark.parametrize("base", ["small/source.yaml", "configs/small/source.yaml"])
def test_a_shipped_config_is_a_base_unless_a_local_file_has_its_name(tmp_path, base):
    (path := tmp_path / "custom.yaml").write_text(f"_BASE_: {base}")
    assert load_config(path) == model_zoo.get_config("small/source.yaml")
    (tmp_path / base).parent.mkdir(parents=True)
    (tmp_path / base).write_text("SEED: 77")
    assert load_config(path).SEED == 77


def test_script_keys_in_a_dump_are_kept_and_can_be_overridden(tmp_path):
    values = {"MODEL.SCORE_THRESH_TEST": 0.5, "SOLVER.BASE_LR_D": 0.1, "DATASETS.VAL": ["a"], "MINE.HEAD.DEPTH": 2}
    path = write_dump(tmp_path, values | {"MODEL.WEIGHTS": None, "SOLVER.MAX_ITER": 300.0})
    cfg = load_config(path, ["MINE.HEAD.DEPTH", "3"])
    assert dict(flatten(cfg)).items() >= (values | {"MINE.HEAD.DEPTH": 3, "MODEL.WEIGHTS": ""}).items()
    assert type(cfg.SOLVER.MAX_ITER) is int
    path.write_text(cfg.dump())
    assert to_flat_json(load_config(path)) == to_flat_json(cfg)


def test_all_misspelled_keys_are_named_in_one_error(tmp_path):
    keys = ["SOLVER.MAX_ITERS", "SOLVR.GAMMA", "INPUT.FROMAT", "DGOD.MINE.WEIGHT", "SOLVER.WARM_UP_ITER"]
    path = write_dump(tmp_path, dict.fromkeys(keys, 1), removed_key="SOLVER.WARMUP_ITERS")
    with pytest.raises(DGODError, match="--import") as error:
        load_config(path, ["MINE", "1"])
    assert [key for key in [*keys, "MINE"] if f"Unknown config key {key} " not in str(error.value)] == []


@pytest.mark.skipif(IS_GIT_MAIN, reason="git main has these keys")
def test_keys_of_git_main_are_dropped_only_if_the_model_is_unchanged(tmp_path):
    key = "MODEL.ROI_BOX_HEAD.USE_SIGMOID_CE"
    expected = load_config(write_dump(tmp_path))
    assert load_config(write_dump(tmp_path, {key: False, "SOLVER.BASE_LR_END": 0.1})) == expected
    with pytest.raises(DGODError, match=f"{key} True .* git main"):
        load_config(write_dump(tmp_path, {key: True}))
    with pytest.raises(DGODError, match=r"BASE_LR_END .* git main"):
        load_config(None, ["SOLVER.BASE_LR_END", "0.1"])
