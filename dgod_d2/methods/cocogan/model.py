"""The CoCoGAN meta-architecture (Wang and Jiang, ICCV 2019)."""

from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.engine import HookBase
from detectron2.modeling import META_ARCH_REGISTRY
from torch import Tensor, nn
from torch.nn import functional as F

from dgod_d2.config import config_section, scales_with_ranks, step_count
from dgod_d2.engine.gan_training import GANModel
from dgod_d2.errors import DGODError
from dgod_d2.methods.cocogan.batches import GanBatches, setup_image_sets
from dgod_d2.methods.cocogan.classifiers import predict_probabilities
from dgod_d2.methods.cocogan.domains import get_channel_count
from dgod_d2.methods.cocogan.evaluator import evaluate_classifiers
from dgod_d2.methods.cocogan.fingerprint import compute_image_set_fingerprint
from dgod_d2.methods.cocogan.hooks import ClassifierFittingHook, PairPreviewHook
from dgod_d2.methods.cocogan.networks import (
    CoupledDiscriminators,
    CoupledGenerators,
    LeNet,
    Restyler,
    make_task_labels,
    to_unit_range,
)
from dgod_d2.modeling.acceleration import get_memory_format, uses_bf16
from dgod_d2.modeling.interface import declare_architecture_condition
from dgod_d2.ops import reverse_gradient


@config_section
def add_cocogan_config(cfg: CfgNode) -> None:
    """CoCoGAN, which trains a target-domain classifier without target images of its task."""
    gan_cfg = cfg.DGOD.COCOGAN = CfgNode()
    gan_cfg.SOURCE_DOMAIN = "grey"  # "grey", "colour", "edge", "negative", or "own" for unchanged images
    gan_cfg.TARGET_DOMAIN = "negative"  # the domain to classify in, from the same choices as SOURCE_DOMAIN
    gan_cfg.PHOTOS = "bsds500"  # the directory of background photos for the "colour" domain
    gan_cfg.WIDTH = 128  # the channel count of the generators' last shared layer
    # Generate the target image from the source image. The last shared layer has enough channels for the two to diverge
    # on the task without target images. Real source images are then also translated to train the classifier.
    gan_cfg.TARGET_FROM_SOURCE = False
    gan_cfg.SPECTRAL_NORM = False  # spectral normalization in the discriminators, which allows a higher learning rate
    gan_cfg.ALIGNMENT = 0.1  # the gradient reversal scale of the task classifiers; 0 disables feature alignment
    gan_cfg.PAIRS = 20000  # the number of generated image pairs that the target classifier trains on
    gan_cfg.CLASSIFIER_ITER = 1000  # the number of training iterations of each classifier
    gan_cfg.SHEET_PERIOD = 500  # iterations between previews of generated pairs; 0 writes only the final one
    scales_with_ranks("DGOD.COCOGAN", SHEET_PERIOD=step_count)  # classifiers are fitted on one rank
    declare_architecture_condition("DGOD.COCOGAN", "CoCoGAN")


@META_ARCH_REGISTRY.register()
class CoCoGAN(GANModel):
    """
    A task-conditioned coupled GAN in training, and the classifiers trained on its samples in inference.

    Args:
        generators: the source and target generators.
        discriminators: the source and target discriminators.
        class_count: the number of classes of the relevant task.
        alignment: the gradient reversal scale of the task classifiers.
        bf16: whether to train under bfloat16 autocast.
        layout: the memory format of the weights.
    """

    generators: CoupledGenerators
    discriminators: CoupledDiscriminators

    is_detector = False

    setup_datasets = staticmethod(setup_image_sets)
    build_train_loader = staticmethod(GanBatches)
    compute_fingerprint = staticmethod(compute_image_set_fingerprint)
    evaluate = staticmethod(evaluate_classifiers)

    @staticmethod
    def build_optimizer(cfg: CfgNode, model: "CoCoGAN") -> torch.optim.Optimizer:
        """Build Adam over the generators and the discriminators."""
        return model.create_optimizer(cfg.SOLVER.BASE_LR, cfg.SOLVER.WEIGHT_DECAY)

    @staticmethod
    def build_hooks(cfg: CfgNode) -> list[HookBase]:
        """Build the hooks that write previews and train the classifiers."""
        return [PairPreviewHook(cfg), ClassifierFittingHook(cfg)]

    @configurable
    def __init__(
        self,
        *,
        generators: CoupledGenerators,
        discriminators: CoupledDiscriminators,
        class_count: int,
        alignment: float,
        bf16: bool = False,
        layout: torch.memory_format = torch.contiguous_format,
    ) -> None:
        super().__init__()
        self.generators, self.discriminators = generators, discriminators
        # A Restyler also translates real source images. "generated_only" then keeps the paper's protocol.
        names = ["source", "target", *["generated_only"] * isinstance(generators.target_head, Restyler)]
        self.classifiers = nn.ModuleDict({name: LeNet(class_count) for name in names}).requires_grad_(False)
        self.register_buffer("fitted", torch.tensor(False))
        self.alignment, self.bf16 = alignment, bf16
        self.metrics: dict[str, Tensor] = {}
        self.to(memory_format=layout)

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        """Return the constructor arguments for `cfg`."""
        gan_cfg = cfg.DGOD.COCOGAN
        counts = {name: get_channel_count(gan_cfg[f"{name.upper()}_DOMAIN"]) for name in ("source", "target")}
        return {
            "generators": CoupledGenerators(counts, gan_cfg.WIDTH, gan_cfg.TARGET_FROM_SOURCE),
            "discriminators": CoupledDiscriminators(counts, gan_cfg.ALIGNMENT > 0, gan_cfg.SPECTRAL_NORM),
            "class_count": len(cfg.DGOD.DATA.CLASSES),
            "alignment": gan_cfg.ALIGNMENT,
            "bf16": uses_bf16(cfg),
            "layout": get_memory_format(cfg),
        }

    def forward(self, inputs: list[dict[str, Any]]) -> Any:
        """Return the losses in training, and otherwise each uint8 image's class probabilities [K] by classifier."""
        if self.training:
            return super().forward(inputs)
        scores = self.classify(torch.stack([sample["image"] for sample in inputs]))
        return [{name: rows[index] for name, rows in scores.items()} for index in range(len(inputs))]

    def classify(self, images: Tensor) -> dict[str, Tensor]:
        """Return class probabilities [N, K] by classifier name for uint8 `images` [N, C, 28, 28]."""
        if not self.fitted:
            raise DGODError("This checkpoint is from before the classifiers were fitted. Finish the run with --resume.")
        return {name: predict_probabilities(classifier, images) for name, classifier in self.classifiers.items()}

    def pack_inputs(self, inputs: list[dict[str, Any]]) -> dict[str, Tensor]:
        """Return the single item of `inputs`, which `GanBatches` has already stacked."""
        (batch,) = inputs
        return batch

    def compute_generator_losses(self, batch: dict[str, Tensor]) -> tuple[dict[str, Tensor], Any]:
        """
        Return the non-saturating generator losses, and the detached inputs of `compute_discriminator_losses`.

        Every batch holds the unrelated task and then the relevant task. The relevant task has no real target images, so
        its generated ones get no adversarial loss: the discriminator would only learn to reject the task label.
        """
        real = {name: to_unit_range(images, self.device) for name, images in batch.items()}
        task_size = len(real["task_source"])
        tasks = make_task_labels(task_size, self.device)
        fake = self.generators(task_size)
        features = self.discriminators.extract_features(fake | {"target": fake["target"][:task_size]})
        losses = {
            f"loss_fool_{name}": F.softplus(-self.discriminators.compute_real_logits(rows, tasks[: len(rows)])).mean()
            for name, rows in features.items()
        }
        fake_target = fake["target"][: None if self.alignment else task_size].detach()
        discriminator_inputs = {
            "source": torch.cat([real["unrelated_source"], real["task_source"], fake["source"].detach()]),
            "target": torch.cat([real["unrelated_target"], fake_target]),
        }
        return losses, (discriminator_inputs, tasks)

    def compute_discriminator_losses(self, images: Any) -> dict[str, Tensor]:
        """Return the adversarial and task classification losses for the second result of `compute_generator_losses`."""
        discriminator_inputs, tasks = images
        features, losses, metrics = self.discriminators.extract_features(discriminator_inputs), {}, {}
        task_size, compute_logits = len(tasks) // 2, self.discriminators.compute_real_logits
        for name, count in (("source", 2 * task_size), ("target", task_size)):
            real, fake = (compute_logits(rows, tasks[:count]) for rows in features[name].split(count)[:2])
            losses[f"loss_judge_{name}"] = F.softplus(-real).mean() + F.softplus(fake).mean()
        # Representation alignment: on real images in the source domain, and on generated ones in the target.
        aligned = {"source": features["source"][: 2 * task_size], "target": features["target"][task_size:]}
        for name, classifier in self.discriminators.task_classifiers.items():
            logits = classifier(reverse_gradient(aligned[name], self.alignment)).float()[:, 0]
            losses[f"loss_task_{name}"] = F.binary_cross_entropy_with_logits(logits, tasks.float())
            metrics[f"task_accuracy/{name}"] = ((logits > 0) == tasks).float().mean()
        # A CUDA graph replay skips this assignment but updates the captured tensors in place. That is correct
        # only because the batch shape is constant, so one graph exists.
        self.metrics = metrics
        return losses
