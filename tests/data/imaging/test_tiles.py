import json

import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from pycocotools import mask as rle

from dgod_d2.config import load_config
from dgod_d2.data.imaging import rasters
from dgod_d2.data.imaging.images import read_image
from dgod_d2.data.imaging.tiles import read_record, tile_records
from dgod_d2.errors import DGODError


def build_scene_config(**keys):
    return load_config(
        None, [item for key, value in keys.items() for item in (f"DGOD.SCENES.{key.replace('__', '.')}", value)]
    )


@pytest.fixture(scope="module")
def tiled_cfg():
    return build_scene_config(TILE_SIZE=100)


def make_scene_record(height, width, *annotations, file_name="scene.tif"):
    labels = [{"category_id": 0, "iscrowd": 0, **annotation} for annotation in annotations]
    return {
        "file_name": str(file_name),
        "image_id": 1,
        "height": height,
        "width": width,
        "annotations": labels,
    }


def test_records_are_unchanged_by_default():
    records = [make_scene_record(600, 800), make_scene_record(3000, 4000, file_name="photo.jpg")]
    assert tile_records(build_scene_config(), records, target=True) == records


def test_an_untiled_scene_over_max_shrink_is_refused():
    with pytest.raises(DGODError, match=r"scene.tif is 25000 x 17000.*TILE_SIZE 800.*MAX_SHRINK 22"):
        tile_records(build_scene_config(), [make_scene_record(17_000, 25_000)], target=True)
    assert len(tile_records(build_scene_config(MAX_SHRINK=22), [make_scene_record(17_000, 25_000)], target=True)) == 1


@settings(max_examples=40, derandomize=True, deadline=None)
@given(height=st.integers(2, 400), width=st.integers(2, 400), seed=st.integers(0, 99))
def test_tiles_cover_the_scene_and_keep_every_box(tiled_cfg, height, width, seed):
    rng = np.random.default_rng(seed)
    xs, ys = (np.sort(rng.choice(length + 1, 2, replace=False)).tolist() for length in (width, height))
    box = [xs[0], ys[0], xs[1], ys[1]]
    record = make_scene_record(height, width, {"bbox": box})
    tiles = json.loads(json.dumps(tile_records(tiled_cfg, [record], target=True)))
    covered, labeled = np.zeros((2, height, width), bool)
    for tile in tiles:
        x0, y0, x1, y1 = tile["window"]
        assert (tile["height"], tile["width"]) == (y1 - y0, x1 - x0) == (min(100, height), min(100, width))
        covered[y0:y1, x0:x1] = True
        for annotation in tile["annotations"]:
            left, top, right, bottom = map(round, annotation["bbox"])
            labeled[y0 + top : y0 + bottom, x0 + left : x0 + right] = True
    assert covered.all() and len({tile["image_id"] for tile in tiles}) == len(tiles)
    assert labeled[ys[0] : ys[1], xs[0] : xs[1]].all() and labeled.sum() == np.diff(xs) * np.diff(ys)
    assert any(not item["iscrowd"] for tile in tiles for item in tile["annotations"])
    assert record["annotations"][0]["bbox"] == box


def test_a_small_fragment_is_an_ignore_region_and_a_clipped_polygon_gets_a_tight_box(tiled_cfg):
    rotated = {"bbox": [80, 0, 160, 90], "segmentation": [[80, 0, 160, 80, 160, 90, 80, 10]]}
    left, right = tile_records(tiled_cfg, [make_scene_record(100, 175, rotated)], target=False)
    (fragment,), (uncropped,) = left["annotations"], right["annotations"]
    assert (fragment["bbox"], fragment["iscrowd"]) == ([80, 0, 100, 30], 1)
    assert sorted(np.reshape(fragment["segmentation"], (4, 2)).tolist()) == [
        [80, 0],
        [80, 10],
        [100, 20],
        [100, 30],
    ]
    assert (uncropped["bbox"], uncropped["iscrowd"]) == ([5, 0, 85, 90], 0)


def test_masks_and_keypoints_move_with_their_tile(tiled_cfg):
    mask = np.zeros((100, 175), np.uint8, order="F")
    mask[10:20, 60:120] = 1
    annotation = {
        "bbox": [60, 10, 120, 20],
        "segmentation": rle.encode(mask),
        "keypoints": [61, 12, 2, 110, 15, 2],
    }
    _, right = json.loads(json.dumps(tile_records(tiled_cfg, [make_scene_record(100, 175, annotation)], target=False)))
    np.testing.assert_array_equal(rle.decode(right["annotations"][0]["segmentation"]), mask[:, 75:])
    assert right["annotations"][0]["keypoints"] == [0, 0, 0, 35, 15, 2]


def test_tiles_are_read_without_decoding_the_entire_scene(tiled_cfg, tmp_path, monkeypatch):
    values = np.random.default_rng(0).rayleigh(300, (1100, 1200)).astype(np.uint16)
    tifffile.imwrite(tmp_path / "scene.tif", values)
    uncropped = read_image(tmp_path / "scene.tif")
    monkeypatch.setattr(rasters, "MAX_DECODED_PIXELS", 100 * 100)
    for tile in tile_records(tiled_cfg, [make_scene_record(1100, 1200, file_name=tmp_path / "scene.tif")], target=True)[
        ::40
    ]:
        x0, y0, x1, y1 = tile["window"]
        np.testing.assert_array_equal(read_record(tiled_cfg, tile), uncropped[y0:y1, x0:x1])


def test_each_domain_is_rescaled_from_its_resolution(tmp_path):
    pixels = np.zeros((200, 200), np.uint8)
    pixels[10:20, 20:40] = 255
    Image.fromarray(pixels).save(tmp_path / "a.png")
    cfg = build_scene_config(TILE_SIZE=100, RESOLUTION=1.0, SOURCE__RESOLUTION=0.5, TARGET__RESOLUTION=2.0)
    record = make_scene_record(200, 200, {"bbox": [20, 10, 40, 20]}, file_name=tmp_path / "a.png")
    for target, box in ((False, [10, 5, 20, 10]), (True, [40, 20, 80, 40])):
        tile = tile_records(cfg, [record], target=target)[0]
        bright = Image.fromarray(read_record(cfg, tile)[..., 0] > 127)
        assert bright.size == (100, 100) and list(bright.getbbox()) == tile["annotations"][0]["bbox"] == box


@pytest.mark.parametrize("tile_size", [0, 100])
def test_a_size_that_disagrees_with_the_file_is_an_error(tmp_path, tile_size):
    cfg = build_scene_config(TILE_SIZE=tile_size)
    Image.new("L", (300, 200)).save(tmp_path / "a.png")
    record = tile_records(cfg, [make_scene_record(300, 200, file_name=tmp_path / "a.png")], target=True)[0]
    with pytest.raises(DGODError, match=r"a.png is 300 x 200.*say 200 x 300"):
        read_record(cfg, record)


def test_writing_to_a_tile_or_replacing_the_file_leaves_no_stale_pixels(tiled_cfg, tmp_path):
    (tile,) = tile_records(tiled_cfg, [make_scene_record(50, 50, file_name=tmp_path / "a.png")], target=True)
    for level in (10, 20):
        Image.new("RGB", (50, 50), (level,) * 3).save(tmp_path / "a.png", compress_level=level // 20)
        read_record(tiled_cfg, tile)[:] = 0
        assert (read_record(tiled_cfg, tile) == level).all()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"TARGET__VALUES": "db"}, r"TILE_SIZE must be set for TARGET\.\*"),
        ({"TILE_SIZE": 64, "TARGET__VALUES": "log"}, "VALUES must be one of linear, power, db"),
        ({"TILE_SIZE": 64, "SOURCE__BANDS": (0, 1, 2)}, "SOURCE.BANDS must be one or three bands, from 1"),
        ({"TILE_SIZE": 64, "TARGET__LAND_MASK": "absent.tif"}, "absent.tif does not exist"),
        ({"TILE_SIZE": 64, "OVERLAP": 64}, r"OVERLAP must be in \[0.05, 0.75\], not 64"),
        ({"TILE_SIZE": 64, "TARGET__RESOLUTION": 3}, "RESOLUTION must be set for TARGET.RESOLUTION"),
    ],
)
def test_invalid_or_ineffective_keys_are_refused(keys, message):
    with pytest.raises(DGODError, match=message):
        tile_records(build_scene_config(**keys), [], target=True)
