"""`--eval-only` with the config of a run that was moved, and whose OUTPUT_DIR now holds another run."""

from pathlib import Path

import pytest
import torch

from dgod_d2 import load_config
from dgod_d2.workflows.run import _select_evaluated_weights


@pytest.mark.parametrize(
    ("config_name", "overrides", "resume", "expected"),
    [
        ("moved/config.yaml", [], False, "moved"),
        ("moved/config.yaml", [], True, "out"),
        ("moved/config.yaml", ["OUTPUT_DIR", "out"], False, "out"),
        ("derived.yaml", [], False, "out"),
    ],
)
def test_the_stored_output_directory_does_not_select_another_run(
    tmp_path, monkeypatch, config_name, overrides, resume, expected
):
    monkeypatch.chdir(tmp_path)
    for directory in (Path("moved"), Path("out")):
        directory.mkdir()
        (directory / "config.yaml").write_text(load_config(None, ["OUTPUT_DIR", "out"]).dump())
        (directory / "last_checkpoint").write_text("model_final.pth")
        torch.save({"model": {}}, directory / "model_final.pth")
    Path("derived.yaml").write_text("_BASE_: moved/config.yaml")
    weights = _select_evaluated_weights(load_config(config_name, overrides), resume)
    assert Path(weights).samefile(f"{expected}/model_final.pth")
