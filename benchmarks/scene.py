"""Peak memory and time of scoring whole 16-bit scenes, from the file to the table, by area."""

import argparse
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from detectron2.modeling import build_model
from tabulate import tabulate

from dgod_d2.config import load_config
from dgod_d2.evaluation import evaluate
from dgod_d2.files import write_json
from dgod_d2.inference.predictor import Predictor

CFAR_CONFIG = Path(__file__).parents[1] / "configs/progressive/cfar.yaml"
FULL_SIZE = (25_000, 17_000)
SHIP_SPACING = 500  # one ship in each square of this side


def write_scene(directory: Path, width: int, height: int, name: str) -> str:
    """Four-look speckle with bright ships, written a strip at a time, and its COCO file."""
    rng, boxes = np.random.default_rng(0), []
    with tifffile.TiffWriter(directory / "scene.tif") as writer:
        offset, _ = writer.write(shape=(height, width), dtype="<u2", returnoffset=True) or (0, 0)
    with (directory / "scene.tif").open("r+b") as stream:
        stream.seek(offset)
        for top in range(0, height, SHIP_SPACING):
            strip = 100 * np.sqrt(rng.standard_gamma(4, (min(SHIP_SPACING, height - top), width), np.float32))
            for left in range(0, width - SHIP_SPACING + 1, SHIP_SPACING) if len(strip) == SHIP_SPACING else ():
                w, h = rng.permutation([rng.integers(25, 60), rng.integers(8, 16)]).tolist()
                x, y = rng.integers(0, SHIP_SPACING - 70, 2).tolist()
                strip[y : y + h, left + x : left + x + w] *= 8
                boxes.append([left + x, top + y, w, h])
            stream.write(strip.astype("<u2").tobytes())
    dataset = {
        "images": [{"id": 1, "file_name": "scene.tif", "width": width, "height": height}],
        "categories": [{"id": 1, "name": name}],
        "annotations": [{"id": n, "image_id": 1, "category_id": 1, "bbox": box} for n, box in enumerate(boxes)],
    }
    write_json(directory / "scene.json", dataset)
    return str(directory / "scene.json")


def measure_scene(width: int, height: int, run: Path | None, overrides: list[str]) -> dict[str, Any]:
    if run:
        predictor = Predictor(run, overrides)
        cfg, model = predictor.cfg, predictor.model
        cfg.DGOD.SCENES.TILE_SIZE = cfg.DGOD.SCENES.TILE_SIZE or cfg.INPUT.MIN_SIZE_TEST
    else:
        cfg = load_config(CFAR_CONFIG, overrides)
        model = build_model(cfg)
    with tempfile.TemporaryDirectory() as directory:
        entry = write_scene(Path(directory), width, height, cfg.DGOD.DATA.CLASSES[0])
        cfg.DATASETS.TEST, cfg.OUTPUT_DIR = (entry,), directory
        wall, cpu = time.perf_counter(), time.process_time()
        scores = evaluate(cfg, model)[entry]["bbox"]
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {
        "scene": f"{width:,} x {height:,}",
        "ships": (width // SHIP_SPACING) * (height // SHIP_SPACING),
        "peak GB": f"{peak_bytes / 1e9:.2f}",
        "wall s": f"{wall:.1f}",
        "CPU s": f"{cpu:.1f}",
        "CPU ms/megapixel": f"{cpu * 1e9 / (width * height):.0f}",
        **{key: f"{scores[key]:.1f}" for key in ("precision", "recall", "F1")},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", type=Path, metavar="DIRECTORY", help="a trained detector; CFAR otherwise")
    parser.add_argument("--scales", type=float, nargs="+", default=[0.25, 0.5, 1], help="of the full sides")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY VALUE", help="override config keys")
    args = parser.parse_args()
    # A process for each scene, so that each peak is its own.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        sizes = [[round(length * scale) for length in FULL_SIZE] for scale in args.scales]
        rows = [pool.submit(measure_scene, width, height, args.run, args.set).result() for width, height in sizes]
    print(tabulate(rows, "keys", "pipe", disable_numparse=True))


if __name__ == "__main__":
    main()
