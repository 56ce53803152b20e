import json
from pathlib import Path

import numpy as np
import pytest
import rasterio
import torch
from detectron2.modeling import build_model
from PIL import Image
from rasterio.control import GroundControlPoint
from rasterio.warp import transform

from dgod_d2 import Predictor
from dgod_d2.cli.main import main
from dgod_d2.config import load_config
from dgod_d2.data.imaging.geo import Georeference
from dgod_d2.data.imaging.tiles import tile_records
from dgod_d2.errors import DGODError
from dgod_d2.visualization import drawing

CFAR = Path(__file__).parents[2] / "configs/progressive/cfar.yaml"
WEST, EAST = [40, 50, 70, 60], [240, 200, 270, 212]
UTM = {"crs": "EPSG:32631", "transform": rasterio.Affine(10, 0, 500_000, 0, -10, 5_000_000)}


def make_scene():
    values = np.random.default_rng(0).normal(300, 20, (300, 400)).astype(np.uint16)
    for x0, y0, x1, y1 in (WEST, EAST):
        values[y0:y1, x0:x1] = 9000
    return values


def write_geotiff(path, values, **georeference):
    height, width = values.shape
    with rasterio.open(path, "w", "GTiff", width, height, 1, dtype=values.dtype, **georeference) as dataset:
        dataset.write(values, 1)
    return path


def compute_lonlat(x, y):
    """Return the longitude and latitude of a pixel position in a scene georeferenced by `UTM`."""
    return [value for (value,) in transform(UTM["crs"], "EPSG:4326", [500_000 + 10 * x], [5_000_000 - 10 * y])]


@pytest.fixture
def run(tmp_path):
    cfg = load_config(CFAR, ["DGOD.SCENES.TILE_SIZE", 256, "DATASETS.TRAIN", "/long/gone.json"])
    (tmp_path / "run").mkdir()
    (tmp_path / "run/config.yaml").write_text(cfg.dump())
    return tmp_path / "run"


def run_predict(run, *arguments, output="detections.json"):
    main(["predict", str(run), *map(str, arguments), "--output", str(run.parent / output)])
    return json.loads((run.parent / output).read_text())


def get_sorted_boxes(instances):
    return sorted(instances.pred_boxes.tensor.tolist())


def test_files_and_arrays_give_the_same_boxes_in_input_order(run, tmp_path):
    path = write_geotiff(tmp_path / "a.tif", make_scene(), **UTM)
    predictor = Predictor(run)
    results = predictor.predict([path, make_scene()[:100, :100], make_scene(), np.zeros((9, 9, 3), np.uint8)])
    assert list(map(get_sorted_boxes, results)) == [[WEST, EAST], [WEST], [WEST, EAST], []]
    with pytest.raises(DGODError, match=r"shape \(3, 50, 60\) has 60 band"):
        predictor(np.zeros((3, 50, 60), np.uint8))


def test_a_trained_run_loads_its_weights(tmp_path):
    small = ["MODEL.RESNETS.RES2_OUT_CHANNELS", 8, "MODEL.RESNETS.WIDTH_PER_GROUP", 4, "MODEL.DEVICE", "cpu"]
    cfg = load_config(None, [*small, "MODEL.WEIGHTS", "gone.pkl"])
    with pytest.raises(DGODError, match=r"no config\.yaml"):
        Predictor(tmp_path)
    (tmp_path / "config.yaml").write_text(cfg.dump())
    with pytest.raises(DGODError, match=r"model_final\.pth"):
        Predictor(tmp_path)
    for name in ("model_final.pth", "model_0000009.pth"):
        weights = build_model(cfg).state_dict()
        torch.save({"model": weights}, tmp_path / name)
        predictor = Predictor(tmp_path if "final" in name else tmp_path / name)
        torch.testing.assert_close(predictor.model.state_dict(), weights)


def test_a_dataset_keeps_its_ids_and_is_never_overwritten(run, tmp_path):
    (tmp_path / "set").mkdir()
    Image.fromarray(make_scene()).save(tmp_path / "set/a.png")
    images = [{"id": 42, "file_name": "a.png", "height": 300, "width": 400}]
    categories = [{"id": 3, "name": "buoy"}, {"id": 9, "name": "Ship"}]
    (tmp_path / "set.json").write_text(json.dumps({"images": images, "annotations": [], "categories": categories}))
    detections = sorted((r["image_id"], r["category_id"], r["bbox"]) for r in run_predict(run, tmp_path / "set.json"))
    assert detections == [(42, 9, [40, 50, 30, 10]), (42, 9, [240, 200, 30, 12])]
    assert run_predict(run, tmp_path / "set.json", "--min-score", 1) == []
    with pytest.raises(SystemExit, match="also an input"):
        run_predict(run, tmp_path / "set.json", output="set.json")
    (tmp_path / "set.json").rename(tmp_path / "set/_annotations.coco.json")
    assert {(r["image_id"], r["category_id"]) for r in run_predict(run, tmp_path / "set")} == {(42, 9)}


def test_equal_names_in_two_directories_get_distinct_ids_and_drawings(run, tmp_path, monkeypatch):
    monkeypatch.setattr(drawing, "_MAX_SIDE_LENGTH", 200)
    monkeypatch.setattr(drawing, "_BLOCK_SIZE", 128)
    for directory in ("x", "y"):
        (tmp_path / directory).mkdir()
        Image.fromarray(make_scene()).save(tmp_path / directory / "a.png")
    results = run_predict(run, tmp_path / "x", tmp_path / "y/a.png", "--draw", tmp_path / "drawn")
    assert len(results) == 4 and len({result["image_id"] for result in results}) == 2
    for directory in ("x", "y"):
        with Image.open(tmp_path / "drawn" / directory / "a.png.boxes.jpg") as image:
            red, green, _ = image.getpixel((127, 105))
            assert image.size == (200, 150) and green > red + 50


@pytest.mark.parametrize("located_by", ["transform", "control points"])
def test_geojson_has_the_geographic_coordinates_of_each_box(run, tmp_path, located_by):
    points = [GroundControlPoint(y, x, *compute_lonlat(x, y)) for x in (0, 200, 400) for y in (0, 150, 300)]
    georeference = UTM if located_by == "transform" else {"crs": "EPSG:4326", "gcps": points}
    path = write_geotiff(tmp_path / "a.tif", make_scene(), **georeference)
    features = run_predict(run, path, output="ships.geojson")["features"]
    assert sorted(feature["properties"]["pixel_box"] for feature in features) == [WEST, EAST]
    for feature in features:
        x0, y0, x1, y1 = feature["properties"]["pixel_box"]
        counterclockwise = [compute_lonlat(*corner) for corner in ((x0, y0), (x0, y1), (x1, y1), (x1, y0), (x0, y0))]
        np.testing.assert_allclose(feature["geometry"]["coordinates"], [counterclockwise], atol=1e-5, rtol=0)
    assert run_predict(run, path, "--min-score", 1, output="none.geojson")["features"] == []


def test_control_points_may_straddle_the_date_line(tmp_path):
    points = [GroundControlPoint(y, x, lon, -y / 1e4) for x, lon in ((0, 179.98), (400, -179.98)) for y in (0, 300)]
    georeference = Georeference(write_geotiff(tmp_path / "a.tif", make_scene(), crs="EPSG:4326", gcps=points), "a test")
    np.testing.assert_allclose(georeference.locate(np.array([[100, 0], [300, 0]]))[:, 0], [179.99, -179.99])
    np.testing.assert_allclose(georeference.compute_meters_per_pixel(), 11.1, atol=0.1)


def test_geojson_needs_a_georeference(run, tmp_path):
    Image.fromarray(make_scene()).save(tmp_path / "a.png")
    with pytest.raises(SystemExit, match=r"a\.png has no georeference.*GeoJSON"):
        run_predict(run, tmp_path / "a.png", output="ships.geojson")


def test_resolution_is_measured_on_the_ground_and_boxes_return_in_scene_pixels(run, tmp_path):
    degrees = rasterio.Affine(1e-4, 0, 5, 0, -1e-4, 60)  # 5.6 m by 11.1 m at this latitude
    path = write_geotiff(tmp_path / "a.tif", make_scene(), crs="EPSG:4326", transform=degrees)
    predictor = Predictor(run, ["DGOD.SCENES.RESOLUTION", 5.58])
    assert tile_records(predictor.cfg, [predictor.create_record(path)], target=True)[0]["window"] == [
        0,
        0,
        256,
        128,
    ]
    np.testing.assert_allclose(get_sorted_boxes(predictor(path)), [WEST, EAST], atol=1)


@pytest.mark.parametrize("mask", ["masks", "land.tif", "land.geojson"])
def test_detections_on_land_are_dropped_from_scenes_and_tiles(run, tmp_path, mask):
    path = write_geotiff(tmp_path / "a.tif", make_scene(), **UTM)
    land = np.zeros((30, 40), np.uint8)
    land[:, 20:] = 1
    (tmp_path / "masks").mkdir()
    Image.fromarray(land).save(tmp_path / "masks/a.png")
    coarse = rasterio.Affine(100, 0, 500_000, 0, -100, 5_000_000)
    write_geotiff(tmp_path / "land.tif", land, crs=UTM["crs"], transform=coarse)
    exterior, hole = (
        [compute_lonlat(*p) for p in ((9, 9), (end, 9), (end, end), (9, end), (9, 9))] for end in (300, 99)
    )
    feature = {"type": "Feature", "geometry": {"type": "Polygon", "coordinates": [exterior, hole]}}
    (tmp_path / "land.geojson").write_text(json.dumps({"type": "FeatureCollection", "features": [feature]}))
    predictor = Predictor(run, ["DGOD.SCENES.TARGET.LAND_MASK", tmp_path / mask])
    assert get_sorted_boxes(predictor(path)) == [WEST]
    tiles = tile_records(predictor.cfg, [predictor.create_record(path)], target=True)
    assert all(not len(instances) for tile, instances in predictor.detect(tiles) if tile["window"][0] > 0)


@pytest.mark.parametrize(("name", "content"), [("a.xml", "<isd/>"), ("a.txt", "calm sea"), ("log.json", "{}\n{}\n")])
def test_sidecar_files_do_not_stop_prediction(run, tmp_path, name, content):
    (tmp_path / "images").mkdir()
    Image.fromarray(make_scene()).save(tmp_path / "images/a.png")
    (tmp_path / "images" / name).write_text(content)
    assert len(run_predict(run, tmp_path / "images")) == 2


@pytest.mark.parametrize("byte_count", [10, 5000], ids=["in_the_header", "in_the_pixels"])
def test_a_truncated_image_is_listed_and_the_other_results_are_written(run, tmp_path, byte_count):
    (tmp_path / "images").mkdir()
    for name in "abc":
        Image.fromarray(make_scene()).save(tmp_path / f"images/{name}.png")
    (tmp_path / "images/b.png").write_bytes((tmp_path / "images/a.png").read_bytes()[:byte_count])
    with pytest.raises(SystemExit, match=r"(?s)1 file.*b\.png"):
        run_predict(run, tmp_path / "images")
    assert sorted(result["image_id"] for result in json.loads((tmp_path / "detections.json").read_text())) == list(
        "aacc"
    )


def test_set_accepts_a_negative_number_in_scientific_notation(run, tmp_path):
    values = make_scene().astype(np.float32)
    values[:, :20] = np.finfo(np.float32).min
    path = write_geotiff(tmp_path / "a.tif", values, **UTM)
    results = run_predict(run, path, "--set", "DGOD.SCENES.TARGET.NODATA", "-3.4028235e+38")
    assert sorted(result["bbox"] for result in results) == [[40, 50, 30, 10], [240, 200, 30, 12]]
