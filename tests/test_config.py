import subprocess
import sys
from pathlib import Path

import pytest
from detectron2.config import get_cfg

from dgod_d2 import DGODError, add_dgod_config, load_config
from dgod_d2.config import get_config_value, get_layers, require_positive, require_range


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        ("OUTPUT_DIR", "2024", "2024"),
        ("OUTPUT_DIR", r"C:\temp\new", r"C:\temp\new"),
        ("DATASETS.TRAIN", "my data/é.json", ("my data/é.json",)),
        ("DATASETS.TRAIN", r"('C:\temp\a.json', 'b')", (r"C:\temp\a.json", "b")),
        ("DATASETS.TRAIN", "('a.json')", ("a.json",)),
        ("DGOD.SCENES.TARGET.BANDS", "2", (2,)),
        ("DGOD.DATA.CLASSES", "[car, person]", ("car", "person")),
        ("DGOD.SELF_TRAINING.FRACTIONS", "0.5", (0.5,)),
        ("INPUT.MIN_SIZE_TRAIN", "360", (360,)),
        ("SOLVER.STEPS", "100,200", (100, 200)),
        ("SOLVER.BASE_LR", "1", 1.0),
        ("SOLVER.BASE_LR", "1e-3", 0.001),
        ("DGOD.EMA.ENABLED", "true", True),
    ],
)
def test_overrides_are_converted_to_the_type_of_the_default(tmp_path, key, text, expected):
    cfg = load_config(None, [key, text])
    (tmp_path / "config.yaml").write_text(cfg.dump(), encoding="utf-8")
    for loaded_cfg in (cfg, load_config(tmp_path / "config.yaml")):
        assert get_config_value(loaded_cfg, key) == expected and type(get_config_value(loaded_cfg, key)) is type(
            expected
        )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["SOLVER.MAX_ITERS", "5"], "Unknown config key SOLVER.MAX_ITERS .* Did you mean SOLVER.MAX_ITER"),
        (["SOLVER", "5"], "Unknown config key"),
        (["SOLVER.MAX_ITER", "many"], "takes a value like"),
        (["SOLVER.MAX_ITER", "1.5"], "takes a value like"),
        (["SOLVER.MAX_ITER", "None"], "takes a value like"),
        (["SOLVER.STEPS", "soon"], "takes a value like"),
        (["SOLVER.MAX_ITER"], "pairs"),
    ],
)
def test_an_invalid_override_is_named_in_the_error(overrides, message):
    with pytest.raises(DGODError, match=message):
        load_config(None, overrides)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("DGOD:\n  EMMA:\n    ENABLED: true", "Unknown config key DGOD.EMMA.ENABLED in .*custom.yaml"),
        ("SEED: !!python/object/apply:eval ['1 + 1']", "not plain YAML"),
        ("_BASE_: custom.yaml", "its own _BASE_"),
        ("_BASE_: absent.yaml", "Cannot read config .*absent.yaml"),
        ("just words", "mapping"),
    ],
)
def test_an_invalid_file_is_named_in_the_error(tmp_path, text, message):
    (tmp_path / "custom.yaml").write_text(text)
    with pytest.raises(DGODError, match=message):
        load_config(tmp_path / "custom.yaml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_load_in_common_encodings_with_crlf(tmp_path, encoding):
    (tmp_path / "custom.yaml").write_bytes("OUTPUT_DIR: é\r\nSOLVER:\r\n  BASE_LR: 1e-4\r\n".encode(encoding))
    cfg = load_config(tmp_path / "custom.yaml")
    assert (cfg.OUTPUT_DIR, cfg.SOLVER.BASE_LR) == ("é", 0.0001)


def test_merge_from_file_gives_the_same_values_for_every_shipped_config():
    """Unlike `load_config`, it refuses an integer for a float."""
    paths = sorted(Path(__file__).parents[1].glob("configs/**/*.yaml"))
    for path in paths:
        add_dgod_config(cfg := get_cfg())
        cfg.merge_from_file(str(path))
        assert load_config(path).DGOD == cfg.DGOD, path
    assert len(paths) > 100


def test_help_does_not_import_torch():
    code = "import sys, dgod_d2.cli.main as cli\ntry: cli.main(['--help'])\nfinally: print('torch' in sys.modules)"
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "translate" in output and output.endswith("False\n")


def test_a_missing_detectron2_raises_installation_instructions():
    code = "import sys; sys.modules['detectron2'] = None; import dgod_d2"
    assert "conda-forge" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr


def test_a_list_of_bases_is_applied_in_order_as_in_detectron2(tmp_path):
    (tmp_path / "first.yaml").write_text("SEED: 1\nSOLVER: {MAX_ITER: 1, WARMUP_ITERS: 1}")
    (tmp_path / "second.yaml").write_text("SOLVER: {MAX_ITER: 2, WARMUP_ITERS: 2}")
    (tmp_path / "child.yaml").write_text("_BASE_: [first.yaml, second.yaml]\nSOLVER: {WARMUP_ITERS: 3}")
    cfg, expected = load_config(tmp_path / "child.yaml"), get_cfg()
    expected.merge_from_file(str(tmp_path / "child.yaml"))
    assert (cfg.SEED, cfg.SOLVER) == (1, expected.SOLVER) and (cfg.SOLVER.MAX_ITER, cfg.SOLVER.WARMUP_ITERS) == (2, 3)
    assert [layer.path.stem for layer in get_layers(cfg)[:-1]] == ["first", "second", "child"]


@pytest.mark.parametrize(
    ("interval", "valid", "invalid", "message"),
    [
        ("(0, 1]", 1, 0, "SOLVER.GAMMA must be in (0, 1], not 0."),
        ("[0, 1)", 0, 1.0, "SOLVER.GAMMA must be in [0, 1), not 1.0."),
        ("[2, inf)", 2, 1, "SOLVER.GAMMA must be at least 2, not 1."),
        ("(0, inf)", 1e-9, 0, "SOLVER.GAMMA must be positive, not 0."),
        ("[0, 1]", 0.5, float("nan"), "SOLVER.GAMMA must be in [0, 1], not nan."),
        ("[0, 1]", 0.5, None, "SOLVER.GAMMA must be in [0, 1], not None."),
        ("[0, 1]", (0, 1), (0.5, 2), "Each element of SOLVER.GAMMA must be in [0, 1], not (0.5, 2)."),
    ],
)
def test_require_range_respects_open_and_closed_bounds(interval, valid, invalid, message):
    cfg = get_cfg()
    cfg.SOLVER.GAMMA = valid
    require_range(cfg, "SOLVER", GAMMA=interval)
    cfg.SOLVER.GAMMA = invalid
    with pytest.raises(DGODError) as error:
        require_range(cfg, "SOLVER", MOMENTUM="[0, 1)", GAMMA=interval)
    assert str(error.value) == message


def test_require_positive_names_the_invalid_key():
    with pytest.raises(DGODError, match=r"SOLVER\.MAX_ITER must be positive, not 0"):
        require_positive(load_config(None, ["SOLVER.MAX_ITER", 0]), "SOLVER", "BASE_LR", "MAX_ITER")
