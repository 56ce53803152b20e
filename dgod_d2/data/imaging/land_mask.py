"""The lookup of a scene's points in a land mask."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from detectron2.config import CfgNode

from dgod_d2.data.imaging.geo import Georeference
from dgod_d2.data.imaging.images import IMAGE_SUFFIXES
from dgod_d2.data.imaging.rasters import open_raster, open_with_gdal
from dgod_d2.data.imaging.scenes import get_domain_config
from dgod_d2.data.records import Record
from dgod_d2.errors import DGODError
from dgod_d2.files import drop_duplicates, get_file_version

_PURPOSE = "a land mask other than a directory of images"

_scene_by_mask_version: dict[tuple, Path] = {}


def _cache_by_file_version[Content](read: Callable[[Path], Content]) -> Callable[[Path], Content]:
    """Cache `read` until the file changes. Self-training queries a scene once for each of its tiles."""
    cached = lru_cache(maxsize=2)(lambda path, _version: read(path))
    return lambda path: cached(path, get_file_version(path))


_open_cached_raster = _cache_by_file_version(open_raster)
_read_georeference = _cache_by_file_version(partial(Georeference, needed_for=_PURPOSE))


def compute_land_mask(mask: str | Path, scene: str | Path, points: np.ndarray) -> np.ndarray:
    """
    Return a mask [N] of the `points` [N, 2], (x, y) in the pixels of the file `scene`, that are on land.

    Args:
        mask: GeoJSON land polygons, a georeferenced raster, or a directory of images named like the scenes. In rasters,
            nonzero is land.

    Raises:
        DGODError: if this process has already used the same image of the directory for a different scene.
    """
    mask = Path(mask).expanduser()
    if mask.is_dir():
        return _sample_mask_image(mask, Path(os.path.abspath(scene)), points)
    if mask.suffix.lower() in (".json", ".geojson"):
        return _compute_polygon_mask(*_read_polygons(mask), _read_georeference(Path(scene)).locate(points)[:, :2])
    with open_with_gdal(mask) as dataset:
        if not dataset.crs:
            raise DGODError(f"Land mask {mask} has no georeference. Put it in a directory, under its scene's name.")
        coordinates = _read_georeference(Path(scene)).locate(points, dataset.crs)[:, :2]
        return np.array([value.filled(0)[0] != 0 for value in dataset.sample(coordinates, 1, masked=True)], bool)


def check_land_masks(cfg: CfgNode, records: Iterable[Record], *, target: bool = True) -> None:
    """
    Raise `DGODError` if a directory of land masks has no image for one of `records`, or the same image for two scenes.
    `compute_land_mask` compares only the scenes of one process, so call this before `records` are divided among ranks.
    """
    for file_name, is_target in dict.fromkeys((item["file_name"], item.get("is_target", target)) for item in records):
        mask = get_domain_config(cfg, target=is_target).LAND_MASK
        if mask and (directory := Path(mask).expanduser()).is_dir():
            _assign_mask_image(directory, Path(os.path.abspath(file_name)))


def _find_mask_image(directory: Path, scene: Path) -> Path:
    """
    Find the mask of the absolute path `scene`, which is never the scene itself.

    The subdirectory that repeats the most trailing directories of `scene` takes precedence, and `directory` comes last.
    In each, the scene's file name takes precedence over the only image with its stem.
    """
    names = [scene.name, *(scene.stem + case for suffix in IMAGE_SUFFIXES for case in (suffix, suffix.upper()))]
    subdirectories = (directory / scene.parent.relative_to(ancestor) for ancestor in reversed(scene.parents[1:]))
    for parent in (*(path for path in subdirectories if path.is_dir() and not path.samefile(scene.parent)), directory):
        if paths := [path for name in names if (path := parent / name).is_file() and not path.samefile(scene)]:
            if paths[0].name != scene.name and len(paths := drop_duplicates(paths)) > 1:
                raise DGODError(f"The land mask of {scene} may be {paths[0]} or {paths[1]}. Remove one of them.")
            return paths[0]
    raise DGODError(f"Land mask directory {directory} has no image named {scene.stem}, other than the scene itself.")


def _assign_mask_image(directory: Path, scene: Path) -> Path:
    """Return the mask of `scene`, and record that no different scene may use it."""
    path = _find_mask_image(directory, scene)
    first_scene = _scene_by_mask_version.setdefault((path, get_file_version(path)), scene)
    if first_scene != scene and first_scene.exists() and len(drop_duplicates([first_scene, scene])) > 1:
        raise DGODError(
            f"Land mask {path} matches both {first_scene} and {scene}. Give each scene a mask under its relative path, "
            f"such as {directory / scene.relative_to(os.path.commonpath([first_scene, scene])).parent / path.name}."
        )
    return path


def _sample_mask_image(directory: Path, scene: Path, points: np.ndarray) -> np.ndarray:
    mask, scene_raster = _open_cached_raster(_assign_mask_image(directory, scene)), _open_cached_raster(scene)
    size = np.array([mask.width, mask.height])
    mask_points = (points * size / (scene_raster.width, scene_raster.height)).astype(int).clip(0, size - 1)
    values = (mask.read((x, y, x + 1, y + 1), mask.color_bands or [1]) for x, y in mask_points.tolist())
    return np.array([np.ma.filled(value, 0).any() for value in values], bool)


def _compute_polygon_mask(polygons: list[list[np.ndarray]], bounds: np.ndarray, coordinates: np.ndarray) -> np.ndarray:
    is_land = np.zeros(len(coordinates), bool)
    low, high = coordinates.min(0, initial=np.inf), coordinates.max(0, initial=-np.inf)
    for polygon_index in np.flatnonzero(((bounds[:, 0] <= high) & (bounds[:, 1] >= low)).all(axis=1)):
        in_bounds = ((coordinates >= bounds[polygon_index, 0]) & (coordinates <= bounds[polygon_index, 1])).all(axis=1)
        for index in np.flatnonzero(in_bounds & ~is_land):
            point = coordinates[index].tolist()
            in_exterior, *in_holes = (cv2.pointPolygonTest(ring, point, False) >= 0 for ring in polygons[polygon_index])
            is_land[index] = in_exterior and not any(in_holes)
    return is_land


@_cache_by_file_version
def _read_polygons(path: Path) -> tuple[list[list[np.ndarray]], np.ndarray]:
    """Each polygon's rings, and the minimum and maximum corners [P, 2, 2] of its exterior ring."""
    try:
        polygons = [
            [np.array(ring, np.float32)[:, :2].copy() for ring in rings]
            for rings in _iterate_polygons(json.loads(path.read_bytes()))
            if rings
        ]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise DGODError(f"Cannot read land mask {path} as GeoJSON: {error}") from error
    if not polygons or any((np.abs(rings[0]) > (181, 91)).any() for rings in polygons):
        raise DGODError(f"Land mask {path} must hold polygons in longitude and latitude.")
    return polygons, np.array([(rings[0].min(axis=0), rings[0].max(axis=0)) for rings in polygons])


def _iterate_polygons(geojson: Any) -> Iterator[list]:
    match geojson:
        case {"type": "Polygon"}:
            yield geojson["coordinates"]
        case {"type": "MultiPolygon"}:
            yield from geojson["coordinates"]
        case {"geometry": child}:
            yield from _iterate_polygons(child)
        case {"features": children} | {"geometries": children}:
            for child in children:
                yield from _iterate_polygons(child)
