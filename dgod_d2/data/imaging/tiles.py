"""The splitting of scenes into overlapping tiles, and the reading of any record's pixels."""

import itertools
import math
from collections.abc import Iterable
from pathlib import Path

import cv2
import numpy as np
from detectron2.config import CfgNode

from dgod_d2.data.imaging.cropping import crop_annotation
from dgod_d2.data.imaging.geo import Georeference
from dgod_d2.data.imaging.scenes import check_scene_config, get_domain_config, open_scene
from dgod_d2.data.records import Record
from dgod_d2.errors import DGODError
from dgod_d2.ops.boxes import compute_areas, compute_intersection_areas

_SCENE_SUFFIXES = (".tif", ".tiff", ".jp2")
_PHOTO_SHRINK_MULTIPLIER = 4  # objects grow with a photo's size in pixels, but not with a scene's


def tile_records(cfg: CfgNode, records: Iterable[Record], *, target: bool) -> list[Record]:
    """
    Split `records` of the target or the source domain into tiles.

    Returns:
        The records unchanged if DGOD.SCENES.TILE_SIZE is 0. Otherwise their tiles, each with `window` (XYXY in the
            scene's pixels), `scene_size`, `is_target`, and the tile's size, id and annotations.
    """
    check_scene_config(cfg, target=target)
    return [tile for record in records for tile in split_into_tiles(cfg, record, target=target)]


def split_into_tiles(cfg: CfgNode, record: Record, *, target: bool) -> list[Record]:
    """Apply `tile_records` to one record. The caller must have called `check_scene_config`."""
    scenes_cfg = cfg.DGOD.SCENES
    if "window" in record:
        return [record]
    if not scenes_cfg.TILE_SIZE:
        _check_shrink_factor(cfg, record)
        return [record]
    window_width, window_height = _compute_window_size(cfg, record, target)
    columns = _compute_tile_spans(record["width"], window_width, scenes_cfg.OVERLAP)
    rows = _compute_tile_spans(record["height"], window_height, scenes_cfg.OVERLAP)
    tiles = [
        record
        | {
            "image_id": f"{record['image_id']}@{x0},{y0}",
            "height": max(1, round((y1 - y0) * scenes_cfg.TILE_SIZE / window_height)),
            "width": max(1, round((x1 - x0) * scenes_cfg.TILE_SIZE / window_width)),
            "window": [x0, y0, x1, y1],
            "scene_size": [record["height"], record["width"]],
            "is_target": target,
        }
        for (y0, y1), (x0, x1) in itertools.product(rows, columns)
    ]
    if "annotations" in record:
        _assign_annotations(record["annotations"], tiles, scenes_cfg.MIN_VISIBLE)
    return tiles


def read_record(cfg: CfgNode, record: Record) -> np.ndarray:
    """Return the uint8 RGB pixels [height, width, 3] of an image or a tile."""
    return read_with_nodata_mask(cfg, record)[0]


def read_with_nodata_mask(cfg: CfgNode, record: Record) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the result of `read_record`, and a mask [height, width] of the nodata pixels or None without any."""
    scene = open_scene(cfg, record)
    height, width = record.get("scene_size") or (record["height"], record["width"])
    if (scene.raster.height, scene.raster.width) != (height, width):
        raise DGODError(
            f"{scene.raster.name} is {scene.raster.width} x {scene.raster.height} (after any EXIF rotation), "
            f"but its annotations say {width} x {height}."
        )
    pixels, nodata_mask = scene.read(record.get("window"))
    size = (record["width"], record["height"])
    if pixels.shape[1::-1] != size:
        is_downscaled = size[0] * size[1] < pixels[..., 0].size
        pixels = cv2.resize(pixels, size, interpolation=cv2.INTER_AREA if is_downscaled else cv2.INTER_LINEAR)
        if nodata_mask is not None:
            nodata_mask = cv2.resize(nodata_mask.astype(np.uint8), size, interpolation=cv2.INTER_NEAREST_EXACT) > 0
    return pixels, nodata_mask


def _check_shrink_factor(cfg: CfgNode, record: Record) -> None:
    if not cfg.INPUT.MIN_SIZE_TEST:
        return
    short_edge, long_edge = sorted((record["height"], record["width"]))
    factor = max(short_edge / cfg.INPUT.MIN_SIZE_TEST, long_edge / cfg.INPUT.MAX_SIZE_TEST)
    multiplier = 1 if str(record["file_name"]).lower().endswith(_SCENE_SUFFIXES) else _PHOTO_SHRINK_MULTIPLIER
    if factor > cfg.DGOD.SCENES.MAX_SHRINK * multiplier:
        raise DGODError(
            f"{record['file_name']} is {record['width']} x {record['height']} and would be shrunk "
            f"{factor:.0f} times, losing small objects. Tile it with DGOD.SCENES.TILE_SIZE {cfg.INPUT.MIN_SIZE_TEST}, "
            f"or accept that with DGOD.SCENES.MAX_SHRINK {math.ceil(factor / multiplier)}."
        )


def _compute_window_size(cfg: CfgNode, record: Record, target: bool) -> list[int]:
    """The (width, height) of a tile's window, in the scene's pixels."""
    scenes_cfg = cfg.DGOD.SCENES
    if not scenes_cfg.RESOLUTION:
        return [scenes_cfg.TILE_SIZE] * 2
    file_resolution = np.full(2, get_domain_config(cfg, target=target).RESOLUTION)
    if not file_resolution.any():
        purpose = f"rescaling unless DGOD.SCENES.{'TARGET' if target else 'SOURCE'}.RESOLUTION is set"
        file_resolution = Georeference(Path(record["file_name"]), purpose).compute_meters_per_pixel()
    return (scenes_cfg.TILE_SIZE * scenes_cfg.RESOLUTION / file_resolution).round().clip(min=1).astype(int).tolist()


def _compute_tile_spans(length: int, window_length: int, overlap: float) -> list[tuple[int, int]]:
    """Evenly spaced spans of equal length, so that tiles can be batched without padding."""
    if length <= window_length:
        return [(0, length)]
    tile_count = 1 + math.ceil((length - window_length) / max(1, int(window_length * (1 - overlap))))
    starts = np.linspace(0, length - window_length, tile_count).round().astype(int).tolist()
    return [(start, start + window_length) for start in starts]


def _assign_annotations(annotations: list[dict], tiles: list[Record], min_visible: float) -> None:
    windows = np.array([tile["window"] for tile in tiles])
    for tile in tiles:
        tile["annotations"] = []
    for annotation in annotations:
        indices = np.flatnonzero(compute_intersection_areas(np.array(annotation["bbox"]), windows))
        crops = [(tiles[index], crop) for index in indices if (crop := crop_annotation(annotation, tiles[index]))]
        areas = [compute_areas(np.array(crop["bbox"])) for _, crop in crops]
        for (tile, crop), area in zip(crops, areas, strict=True):
            # Relative to the largest crop, not the original box, so that an object larger than a tile is trained on.
            tile["annotations"].append(crop if area >= min_visible * max(areas) else crop | {"iscrowd": 1})
