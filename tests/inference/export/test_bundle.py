import json
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
import safetensors.torch
import torch

from dgod_d2 import COMPONENT_REGISTRY, Component, DGODError, DGODTrainer, Predictor, model_zoo
from dgod_d2.cli.main import main
from dgod_d2.inference.export import export_run
from support.recipes import DETECTORS
from support.saved_runs import CLASSES, WITH_CLIP, assert_same_boxes, convert_to_arrays, make_random_image, save_run
from support.tiny import QUICK_RUN, TINY, build_run_config, flatten_overrides, have_equal_weights


@pytest.fixture
def bundle(tmp_path):
    run = save_run(tmp_path / "run")
    (run / "results.json").write_text(json.dumps({"/private/night.json": {"bbox": {"AP50": 12.5}}}))
    main(["export", str(run), "--format", "bundle", "--output", str(tmp_path / "bundle")])
    return tmp_path / "bundle"


def load_weights(source):
    return Predictor(source).model.state_dict()


def edit_manifest(bundle, **changes):
    path = bundle / "bundle.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))


@pytest.mark.slow
@pytest.mark.parametrize("name", [*DETECTORS, WITH_CLIP])
def test_a_bundle_detects_as_its_run_did_without_training_components(name, tmp_path):
    trained = Predictor(save_run(tmp_path / "run", name))
    export_run(tmp_path / "run", "bundle", tmp_path / "bundle")
    shutil.rmtree(tmp_path / "run")
    bundled = Predictor(tmp_path / "bundle")
    assert bundled.class_names == list(CLASSES)
    assert_same_boxes(*(convert_to_arrays(predictor(make_random_image(70, 90))) for predictor in (bundled, trained)))
    required_components = {
        name for name, component in trained.model.components.items() if component.transforms_features
    }
    stored = safetensors.torch.load_file(tmp_path / "bundle/model.safetensors")
    assert {key.split(".")[1] for key in stored if key.startswith("components.")} <= required_components
    assert set(bundled.cfg.DGOD.COMPONENTS) == required_components


def test_a_component_that_changes_features_stays_and_rules_out_stock_export(tmp_path, monkeypatch):
    class Gain(Component):
        def __init__(self, cfg, shapes):
            super().__init__(cfg, shapes)
            self.gain = torch.nn.Parameter(1 + torch.rand(()))

        def transform_feature(self, name, feature, step):
            return feature * self.gain

    monkeypatch.setitem(COMPONENT_REGISTRY._obj_map, "Gain", Gain)
    run = save_run(tmp_path / "run", "small/msda.yaml", {"DGOD.COMPONENTS": ("StrongAugmentation", "Gain")})
    export_run(run, "bundle", tmp_path / "bundle")
    assert list(Predictor(tmp_path / "bundle").model.components) == ["Gain"]
    assert load_weights(tmp_path / "bundle")["components.Gain.gain"] == load_weights(run)["components.Gain.gain"]
    with pytest.raises(DGODError, match="Gain changes its features"):
        export_run(run, "detectron2", tmp_path / "stock")


def test_a_bundle_describes_itself_and_names_no_private_path(bundle, tmp_path):
    manifest = json.loads((bundle / "bundle.json").read_bytes())
    assert manifest["classes"] == list(CLASSES) and manifest["preprocessing"]["INPUT.FORMAT"] == "RGB"
    assert manifest["scores"] == {"night.json": {"bbox": {"AP50": 12.5}}}
    text = (bundle / "bundle.json").read_text() + (bundle / "config.yaml").read_text()
    assert "private" not in text and str(tmp_path) not in text
    export_run(bundle, "bundle", tmp_path / "again")
    assert json.loads((tmp_path / "again/bundle.json").read_bytes()) == manifest
    export_run(shutil.copy(tmp_path / "run/model_final.pth", tmp_path / "run/early.pth"), "bundle", tmp_path / "early")
    assert json.loads((tmp_path / "early/bundle.json").read_bytes())["scores"] == {}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sha256": "0" * 64}, "SHA-256"),
        ({"format_version": 2, "classes": None}, "format version 2"),
        ({"classes": None}, 'no valid "classes"'),
        ({"classes": list(CLASSES[::-1])}, "trained on classes"),
    ],
)
def test_a_damaged_or_later_bundle_is_refused(bundle, changes, message):
    edit_manifest(bundle, **changes)
    for source in (bundle, bundle / "model.safetensors"):
        with pytest.raises(DGODError, match=message):
            Predictor(source)


def test_export_replaces_files_only_with_overwrite_and_never_a_run(bundle, tmp_path):
    run = tmp_path / "run"
    config = (run / "config.yaml").read_bytes()
    export_run(save_run(tmp_path / "other"), "bundle", bundle, overwrite=True)
    with pytest.raises(SystemExit, match="--overwrite"):
        main(["export", str(run), "--output", str(bundle)])
    with pytest.raises(SystemExit, match="holds a run"):
        main(["export", str(run), "--output", str(run), "--overwrite"])
    main(["export", str(run), "--output", str(bundle), "--overwrite"])
    assert load_weights(bundle) and (run / "config.yaml").read_bytes() == config


def test_a_bundle_serves_as_model_weights(bundle, dataset_overrides, tmp_path):
    overrides = {"MODEL.WEIGHTS": bundle, "MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION": 4}
    trainer = DGODTrainer(build_run_config("small/msda.yaml", dataset_overrides, tmp_path / "more", overrides))
    trainer.resume_or_load(resume=False)
    stored, key = load_weights(bundle), "roi_heads.box_predictor.cls_score.weight"
    assert torch.equal(trainer.model.state_dict()[key], stored[key][[1, 0, 3]])  # ball, crate, background
    model = model_zoo.get("small/source.yaml", device="cpu", overrides=flatten_overrides(TINY, QUICK_RUN, overrides))
    assert have_equal_weights(model.state_dict(), stored)
    with pytest.raises(DGODError, match="publishes no trained weights"):
        model_zoo.get("small/source.yaml", trained=True)


def test_a_bundle_loads_from_a_url_and_is_downloaded_again_only_after_a_change(bundle, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    requests = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/bundle"
        for source in (url, f"{url}/", f"{url}/bundle.json"):
            assert have_equal_weights(load_weights(source), load_weights(bundle))
        assert requests.count("/bundle/model.safetensors") == 1
        export_run(save_run(tmp_path / "newer"), "bundle", bundle, overwrite=True)
        assert have_equal_weights(load_weights(url), load_weights(bundle))
        with pytest.raises(DGODError, match=r"Cannot download.*404"):
            Predictor(f"{url}-absent")
        server.shutdown()


def test_a_hub_bundle_comes_from_one_commit(bundle, tmp_path, monkeypatch):
    snapshot = tmp_path / "0123abcd"
    snapshot.mkdir()

    def download(repository, name, revision):
        if repository != "owner/ships" or revision != ("v2" if name == "bundle.json" else snapshot.name):
            raise OSError("404")
        return shutil.copy(bundle / name, snapshot)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert have_equal_weights(load_weights("hf://owner/ships@v2"), load_weights(bundle))
    with pytest.raises(DGODError, match="Cannot download the bundle hf://owner/absent"):
        Predictor("hf://owner/absent")
