"""The lower layers, which cannot import the file names of a run directory, agree with them."""

import pytest

from dgod_d2 import DGODError
from dgod_d2.checkpoint import run_directory as names
from dgod_d2.files import lock_directory
from dgod_d2.overwrite import OutputKind, check_outputs


@pytest.mark.parametrize("marker", [names.CHECKPOINT_MARKER, names.BUNDLE_MANIFEST])
def test_the_names_of_records_are_reserved(marker, tmp_path):
    (tmp_path / marker).touch()
    records = [name for name in names.TRAINING_FILES if name not in (names.LOG_FILE, names.CHECKPOINT_MARKER)]
    records += [names.FIRST_LABELS_FILE, names.COMPARISON_FILE, names.BUNDLE_MANIFEST, names.STOCK_CLASSES]
    records += [f"{name}/a.json" for name in (names.PAIRS_DIRECTORY, names.SCORES_DIRECTORY, names.STAGES_DIRECTORY)]
    for name in records:
        with pytest.raises(DGODError, match="is reserved"):
            check_outputs({tmp_path / name: OutputKind("any file", lambda _: True)}, "--output")


def test_locking_removes_partial_checkpoints_and_stage_files(tmp_path):
    (stage_directory := names.get_stage_directory(tmp_path, names.STYLES_STAGE)).mkdir(parents=True)
    for directory, name in ((tmp_path, names.FINAL_CHECKPOINT), (stage_directory, names.BANK_FILE)):
        (directory / f".{name}.dgod-0.partial").touch()
    with lock_directory(tmp_path):
        assert not list(tmp_path.rglob("*.partial"))
