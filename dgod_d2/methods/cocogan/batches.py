"""CoCoGAN's training data. The relevant task's images are rendered only in the source domain."""

from collections.abc import Iterator

import torch
from detectron2.config import CfgNode
from detectron2.utils import comm
from torch import Tensor

from dgod_d2.config import require_positive
from dgod_d2.data.class_names import match_classes
from dgod_d2.data.loading.seeding import derive_seed
from dgod_d2.errors import DGODError
from dgod_d2.methods.cocogan.domains import render_domain
from dgod_d2.methods.cocogan.image_sets import has_splits, locate_image_set, read_image_set


def setup_image_sets(cfg: CfgNode) -> None:
    """Validate the dataset entries and set DGOD.DATA.CLASSES, as `setup_datasets` does for detectors."""
    datasets, gan_cfg = cfg.DATASETS, cfg.DGOD.COCOGAN
    if "colour" in (gan_cfg.SOURCE_DOMAIN, gan_cfg.TARGET_DOMAIN):
        locate_image_set(gan_cfg.PHOTOS)
    require_positive(cfg, "DGOD.COCOGAN", "WIDTH", "PAIRS", "CLASSIFIER_ITER")
    if datasets.TRAIN or not cfg.DGOD.DATA.CLASSES:
        _check_training_entries(cfg)
        if not cfg.DGOD.DATA.CLASSES:
            names = list(set(read_image_set(datasets.TRAIN[0], "train").labels) - {""})
            names.sort(key=lambda name: name.zfill(8) if name.isdecimal() else name)
            cfg.DGOD.DATA["CLASSES"] = tuple(names)
    for entry in datasets.TEST:
        get_class_indices(cfg, entry, read_image_set(entry, "test").labels)


def _check_training_entries(cfg: CfgNode) -> None:
    datasets = cfg.DATASETS
    if len(datasets.TRAIN) != 1:
        raise DGODError("CoCoGAN takes one entry in DATASETS.TRAIN: the task's labeled source images.")
    if len(datasets.UNLABELED) != (2 if cfg.DGOD.COCOGAN.TARGET_DOMAIN == "own" else 1):
        raise DGODError(
            "CoCoGAN takes the unrelated task in DATASETS.UNLABELED: one set to render in both domains or, with "
            "DGOD.COCOGAN.TARGET_DOMAIN own, its source images and its target images."
        )
    unrelated = {locate_image_set(entry).resolve() for entry in datasets.UNLABELED}
    for entry in (*datasets.TRAIN, *datasets.TEST):
        if locate_image_set(entry).resolve() in unrelated:
            raise DGODError(f"{entry} cannot also be the unrelated task: its target images would be trained on.")
    task = locate_image_set(datasets.TRAIN[0]).resolve()
    if task in (locate_image_set(entry).resolve() for entry in datasets.TEST) and not has_splits(datasets.TRAIN[0]):
        raise DGODError(f"{task} is in both DATASETS.TRAIN and DATASETS.TEST. Split it into train/ and test/.")


def get_class_indices(cfg: CfgNode, entry: str, labels: list[str]) -> Tensor:
    """Return the indices [N] in DGOD.DATA.CLASSES of the class names `labels` of the dataset `entry`."""
    classes = cfg.DGOD.DATA.CLASSES
    if "" in labels:
        raise DGODError(f"{entry} has images outside any class directory. Move each to a directory named by its class.")
    indices = match_classes(set(labels), classes, cfg.DGOD.DATA.ALIASES)
    if unknown := set(labels) - indices.keys():
        raise DGODError(f"{entry} has the classes {sorted(unknown)}, which are not among the model's {classes}.")
    return torch.tensor([indices[label] for label in labels])


class GanBatches:
    """
    An infinite loader. Each batch depends only on the seed and the iteration, and has one item per forward pass.

    The two domains of the unrelated task are sampled independently, so they need no pairing.
    """

    def __init__(self, cfg: CfgNode) -> None:
        gan_cfg, (task,), unrelated = cfg.DGOD.COCOGAN, cfg.DATASETS.TRAIN, cfg.DATASETS.UNLABELED
        self.seed, self.iteration = max(cfg.SEED, 0), 0
        self.batch_size, self.pass_count = cfg.SOLVER.IMS_PER_BATCH, cfg.DGOD.SOLVER.ACCUMULATE
        if self.batch_size % (divisor := 2 * comm.get_world_size() * self.pass_count):
            raise DGODError(f"SOLVER.IMS_PER_BATCH must be a multiple of {divisor}: 2 tasks per rank and pass.")
        labeled = read_image_set(task, "train")
        self.labels = get_class_indices(cfg, task, labeled.labels)
        images = {entry: read_image_set(entry, "train").images for entry in unrelated}
        streams = {
            "task_source": (labeled.images, gan_cfg.SOURCE_DOMAIN),
            "unrelated_source": (images[unrelated[0]], gan_cfg.SOURCE_DOMAIN),
            "unrelated_target": (images[unrelated[-1]], gan_cfg.TARGET_DOMAIN),
        }
        self.images = {
            name: render_domain(cfg, *stream, derive_seed(self.seed, index))
            for index, (name, stream) in enumerate(streams.items())
        }

    def seek(self, iteration: int) -> None:
        """Make the next batch that of `iteration`."""
        self.iteration = iteration

    def __iter__(self) -> Iterator[list[dict[str, Tensor]]]:
        while True:
            generator = torch.Generator().manual_seed(derive_seed(self.seed, self.iteration))
            shape = (comm.get_world_size(), self.pass_count, -1)
            batch = {}
            for name, images in self.images.items():
                indices = torch.randint(len(images), (self.batch_size // 2,), generator=generator)
                batch[name] = images[indices.view(shape)[comm.get_rank()]]
            self.iteration += 1
            yield [{name: images[index] for name, images in batch.items()} for index in range(self.pass_count)]
