"""The transition domain replaces the source images, so it must hold the background images too."""

import json

from dgod_d2 import setup_datasets
from dgod_d2.data.catalog import labelled_records
from dgod_d2.data.generated import write_scenes
from dgod_d2.methods.progressive.transition import make_transition_domain
from support.tiny import build_run_config


def test_background_images_are_last_in_transition_domain(tmp_path):
    path = write_scenes(tmp_path / "train.json", 4, night=False, seed=1, size=(64, 64))
    content = json.loads(path.read_text())
    content["annotations"] = [box for box in content["annotations"] if box["image_id"] != content["images"][0]["id"]]
    path.write_text(json.dumps(content))
    overrides = {"DGOD.OSGAN.ENABLED": False, "DGOD.COMPOSITES.FRACTION": 0}
    cfg = build_run_config("small/progressive.yaml", {"DATASETS.TRAIN": path}, tmp_path / "run", overrides)
    setup_datasets(cfg)
    records = labelled_records(cfg, str(make_transition_domain(cfg, seed=1)))
    assert [bool(record["annotations"]) for record in records] == [True, True, True, False]
