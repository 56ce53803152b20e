"""Resolution of a dataset entry, a path or a registered name, to a cached `Dataset`."""

import difflib
import logging
import os
from dataclasses import dataclass
from typing import Any

from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.structures import BoxMode

from dgod_d2.data.dataset import Dataset, Sample
from dgod_d2.data.datasets.benchmarks import BENCHMARKS
from dgod_d2.data.datasets.garbage_collection import pause_garbage_collection
from dgod_d2.data.datasets.reading import read_dataset
from dgod_d2.data.datasets.registered import read_registered
from dgod_d2.data.datasets.validation import list_errors, raise_on_errors, summarize_problems
from dgod_d2.data.datasets.videos import add_video_frames, list_videos
from dgod_d2.data.entry import Entry
from dgod_d2.data.records import Record
from dgod_d2.errors import DGODError

logger = logging.getLogger(__name__)

_MANAGED_METADATA_KEYS = ("thing_classes", "json_file", "thing_dataset_id_to_contiguous_id", "evaluator_type")
# These do not affect prediction. `setup_datasets` refuses them before training or scoring.
TRAINING_ERRORS = ("several splits", "unread labels")
_CACHE_CAPACITY = 32
_cache: dict[tuple[str, bool], tuple[Dataset, Any]] = {}


@dataclass(frozen=True)
class CatalogLoader:
    """The function that this package registers in `DatasetCatalog`. `category_id` indexes `thing_classes`."""

    name: str
    labeled: bool = True

    def __call__(self) -> list[Record]:
        """Return the records of the dataset, or raise DGODError if it has fatal problems."""
        dataset = load_dataset(self.name, self.labeled)
        raise_on_errors(self.name, dataset)
        return convert_to_records(dataset, {name: index for index, name in enumerate(dataset.category_ids)} or None)


def get_canonical_name(entry: str | os.PathLike[str]) -> str:
    """Return a registered name unchanged, and a path as an absolute entry. Raises DGODError if it is neither."""
    text = os.fspath(entry) if isinstance(entry, os.PathLike) else str(entry)
    if text in DatasetCatalog and not (_has_catalog_loader(text) and os.path.isabs(text)):
        return text
    parsed = Entry.parse(text)
    if not text or not os.path.exists(parsed.path):
        close_matches = difflib.get_close_matches(text, [n for n in DatasetCatalog.list() if not os.path.isabs(n)], n=1)
        hint = f" Did you mean {close_matches[0]}?" if close_matches else ""
        raise DGODError(f"Dataset {text!r} is not a registered name, and {parsed.path} does not exist.{hint}")
    return str(parsed)


def read_dataset_uncached(name: str, labeled: bool = True, *, with_frames: bool = True) -> Dataset:
    """
    Read the dataset with the canonical `name`. Fatal problems are recorded, not raised.

    Args:
        with_frames: whether to add the sampled frames of its videos. They are never added to images with labels.
    """
    entry = _find_entry(name)
    with pause_garbage_collection():
        if not entry:
            return read_registered(name, labeled)
        videos, directories, has_images = list_videos(entry)
        dataset = read_dataset(entry, labeled) if has_images or not videos else Dataset("images", inputs=directories)
    if videos and with_frames and dataset.format == "images":
        add_video_frames(entry, videos, dataset)
    return dataset


def list_video_files(name: str) -> list[str]:
    """Return the videos of the dataset with the canonical `name`."""
    entry = _find_entry(name)
    return [video.file_name for video in list_videos(entry).videos] if entry else []


def load_dataset(name: str, labeled: bool = True) -> Dataset:
    """
    Return the dataset with the canonical `name`, cached until its files or its registration change. Raises DGODError
    for fatal problems, except those that do not affect prediction. All callers receive the same object.
    """
    source = _find_entry(name) or DatasetCatalog[name]
    for with_labels in dict.fromkeys([labeled, True]):
        dataset, state = _cache.get((name, with_labels), (None, None))
        if dataset is None or list_errors(dataset, TRAINING_ERRORS):
            continue
        # A JSON file lists its images separately from their labels, so the labeled dataset serves both uses.
        # Label Studio's does not: its labeled dataset omits the tasks without an annotation.
        lists_all_images = _is_json(source) and dataset.format != "label_studio"
        is_reusable = with_labels == labeled or dataset.format in ("images", "registered") or lists_all_images
        if is_reusable and state == _get_source_state(name, source, dataset):
            return dataset
    dataset = read_dataset_uncached(name, labeled)
    raise_on_errors(name, dataset, TRAINING_ERRORS)
    if warnings := [problem for problem in dataset.problems if not problem.fatal]:
        logger.warning("Dataset %s is usable, but has:\n%s", name, summarize_problems(warnings, max_examples=1))
    _cache[name, labeled] = dataset, _get_source_state(name, source, dataset)
    if len(_cache) > _CACHE_CAPACITY:
        del _cache[next(iter(_cache))]
    return dataset


def convert_to_records(dataset: Dataset, indices: dict[str, int] | None) -> list[Record]:
    """
    Return a new record for each sample of `dataset`.

    Args:
        indices: the `category_id` of each class name to include, or None for records without annotations. An ignore
            region is repeated for every class.
    """
    if indices is None:
        return [_get_image_fields(sample) for sample in dataset.samples]
    indices_by_name: dict[str | None, list[int]] = {name: [index] for name, index in indices.items()}
    indices_by_name[None] = sorted(set(indices.values()))
    mode = BoxMode.XYXY_ABS
    with pause_garbage_collection():
        return [
            {
                **(sample.extras or {}),
                **_get_image_fields(sample),
                "annotations": [
                    {"bbox": [*xyxy], "bbox_mode": mode, "category_id": index, "iscrowd": int(crowd), **(extras or {})}
                    for name, xyxy, crowd, extras in sample.boxes
                    for index in indices_by_name.get(name, ())
                ],
            }
            for sample in dataset.samples
        ]


def register_dataset(name: str, labeled: bool) -> None:
    """Register the path `name` for Detectron2's loaders, replacing the registration of an earlier config."""
    if _is_stock_voc(name):
        metadata = MetadataCatalog.get(name)
        metadata.ap_definition = metadata.get("ap_definition") or ("voc07" if metadata.year == 2007 else "voc12")
    if name in BENCHMARKS or (name in DatasetCatalog and not _has_catalog_loader(name)):
        return
    dataset = load_dataset(name, labeled)
    DatasetCatalog.pop(name, None)
    DatasetCatalog.register(name, CatalogLoader(name, labeled))
    metadata_fields: dict[str, Any] = {"thing_classes": list(dataset.category_ids)}
    if dataset.format == "coco" and dataset.category_ids and name.endswith(".json"):
        ids = {category_id: index for index, category_id in enumerate(dataset.category_ids.values())}
        metadata_fields |= {"json_file": name, "thing_dataset_id_to_contiguous_id": ids, "evaluator_type": "coco"}
    # Metadata rejects a changed value, so it is recreated with the keys that the user set.
    previous_fields = MetadataCatalog.pop(name).as_dict() if name in MetadataCatalog else {}
    user_fields = {key: value for key, value in previous_fields.items() if key not in _MANAGED_METADATA_KEYS}
    MetadataCatalog.get(name).set(**user_fields, **metadata_fields)


def _register_benchmarks() -> None:
    """Accesses no file: a benchmark is located when it is first read."""
    for name, benchmark in BENCHMARKS.items():
        if name not in DatasetCatalog:
            DatasetCatalog.register(name, CatalogLoader(name))
            MetadataCatalog.get(name).set(thing_classes=list(benchmark.classes), ap_definition=benchmark.ap_definition)


def _find_entry(name: str) -> Entry | None:
    """Return None for a dataset that only its registered function can read."""
    if _is_stock_voc(name):
        # Detectron2's reader loses the difficult flags, and its 2021 release fails on current NumPy.
        metadata = MetadataCatalog.get(name)
        path = os.path.abspath(os.path.join(metadata.dirname, "ImageSets", "Main", f"{metadata.split}.txt"))
        if not os.path.exists(path):
            raise DGODError(f"Dataset {name} is expected at {path}, which does not exist.")
        return Entry(path, {"classes": ",".join(metadata.thing_classes)})
    if name in DatasetCatalog and not _has_catalog_loader(name):
        return None
    return BENCHMARKS[name].find_entry(name) if name in BENCHMARKS else Entry.parse(name)


def _has_catalog_loader(name: str) -> bool:
    return isinstance(DatasetCatalog[name], CatalogLoader)


def _is_stock_voc(name: str) -> bool:
    return getattr(DatasetCatalog.data.get(name), "__module__", None) == "detectron2.data.datasets.pascal_voc"


def _is_json(source: Any) -> bool:
    return isinstance(source, Entry) and source.path.lower().endswith(".json")


def _get_source_state(name: str, source: Any, dataset: Dataset) -> Any:
    """Return a value that changes whenever reading the dataset again could give a different result."""
    if not isinstance(source, Entry):
        return source, list(MetadataCatalog.get(name).get("thing_classes") or ())
    try:
        return source, hash(tuple((s.st_ino, s.st_size, s.st_ctime_ns) for s in map(os.stat, dataset.inputs)))
    except OSError:
        return object()


def _get_image_fields(sample: Sample) -> Record:
    height, width = sample.size or (0, 0)  # a sample without a size is an error, raised before this
    return {"file_name": sample.file_name, "image_id": sample.image_id, "height": height, "width": width}


_register_benchmarks()
