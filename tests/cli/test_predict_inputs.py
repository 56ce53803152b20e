import json

import cv2
import numpy as np
import pytest
import rasterio
from PIL import Image
from rasterio.rpc import RPC
from rasterio.transform import RPCTransformer

from dgod_d2 import Predictor, model_zoo
from dgod_d2.cli.main import main
from dgod_d2.data.imaging.geo import Georeference
from dgod_d2.data.imaging.land_mask import check_land_masks
from dgod_d2.errors import DGODError

CFAR = "progressive/cfar.yaml"
SIDECARS = {
    "a.txt": b"a night street",
    "b.txt": b"0 0.5 0.5 0.1 0.1",
    "classes.txt": b"ship",
    "a.xml": b"<isd/>",
    "a.png.aux.xml": b"<PAMDataset/>",
    "a.json": b'{"shapes": 3}',
    "log.json": b"{}\n{}\n",
    "boxes.csv": b"a.png,1,2,3,4",
    "data.yaml": b"[",
    "Thumbs.db": bytes.fromhex("d0cf11e0a1b11ae1") + bytes(4000),
    "._a.png": bytes(99),
}


def make_pixels():
    pixels = np.full((160, 200), 20, np.uint8)
    pixels[48:64, 16:32] = pixels[96:112, 160:176] = 255
    return pixels


def run_predict(output, *arguments):
    main(["predict", CFAR, *map(str, arguments), "--output", str(output)])
    return json.loads(output.read_bytes())


def list_sources(output):
    return sorted({(item["file_name"].split("/")[-1], item.get("frame")) for item in json.loads(output.read_bytes())})


@pytest.fixture
def directory(tmp_path):
    (directory := tmp_path / "inputs").mkdir()
    for name in ("a.png", "b.png"):
        Image.fromarray(make_pixels()).save(directory / name)
    writer = cv2.VideoWriter(str(directory / "c.avi"), cv2.VideoWriter.fourcc(*"FFV1"), 10, (200, 160))
    for _ in range(2):
        writer.write(np.dstack([make_pixels()] * 3))
    writer.release()
    (directory / "c.avi").rename(directory / "c.dav")
    return directory


EXPECTED_SOURCES = [("a.png", None), ("b.png", None), ("c.dav", 0), ("c.dav", 1)]


@pytest.mark.parametrize("names", [*([name] for name in SIDECARS), list(SIDECARS)], ids="+".join)
def test_sidecar_files_change_no_detection(names, directory, tmp_path):
    for name in names:
        (directory / name).write_bytes(SIDECARS[name])
    assert len(run_predict(tmp_path / "out.json", directory)) == 8
    assert list_sources(tmp_path / "out.json") == EXPECTED_SOURCES


def test_earlier_outputs_are_not_inputs_and_no_frame_is_cached(directory, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    first, second = (run_predict(directory / "out.json", directory, "--draw", directory / "drawn") for _ in range(2))
    assert first == second and list_sources(directory / "out.json") == EXPECTED_SOURCES
    assert len(list((directory / "drawn").iterdir())) == 3 and not (tmp_path / "cache").exists()


@pytest.mark.parametrize("has_labels", [False, True])
def test_unreadable_files_are_listed_and_the_other_results_are_written(has_labels, directory, tmp_path):
    contents = {"d.png": (directory / "a.png").read_bytes()[:100], "e.jpg": b"", "f.heic": bytes(9), "g.mp4": bytes(9)}
    for name, content in contents.items():
        (directory / name).write_bytes(content)
    for stem in "abde" if has_labels else "":
        (directory / f"{stem}.txt").write_bytes(SIDECARS["b.txt"])
    with pytest.raises(SystemExit, match="4 file") as exit_info:
        run_predict(tmp_path / "out.json", directory)
    assert all(name in str(exit_info.value) for name in contents)
    assert list_sources(tmp_path / "out.json") == EXPECTED_SOURCES


@pytest.mark.slow
def test_the_config_of_a_model_with_weights_is_refused():
    with pytest.raises(DGODError, match="needs trained weights"):
        Predictor("small/source.yaml", ["DGOD.TIMM.NAME", "test_resnet"])


def write_rpc_scene(path, height_offset=0, nonlinearity=0):
    """At `height_offset`, the center of pixel (100, 80) is at 10 E, 60 N, and a pixel spans 1e-4 degrees."""
    samples, lines, denominator = np.zeros((3, 20))
    samples[[1, 3, 4]], lines[[2, 7]], denominator[0] = (1, 0.1, nonlinearity), (-1, nonlinearity), 1
    rpcs = RPC(
        height_off=height_offset,
        height_scale=500,
        line_off=80,
        line_scale=100,
        lat_off=60,
        lat_scale=0.01,
        long_off=10,
        long_scale=0.01,
        samp_off=100,
        samp_scale=100,
        samp_num_coeff=samples.tolist(),
        samp_den_coeff=denominator.tolist(),
        line_num_coeff=lines.tolist(),
        line_den_coeff=denominator.tolist(),
    )
    with rasterio.open(path, "w", "GTiff", 200, 160, 1, dtype="uint8", rpcs=rpcs) as dataset:
        dataset.write(make_pixels(), 1)
    return rpcs


@pytest.mark.parametrize("height_offset", [0, 3000])
def test_rpcs_give_geojson_land_masks_and_the_resolution(height_offset, tmp_path):
    write_rpc_scene(scene := tmp_path / "scene.tif", height_offset)
    land = {"type": "Polygon", "coordinates": [[[10, 59], [11, 59], [11, 61], [10, 61], [10, 59]]]}
    (tmp_path / "land.geojson").write_text(json.dumps(land))
    overrides = ["--set", "DGOD.SCENES.TARGET.LAND_MASK", tmp_path / "land.geojson"]
    (feature,) = run_predict(tmp_path / "out.geojson", scene, *overrides)["features"]
    ring = np.array(feature["geometry"]["coordinates"][0])
    assert [*ring.min(0), *ring.max(0)] == pytest.approx([9.99155, 60.00165, 9.99315, 60.00325], abs=1e-7)
    # On WGS 84 at 60 N, a degree of longitude is 55,800 m and a degree of latitude is 111,412 m.
    assert Georeference(scene, "").compute_meters_per_pixel() == pytest.approx([5.58, 11.1412], rel=1e-3)


def test_nonlinear_rpcs_are_inverted_at_sea_level(tmp_path):
    rpcs = write_rpc_scene(tmp_path / "scene.tif", height_offset=300, nonlinearity=0.05)
    pixels = np.random.default_rng(0).uniform(0, 160, (20, 2))
    longitudes, latitudes, _ = Georeference(tmp_path / "scene.tif", "").locate(pixels).T
    with RPCTransformer(rpcs) as transformer:
        rows, columns = transformer.rowcol(longitudes, latitudes, np.zeros(20), op=lambda value: value)
    assert np.column_stack([columns, rows]) == pytest.approx(pixels, abs=1e-3)


def test_a_shared_land_mask_is_refused_before_any_scene_is_processed(tmp_path):
    for index, name in enumerate(("masks", "2023", "2024")):
        (tmp_path / name).mkdir()
        Image.new("L", (8, 8), index).save(tmp_path / name / "a.png")
    cfg = model_zoo.get_config(CFAR, overrides=["DGOD.SCENES.TARGET.LAND_MASK", str(tmp_path / "masks")])
    records = [{"file_name": str(tmp_path / name / "a.png")} for name in ("2023", "2024")]
    check_land_masks(cfg, records, target=False)
    with pytest.raises(DGODError, match="matches both"):
        check_land_masks(cfg, records)
