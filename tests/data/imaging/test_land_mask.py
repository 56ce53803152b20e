"""A directory of land masks never gives two different scenes the same mask."""

import numpy as np
import pytest
from PIL import Image

from dgod_d2 import DGODError
from dgod_d2.data.imaging.land_mask import compute_land_mask


def write_image(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", (8, 8), value).save(path)
    return path


def is_on_land(mask_directory, scene):
    return compute_land_mask(mask_directory, scene, np.array([[1.0, 1.0]])).item()


def test_the_longest_matching_relative_path_selects_the_mask(tmp_path):
    masks = {"a.png": 0, "vv/a.png": 255, "north/vv/a.png": 0, "south/a.png": 255}
    for name, value in masks.items():
        write_image(tmp_path / "masks" / name, value)
    expected = {"west/a.tif": False, "east/vv/a.tif": True, "north/vv/a.tif": False, "south/a.tif": True}
    scenes = {name: write_image(tmp_path / "scenes" / name, index) for index, name in enumerate(expected)}
    assert {name: is_on_land(tmp_path / "masks", scene) for name, scene in scenes.items()} == expected


def test_one_mask_for_two_different_scenes_is_refused_with_the_path_that_fixes_it(tmp_path):
    write_image(tmp_path / "masks/a.png", 255)
    north, south = write_image(tmp_path / "north/a.tif", 1), write_image(tmp_path / "south/a.tif", 2)
    assert is_on_land(tmp_path / "masks", north)
    with pytest.raises(DGODError, match=r"matches both .*north.a\.tif and .*south.a\.tif.*masks.south.a\.png"):
        is_on_land(tmp_path / "masks", south)
    write_image(tmp_path / "masks/south/a.png", 0)
    assert is_on_land(tmp_path / "masks", north) and not is_on_land(tmp_path / "masks", south)


def test_a_copy_or_a_relative_path_of_a_scene_uses_its_mask(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_image(tmp_path / "masks/a.png", 255)
    scenes = [write_image(tmp_path / "scenes/a.tif", 1), write_image(tmp_path / "copy/a.tif", 1), "scenes/a.tif"]
    assert all(is_on_land("masks", scene) for scene in scenes)


def test_an_image_beside_the_scene_does_not_replace_a_mask_in_the_parent_directory(tmp_path):
    write_image(tmp_path / "a.png", 0)
    write_image(tmp_path / "scenes/a.png", 255)
    assert not is_on_land(tmp_path, write_image(tmp_path / "scenes/a.tif", 1))
