"""Domain classifiers behind gradient reversal (Ganin and Lempitsky, ICML 2015), for the adversarial methods."""

from collections.abc import Sequence

import torch
from detectron2.config import CfgNode
from torch import Tensor, nn
from torch.nn import functional as F

from dgod_d2.modeling.components import Component, DetectorShapes, Step
from dgod_d2.ops import masked_mean, reverse_gradient, valid_area


def add_domain_loss(
    step: Step, name: str, logits: Tensor, valid: Tensor, weight: float, is_target: Tensor | None = None
) -> None:
    """
    Add a domain classifier's binary cross-entropy to `step.losses` and its accuracy to `step.metrics`.

    Both domains have equal weight regardless of their fraction of the batch, so chance accuracy is always 0.5. If one
    domain has no valid element, the loss is zero.

    Args:
        step: the forward pass.
        name: the suffix of `loss_domain_<name>` and `domain_accuracy/<name>`.
        logits: [B, ...], positive for the target domain.
        valid: a mask that broadcasts to `logits`.
        weight: the loss weight.
        is_target: [B], the domain labels; by default those of the images.
    """
    is_target = step.batch.is_target if is_target is None else is_target
    is_target = is_target.view(-1, *[1] * (logits.dim() - 1)).expand_as(logits)
    losses = F.binary_cross_entropy_with_logits(logits.float(), is_target.float(), reduction="none")

    def compute_balanced_mean(values: Tensor) -> Tensor:
        return (masked_mean(values, valid & is_target) + masked_mean(values, valid & ~is_target)) / 2

    has_both_domains = (valid & is_target).any() & (valid & ~is_target).any()
    while f"loss_domain_{name}" in step.losses:  # two methods may align the same features
        name += "_again"
    step.losses[f"loss_domain_{name}"] = weight * compute_balanced_mean(losses) * has_both_domains
    accuracy = compute_balanced_mean(((logits > 0) == is_target).float())
    step.metrics[f"domain_accuracy/{name}"] = torch.where(has_both_domains, accuracy, 0.5)


class PixelDiscriminator(nn.Module):
    """
    MS-DAYOLO's classifier for one scale: a 1x1 convolution, a norm, a leaky ReLU and a 1x1 convolution to one logit.

    Args:
        channels: the input channel count.
        reversal: the factor by which the reversed gradient is scaled.
        width: the hidden channel count; by default half of `channels`.
    """

    def __init__(self, channels: int, reversal: float, width: int | None = None) -> None:
        super().__init__()
        self.reversal, width = reversal, width or max(channels // 2, 2)
        # LayerNorm over each location's channels: batch statistics would mix the domains and count padding.
        self.layers = nn.Sequential(
            nn.Linear(channels, width), nn.LayerNorm(width), nn.LeakyReLU(0.1), nn.Linear(width, 1)
        )

    def forward(self, feature_map: Tensor) -> Tensor:
        """Return logits [B, 1, H, W] for `feature_map` [B, C, H, W]."""
        locations = reverse_gradient(feature_map, self.reversal).permute(0, 2, 3, 1)
        return self.layers(locations).permute(0, 3, 1, 2)


class InstanceDiscriminator(nn.Module):
    """DA-Faster's classifier for region features (Chen et al., CVPR 2018). Arguments are `PixelDiscriminator`'s."""

    def __init__(self, channels: int, reversal: float, width: int = 1024) -> None:
        super().__init__()
        self.reversal = reversal
        self.layers = nn.Sequential(
            nn.Linear(channels, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 1)
        )

    def forward(self, features: Tensor) -> Tensor:
        """Return logits [...] for `features` [..., D]."""
        return self.layers(reverse_gradient(features, self.reversal))[..., 0]


class FeatureAlignment(Component):
    """One `PixelDiscriminator(reversal, width)` on each of the maps `features`, each with loss weight `weight`."""

    fixed_shape = aligns_domains = True

    def __init__(
        self,
        cfg: CfgNode,
        shapes: DetectorShapes,
        *,
        features: Sequence[str],
        reversal: float,
        weight: float,
        width: int | None = None,
    ) -> None:
        super().__init__(cfg, shapes)
        self.target_features, self.weight = tuple(features), weight
        self.strides = {name: shapes.feature(name).stride for name in features}
        self.discriminators = nn.ModuleDict(
            {name: PixelDiscriminator(shapes.feature(name).channels, reversal, width) for name in features}
        )

    def add_losses(self, step: Step) -> None:
        """Add one domain loss per map, and the intermediate `image_domain_probability` [B]."""
        probabilities = []
        for name, discriminator in self.discriminators.items():
            logits = discriminator(step.features[name])
            valid = valid_area(step.batch.sizes, logits, self.strides[name])
            add_domain_loss(step, name, logits, valid, self.weight)
            probabilities.append(masked_mean(logits.float().sigmoid(), valid, (1, 2, 3)))
        step.intermediates["image_domain_probability"] = torch.stack(probabilities).mean(0)


class RegionAlignment(Component):
    """An `InstanceDiscriminator(reversal, width)` on every region, with loss weight `weight`."""

    fixed_shape = aligns_domains = uses_target_regions = True

    def __init__(
        self, cfg: CfgNode, shapes: DetectorShapes, *, reversal: float, weight: float, width: int = 1024
    ) -> None:
        super().__init__(cfg, shapes)
        self.weight = weight
        self.discriminator = InstanceDiscriminator(shapes.region_channels, reversal, width)

    def add_losses(self, step: Step) -> None:
        """Add the instance domain loss, and the intermediate `region_domain_logits` [B, R]."""
        assert step.regions is not None
        logits = step.intermediates["region_domain_logits"] = self.discriminator(step.regions.features)
        add_domain_loss(step, "instance", logits, step.regions.valid, self.weight)
