"""The datasets of a config: their registration, the model's classes, and records indexed by those classes."""

import logging
from collections import Counter

from detectron2.config import CfgNode

from dgod_d2.config import config_section, declare_always_in_effect
from dgod_d2.data.class_names import DEFAULT_ALIASES, match_classes, merge_classes, normalize_class_name
from dgod_d2.data.dataset import Dataset
from dgod_d2.data.datasets import registry
from dgod_d2.data.datasets.validation import check_images, raise_on_errors
from dgod_d2.data.records import Record
from dgod_d2.errors import DGODError

logger = logging.getLogger(__name__)


@config_section
def add_dataset_config(cfg: CfgNode) -> None:
    """The model's classes, how the class names of datasets are matched to them, and labeled target data."""
    cfg.DGOD.DATA = CfgNode()
    # The model's class names, in order. If empty, they are those of the training datasets, in their order.
    cfg.DGOD.DATA.CLASSES = ()
    # Pairs of names of the same class, applied to a dataset's class name that matches no model class directly.
    cfg.DGOD.DATA.ALIASES = DEFAULT_ALIASES
    # Labeled datasets of the target domain (paths or registered names), trained on in addition to DATASETS.TRAIN.
    cfg.DGOD.DATA.LABELED_TARGET = ()


declare_always_in_effect("DGOD.DATA")  # prediction and export read it from the stored config


def setup_datasets(cfg: CfgNode) -> None:
    """
    Register the dataset paths of `cfg` under their absolute names, set `DGOD.DATA.CLASSES` and the heads'
    `NUM_CLASSES`, and run the inexpensive checks. Modifies `cfg` in place, even if it is frozen. Idempotent.
    """
    data_cfg, datasets_cfg = cfg.DGOD.DATA, cfg.DATASETS
    for key in ("TRAIN", "TEST", "UNLABELED", "LABELED_TARGET"):
        section_cfg = data_cfg if key == "LABELED_TARGET" else datasets_cfg
        entries = [section_cfg[key]] if isinstance(section_cfg[key], str) else section_cfg[key]
        section_cfg[key] = tuple(map(registry.get_canonical_name, entries))  # a frozen config allows item assignment
    training_names = (*datasets_cfg.TRAIN, *data_cfg.LABELED_TARGET)
    labeled = {name: _load_labeled_dataset(name) for name in (*training_names, *datasets_cfg.TEST)}
    unlabeled = {name: registry.load_dataset(name, labeled=False) for name in datasets_cfg.UNLABELED}
    for name, dataset in (*labeled.items(), *unlabeled.items()):
        check_images(dataset)
        raise_on_errors(name, dataset)
        registry.register_dataset(name, labeled=name in labeled)

    classes = tuple(map(str, data_cfg.CLASSES))
    classes = classes or merge_classes((labeled[name].category_ids for name in training_names), data_cfg.ALIASES)
    if len(merge_classes([classes], ())) < len(classes):
        raise DGODError(f"DGOD.DATA.CLASSES contains a class twice: {classes}.")
    key_counts = Counter(map(normalize_class_name, classes))
    if not data_cfg.CLASSES and (variants := [name for name in classes if key_counts[normalize_class_name(name)] > 1]):
        logger.warning(
            "The classes %s differ only in case or separators, and are trained as distinct classes. To merge "
            "them, list one spelling in DGOD.DATA.CLASSES and pair the others with it in DGOD.DATA.ALIASES.",
            variants,
        )
    data_cfg["CLASSES"] = classes
    for name, dataset in labeled.items():
        _match_model_classes(cfg, name, dataset)
    if classes:
        cfg.MODEL.ROI_HEADS["NUM_CLASSES"] = cfg.MODEL.RETINANET["NUM_CLASSES"] = len(classes)


def labelled_records(cfg: CfgNode, entry: str) -> list[Record]:
    """Return a record for each image of the dataset `entry`, with `category_id` indexing `DGOD.DATA.CLASSES`."""
    name = registry.get_canonical_name(entry)
    dataset = _load_labeled_dataset(name)
    indices = _match_model_classes(cfg, name, dataset)
    excluded_counts = dataset.excluded_box_counts.copy()
    if len(indices) < len(dataset.category_ids):
        boxes = (box for sample in dataset.samples for box in sample.boxes)
        excluded_counts += Counter(box.name for box in boxes if box.name and box.name not in indices)
    if excluded_counts:
        summary = ", ".join(f"{class_name} {count:,}" for class_name, count in excluded_counts.most_common())
        logger.warning("%s: excluded %d boxes of other classes (%s).", name, excluded_counts.total(), summary)
    return registry.convert_to_records(dataset, indices)


def load_unlabeled_records(cfg: CfgNode, entry: str) -> list[Record]:
    """Return records without annotations. Labels affect neither the selection of images nor their order."""
    return registry.convert_to_records(registry.load_dataset(registry.get_canonical_name(entry), labeled=False), None)


def get_dataset_category_ids(cfg: CfgNode, entry: str) -> dict[int, int | str]:
    """Map each model class index to its category id in the dataset `entry`. Empty for a dataset without labels."""
    return match_category_ids(cfg, registry.load_dataset(registry.get_canonical_name(entry)).category_ids)


def match_category_ids(cfg: CfgNode, category_ids: dict[str, int | str]) -> dict[int, int | str]:
    """Map each model class index to the id of the matching class name in `category_ids`."""
    classes = cfg.DGOD.DATA.CLASSES
    # Where several dataset classes map to one model class, the id of the closest spelling takes precedence.
    matches = match_classes(category_ids, classes, cfg.DGOD.DATA.ALIASES)

    def compute_rank(match: tuple[str, int]) -> tuple[int, bool, bool]:
        name, index = match
        return index, name == classes[index], normalize_class_name(name) == normalize_class_name(classes[index])

    return {index: category_ids[name] for name, index in sorted(matches.items(), key=compute_rank)}


def _load_labeled_dataset(name: str) -> Dataset:
    dataset = registry.load_dataset(name)
    if not dataset.category_ids:
        raise DGODError(
            f"Dataset {name} has no labels. Specify its annotation file, or its label directory as "
            "PATH?labels=DIRECTORY. Images without labels and videos belong in DATASETS.UNLABELED."
        )
    return dataset


def _match_model_classes(cfg: CfgNode, name: str, dataset: Dataset) -> dict[str, int]:
    """Map the class names of `dataset` to model class indices. Raises DGODError if none matches."""
    classes = cfg.DGOD.DATA.CLASSES
    if not classes:
        raise DGODError(
            f"There are no classes to match {name} with. Set DGOD.DATA.CLASSES, or call setup_datasets(cfg) "
            "to derive them from DATASETS.TRAIN."
        )
    indices = match_classes(dataset.category_ids, classes, cfg.DGOD.DATA.ALIASES)
    if not indices:
        raise DGODError(
            f"Dataset {name} has no class in common with the model. It has {', '.join(dataset.category_ids)}; the "
            f"model has {', '.join(classes)}. Pair equivalent names in DGOD.DATA.ALIASES."
        )
    return indices


def is_source_entry(cfg: CfgNode, entry: str) -> bool:
    """Whether the dataset `entry` is read with DGOD.SCENES.SOURCE instead of TARGET."""
    return registry.get_canonical_name(entry) in (
        *cfg.DATASETS.TRAIN,
        *map(registry.get_canonical_name, cfg.DGOD.SCENES.SOURCE_TESTS),
    )
