"""The DGOD.SCENES config section, and each process's cache of open scenes."""

import os
import threading
from pathlib import Path

from detectron2.config import CfgNode

from dgod_d2.config import config_section, declare_always_in_effect, require_range
from dgod_d2.data.imaging.contrast_stretch import TO_AMPLITUDE
from dgod_d2.data.imaging.images import Scene, Sensor
from dgod_d2.data.records import Record
from dgod_d2.errors import DGODError
from dgod_d2.files import get_file_version

_MAX_OPEN_SCENES = 64
_MAX_DECODED_BYTES = 2**28


@config_section
def _add_scenes_config(cfg: CfgNode) -> None:
    """Tiling of large images, and how each domain's raster values are read."""
    scenes_cfg = cfg.DGOD.SCENES = CfgNode()
    scenes_cfg.TILE_SIZE = 0  # the side length in pixels of the tiles that images are split into; 0 disables tiling
    scenes_cfg.OVERLAP = 0.25  # the minimum overlap of adjacent tiles, as a fraction of TILE_SIZE
    scenes_cfg.MIN_VISIBLE = 0.3  # a cropped box under this fraction of its largest crop is an ignore region
    scenes_cfg.MAX_SHRINK = 4.0  # the largest test-time downscaling of an untiled TIFF or JP2; 4x this for others
    scenes_cfg.RESOLUTION = 0.0  # the meters per pixel that tiles are resampled to; 0 keeps each file's resolution
    scenes_cfg.SOURCE_TESTS = ()  # entries of DATASETS.TEST to read with the SOURCE keys instead of TARGET
    scenes_cfg.SOURCE = _build_domain_defaults()  # how the source domain's files are read; needs TILE_SIZE
    scenes_cfg.TARGET = _build_domain_defaults()  # how the target domain's files are read; needs TILE_SIZE


declare_always_in_effect("DGOD.SCENES")  # prediction reads it from the stored config


def _build_domain_defaults() -> CfgNode:
    domain_cfg = CfgNode()
    domain_cfg.RESOLUTION = 0.0  # the meters per pixel of the files; 0 reads it from their georeference
    domain_cfg.BANDS = ()  # one or three 1-based band indices; empty selects the file's gray or RGB bands
    domain_cfg.VALUES = "linear"  # the scale of values that are not 8-bit: "linear" (amplitude), "power" or "db"
    domain_cfg.NODATA = None  # a pixel value that marks missing data, in addition to what the files declare
    domain_cfg.LAND_MASK = ""  # GeoJSON, a georeferenced raster or a mask directory; drops detections on land
    return domain_cfg


def get_domain_config(cfg: CfgNode, *, target: bool) -> CfgNode:
    """Return DGOD.SCENES.TARGET if `target`, else DGOD.SCENES.SOURCE."""
    return cfg.DGOD.SCENES.TARGET if target else cfg.DGOD.SCENES.SOURCE


def get_sensor(cfg: CfgNode, *, target: bool) -> Sensor:
    """Return the `Sensor` of the target or the source domain."""
    domain_cfg = get_domain_config(cfg, target=target)
    return Sensor(tuple(domain_cfg.BANDS), domain_cfg.VALUES, domain_cfg.NODATA)


def check_scene_config(cfg: CfgNode, *, target: bool) -> None:
    """Raise `DGODError` if a DGOD.SCENES key is invalid or has no effect, or the domain's LAND_MASK does not exist."""
    require_range(cfg, "DGOD.SCENES", OVERLAP="[0.05, 0.75]", MIN_VISIBLE="[0, 1]", RESOLUTION="[0, inf)")
    scenes_cfg = cfg.DGOD.SCENES
    rules = [
        ("TILE_SIZE", scenes_cfg.TILE_SIZE == 0 or scenes_cfg.TILE_SIZE >= 32, "0 or at least 32"),
        ("TILE_SIZE", scenes_cfg.TILE_SIZE or not scenes_cfg.RESOLUTION, "set for RESOLUTION to apply"),
    ]
    for name in ("SOURCE", "TARGET"):
        require_range(cfg, f"DGOD.SCENES.{name}", RESOLUTION="[0, inf)")
        domain_cfg = scenes_cfg[name]
        is_one_based = all(isinstance(band, int) and band >= 1 for band in domain_cfg.BANDS)
        rules += [
            (f"{name}.BANDS", is_one_based and len(domain_cfg.BANDS) in (0, 1, 3), "one or three bands, from 1"),
            (f"{name}.VALUES", domain_cfg.VALUES in TO_AMPLITUDE, f"one of {', '.join(TO_AMPLITUDE)}"),
            (f"{name}.NODATA", isinstance(domain_cfg.NODATA, int | float | None), "a number or None"),
            ("RESOLUTION", scenes_cfg.RESOLUTION or not domain_cfg.RESOLUTION, f"set for {name}.RESOLUTION to apply"),
            ("TILE_SIZE", scenes_cfg.TILE_SIZE or domain_cfg == _build_domain_defaults(), f"set for {name}.* to apply"),
        ]
    for key, is_satisfied, requirement in rules:
        if not is_satisfied:
            raise DGODError(f"DGOD.SCENES.{key} must be {requirement}.")
    mask = get_domain_config(cfg, target=target).LAND_MASK
    if mask and not Path(mask).expanduser().exists():
        raise DGODError(f"The land mask {mask} does not exist.")


def open_scene(cfg: CfgNode, record: Record) -> Scene:
    """Return the scene of `record`. A tile's is cached, so that decoding and fitting the stretch happen once."""
    if "scene" in record:  # an array in memory
        return record["scene"]
    if "is_target" not in record:
        return Scene(record["file_name"])
    return _scene_cache.open(Path(record["file_name"]), get_sensor(cfg, target=record["is_target"]))


class _SceneCache:
    """An LRU cache of scenes, bounded by their count and their decoded size."""

    def __init__(self) -> None:
        self.clear()
        if hasattr(os, "register_at_fork"):  # forked workers must not use the parent's file offsets
            os.register_at_fork(after_in_child=self.clear)

    def clear(self) -> None:
        self._lock = threading.Lock()
        self._scenes: dict[tuple, Scene] = {}  # least recently used first

    def open(self, path: Path, sensor: Sensor) -> Scene:
        key = (path, get_file_version(path), sensor)
        with self._lock:
            scene = self._scenes.pop(key, None) or Scene(path, sensor)
            while len(self._scenes) >= _MAX_OPEN_SCENES or self._count_decoded_bytes() > _MAX_DECODED_BYTES:
                del self._scenes[next(iter(self._scenes))]
            self._scenes[key] = scene
        return scene

    def _count_decoded_bytes(self) -> int:
        return sum(scene.raster.decoded_bytes for scene in self._scenes.values())


_scene_cache = _SceneCache()
