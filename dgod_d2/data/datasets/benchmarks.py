"""The public benchmarks: the location of each split below the datasets root, its classes and its AP definition."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from dgod_d2.data.entry import Entry
from dgod_d2.data.formats import cityscapes
from dgod_d2.errors import DGODError

VOC_CLASSES = (
    *("aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow", "diningtable"),
    *("dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train", "tvmonitor"),
)
_ART_CLASSES = ("bicycle", "bird", "car", "cat", "dog", "person")
_WEATHER_CLASSES = ("bus", "bike", "car", "motor", "person", "rider", "truck")
_KITTI_CLASSES = ("Car", "Van", "Truck", "Pedestrian", "Person_sitting", "Cyclist", "Tram", "Misc")
_BDD_CLASSES = (
    *("pedestrian", "rider", "car", "truck", "bus", "train", "motorcycle", "bicycle"),
    *("traffic light", "traffic sign"),
)
_DOTA_CLASSES = (
    *("plane", "baseball-diamond", "bridge", "ground-track-field", "small-vehicle", "large-vehicle", "ship"),
    *("tennis-court", "basketball-court", "storage-tank", "soccer-ball-field", "roundabout", "harbor"),
    *("swimming-pool", "helicopter"),
)


@dataclass(frozen=True)
class Benchmark:
    """One split of a public dataset. `options` are the entry options with which it is read."""

    directories: tuple[str, ...]
    """The possible names of the download's root directory."""
    split_paths: tuple[str, ...]
    """The split's list, file or directory, relative to that root; the first that exists is read."""
    classes: tuple[str, ...]
    """Empty for a split whose labels are not public."""
    ap_definition: str | None
    options: dict[str, str] = field(default_factory=dict)

    def find_entry(self, name: str) -> Entry:
        """Return the entry of the benchmark called `name`. Raises DGODError unless exactly one copy is selected."""
        root = get_datasets_root()
        options = {"classes": ",".join(self.classes)} if self.classes else {"format": "images"}
        # Unzipping often adds a level, above or below the download's root directory.
        # Only the documented location takes precedence; the others are equally plausible.
        for patterns in (("{}/{}",), ("{}/*/{}", "*/{}/{}", "*/{}/*/{}")):
            for relative_path in self.split_paths:
                globs = (pattern.format(name, relative_path) for pattern in patterns for name in self.directories)
                paths = [path for glob in globs for path in sorted(root.glob(glob)) if "__MACOSX" not in path.parts]
                # An empty `relative_path` also matches the subdirectories of a match.
                paths = [path for path in paths if set(paths).isdisjoint(path.parents)]
                if other := next((path for path in paths if not path.samefile(paths[0])), None):
                    raise DGODError(f"Dataset {name} may be {paths[0]} or {other}. Specify one by its path.")
                if paths:
                    return Entry(str(paths[0]), options | self.options)
        raise DGODError(
            f"Dataset {name} is expected at {root / self.directories[0] / self.split_paths[0]}, which does not exist. "
            "Unzip it there, or set DETECTRON2_DATASETS to the directory that holds "
            f"{' or '.join(self.directories)}. datasets/README.md shows each layout."
        )


def get_datasets_root() -> Path:
    """Return the absolute path of `$DETECTRON2_DATASETS`, which defaults to `./datasets`."""
    return Path(os.environ.get("DETECTRON2_DATASETS", "datasets")).expanduser().absolute()


def _get_voc_list_paths(split: str, prefix: str = "") -> tuple[str, ...]:
    return (f"{prefix}ImageSets/Main/{split}.txt",)


def _list_weather_benchmarks() -> Iterator[tuple[str, Benchmark]]:
    # The four targets are scored on train.txt. Night and fog also have a test.txt, which papers do not use.
    for name, directories, split in (
        ("day_train", ("daytime_clear",), "train"),
        ("day_test", ("daytime_clear",), "test"),
        ("night_sunny", ("Night-Sunny", "night_sunny"), "train"),
        ("dusk_rainy", ("dusk_rainy",), "train"),
        ("night_rainy", ("night_rainy",), "train"),
        ("day_foggy", ("daytime_foggy",), "train"),
    ):
        options = {"missing": "skip", "size": "image"}  # the lists name files that the download lacks
        split_paths = _get_voc_list_paths(split, "VOC2007/")
        yield f"weather_{name}", Benchmark(directories, split_paths, _WEATHER_CLASSES, "voc07", options)


def _list_voc_benchmarks() -> Iterator[tuple[str, Benchmark]]:
    classes: tuple[str, ...]
    for year, ap_definition in (("2007", "voc07"), ("2012", "voc12")):
        for split in ("train", "val", "trainval", "test"):
            classes = () if (year, split) == ("2012", "test") else VOC_CLASSES
            yield f"voc{year}_{split}", Benchmark((f"VOC{year}",), _get_voc_list_paths(split), classes, ap_definition)
    for style, classes in (("clipart", VOC_CLASSES), ("watercolor", _ART_CLASSES), ("comic", _ART_CLASSES)):
        for split in ("train", "test"):
            yield f"{style}_{split}", Benchmark((style,), _get_voc_list_paths(split), classes, "voc07")
        if style == "clipart":
            yield "clipart_all", Benchmark((style,), ("JPEGImages",), classes, "voc07")
        else:
            yield f"{style}_extra", Benchmark((style,), _get_voc_list_paths("extra"), (), "voc07")


def _list_driving_benchmarks() -> Iterator[tuple[str, Benchmark]]:
    for split in ("train", "val", "test"):
        classes = () if split == "test" else cityscapes.CLASSES
        directories, foggy_paths = ("cityscapes", "foggy_cityscapes"), (f"leftImg8bit_foggy/{split}",)
        yield f"cityscapes_{split}", Benchmark(directories[:1], (f"leftImg8bit/{split}",), classes, "coco")
        yield f"foggy_cityscapes_{split}", Benchmark(directories, foggy_paths, classes, "coco", {"match": "*_0.02.png"})
        yield f"foggy_cityscapes_all_{split}", Benchmark(directories, foggy_paths, classes, "coco")
    split_paths = (*_get_voc_list_paths("trainval10k", "VOC2012/"), "VOC2012")
    yield "sim10k_train", Benchmark(("sim10k", "Sim10k"), split_paths, ("car",), "coco", {"split": "all"})
    directories = ("kitti", "KITTI")
    yield "kitti_train", Benchmark(directories, ("training/image_2",), _KITTI_CLASSES, "coco")
    yield "kitti_car_train", Benchmark(directories, ("training/image_2",), ("Car",), "coco", {"ignore": "Van"})
    yield "kitti_test", Benchmark(directories, ("testing/image_2",), (), "coco")
    subsets = {
        "": {},
        **{f"{name}_": {"timeofday": name} for name in ("daytime", "night")},
        "dawn_dusk_": {"timeofday": "dawn/dusk"},
        **{f"{name}_": {"weather": name} for name in ("clear", "overcast", "rainy", "snowy", "foggy")},
        "partly_cloudy_": {"weather": "partly cloudy"},
    }
    for split in ("train", "val"):
        split_paths = (f"labels/det_20/det_{split}.json", f"labels/bdd100k_labels_images_{split}.json")
        for subset, options in subsets.items():
            yield f"bdd100k_{subset}{split}", Benchmark(("bdd100k",), split_paths, _BDD_CLASSES, "coco", options)
    yield "bdd100k_test", Benchmark(("bdd100k",), ("images/100k/test",), (), "coco")


def _list_remote_sensing_benchmarks() -> Iterator[tuple[str, Benchmark]]:
    ship = ("ship",)
    split_paths: tuple[str, ...]
    # Toolkits disagree on the ten test scenes.
    for name, test_scenes in (("", {5, 6, 8, 10, 12, 22, 24, 29, 30, 31}), ("last10_", set(range(22, 32)))):
        for split, scenes in (("train", set(range(1, 32)) - test_scenes), ("test", test_scenes)):
            options = {"match": ",".join(f"SARShip-1.0-{scene}.tif*" for scene in sorted(scenes))}
            options["split"] = "all"  # the scene numbers define the split, regardless of directory names
            yield f"air_sarship_{name}{split}", Benchmark(("AIR-SARShip-1.0",), ("",), ship, None, options)
    for split, digits in (("train", "[!19]"), ("test", "[19]")):
        directories = ("SSDD", "Official-SSDD-OPEN")
        split_paths = ("JPEGImages", "BBox_SSDD/voc_style/JPEGImages", f"BBox_SSDD/coco_style/annotations/{split}.json")
        yield f"ssdd_{split}", Benchmark(directories, split_paths, ship, "coco", {"match": f"*{digits}.jpg"})
        split_paths = (f"annotations/{split}2017.json",)
        yield f"hrsid_{split}", Benchmark(("HRSID", "HRSID_JPG"), split_paths, ship, "coco")
    for split in ("train", "val", "trainval", "test"):
        yield f"hrsc2016_{split}", Benchmark(("HRSC2016",), (f"ImageSets/{split}.txt",), ship, "voc07")
    for split in ("train", "val", "test"):
        classes = () if split == "test" else _DOTA_CLASSES
        yield f"dota_{split}", Benchmark(("DOTA", "dota"), (f"{split}/images",), classes, "voc07")


# The prefix leaves names such as `kitti_train` free for users' registrations.
BENCHMARKS = {
    f"dgod_{name}": benchmark
    for list_benchmarks in (
        _list_weather_benchmarks,
        _list_voc_benchmarks,
        _list_driving_benchmarks,
        _list_remote_sensing_benchmarks,
    )
    for name, benchmark in list_benchmarks()
}
