"""`DGODTrainer` constructed directly, without the checks of `dgod train`."""

import pytest

from dgod_d2 import DGODError, DGODTrainer
from support.tiny import build_run_config


@pytest.mark.parametrize("name", ["metrics.json", "results.json", "signals.json", "review.png", "last_checkpoint"])
def test_a_users_file_in_the_output_directory_is_not_overwritten(name, dataset_overrides, tmp_path):
    (tmp_path / name).write_text('{"notes": 1}\n')
    with pytest.raises(DGODError, match=f"{name} exists"):
        DGODTrainer(build_run_config("small/source.yaml", dataset_overrides, tmp_path)).train()
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, '{"notes": 1}\n')]
