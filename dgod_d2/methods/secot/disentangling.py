"""Style and content branches, and class prototypes (Zhang et al., CVPR 2025, sections 3.2 and 3.3)."""

from collections.abc import Sequence

import torch
from detectron2.config import CfgNode
from detectron2.engine import HookBase
from torch import Tensor, nn
from torch.nn import functional as F

from dgod_d2.errors import DGODError
from dgod_d2.methods.secot.config import check_secot_config
from dgod_d2.methods.secot.restyling import StyleEvolution
from dgod_d2.modeling.backbones.clip_backbone import get_clip_model_config
from dgod_d2.modeling.class_layouts import ClassLayout
from dgod_d2.modeling.components import COMPONENT_REGISTRY, Component, DetectorShapes, Step, get_component_classes
from dgod_d2.ops import masked_mean, valid_area


class Extractor(nn.Module):
    """Eq. 7: convolutions from `channels` back to `channels`, with a per-location LayerNorm between them."""

    def __init__(self, channels: int, width: int, kernels: Sequence[int]) -> None:
        super().__init__()
        widths = [channels, *[width] * (len(kernels) - 1), channels]
        convs = (nn.Conv2d(widths[i], widths[i + 1], size, padding=size // 2) for i, size in enumerate(kernels))
        self.convs = nn.ModuleList(convs)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in kernels[1:])
        self.has_spatial_kernel = [size > 1 for size in kernels]

    def forward(self, x: Tensor, valid: Tensor) -> Tensor:
        """Transform `x` [B, C, H, W]. `valid` [B, 1, H, W] is False on padding."""
        for index, conv in enumerate(self.convs):
            if index:
                x = self.norms[index - 1](x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2).relu()
            x = conv(x * valid if self.has_spatial_kernel[index] else x)  # padding equals the zero border
        return x


class PrototypeClustering(nn.Module):
    """Eq. 11-15: NetVLAD with one center per class, whose descriptor is fused into every location."""

    def __init__(self, channels: int, class_count: int) -> None:
        super().__init__()
        self.assign = nn.Linear(channels, class_count)
        self.centres = nn.Parameter(F.normalize(torch.randn(class_count, channels)))
        self.project = nn.Linear(class_count * channels, channels)
        self.fuse = nn.Linear(2 * channels, channels)
        self.class_layouts = {
            "assign": ClassLayout(),
            "centres": ClassLayout(),
            "project.weight": ClassLayout(block_size=channels, axis=1),
        }

    def forward(self, x: Tensor, valid: Tensor) -> Tensor:
        """Transform `x` [B, C, H, W]. `valid` [B, 1, H, W] is False on padding."""
        locations = x.permute(0, 2, 3, 1)
        unit = F.normalize(locations.flatten(1, 2), dim=2)
        weights = (self.assign(unit).softmax(2) * valid.flatten(1)[..., None]).transpose(1, 2)
        # The sum of weighted residuals, without materializing one residual per center and location.
        residuals = weights @ unit - weights.sum(2, keepdim=True) * self.centres
        descriptor = self.project(F.normalize(F.normalize(residuals, dim=2).flatten(1)))
        # A 1x1 convolution over the concatenation, in two halves since the descriptor is constant over locations.
        location_weight, descriptor_weight = self.fuse.weight.chunk(2, 1)
        fused = (
            F.linear(locations, location_weight)
            + F.linear(descriptor, descriptor_weight, self.fuse.bias)[:, None, None]
        )
        return fused.permute(0, 3, 1, 2)


def compute_channel_cosine(first: Tensor, second: Tensor) -> Tensor:
    """The cosine [B, 1, H, W] of two maps [B, C, H, W], without `F.cosine_similarity`'s two normalized copies."""
    dot, *squares = ((a * b).sum(1, True).float() for a, b in ((first, second), (first, first), (second, second)))
    return dot * (squares[0] * squares[1] + 1e-12).rsqrt()


def compute_disentangling_loss(
    source: Tensor, positive: Tensor, negative: Tensor, valid: Tensor, temperature: float
) -> Tensor:
    """L_d, eq. 8, on maps [B, C, H, W], with the cosine at each `valid` [B, 1, H, W] location."""
    margin = compute_channel_cosine(source, negative) - compute_channel_cosine(source, positive)
    return masked_mean(F.softplus(margin / temperature), valid)


def compute_style_loss(style: Tensor, text: Tensor, projection: nn.Module, valid: Tensor) -> Tensor:
    """L_sc, eq. 9. `projection` maps the pooled `style` [B, C, H, W] to the dimension of `text` [D]."""
    return (1 - F.cosine_similarity(projection(masked_mean(style, valid, (2, 3))).float(), text[None])).mean()


def compute_content_loss(prototypes: Tensor, content: Tensor, valid: Tensor, distance: str) -> Tensor:
    """L_gc, eq. 10, between two maps [B, C, H, W]. `distance` is "cosine" or "mse"."""
    if distance == "mse":
        return masked_mean((prototypes - content).square().mean(1, keepdim=True).float(), valid)
    return masked_mean(1 - compute_channel_cosine(prototypes, content), valid)


@COMPONENT_REGISTRY.register()
class StyleContentModules(Component):
    """The branches, the prototypes or both. A zero-initialized convolution adds their output to the feature map."""

    fixed_shape = True
    start_key = "DGOD.SECOT.START"

    def __init__(self, cfg: CfgNode, shapes: DetectorShapes) -> None:
        super().__init__(cfg, shapes)
        check_secot_config(cfg)
        secot_cfg, sizes, shape = (
            cfg.DGOD.SECOT,
            cfg.DGOD.SECOT.EXTRACTORS,
            shapes.get_stage_shape(cfg.DGOD.SECOT.LAYER),
        )
        self.layer, self.options = secot_cfg.LAYER, dict(secot_cfg.LOSSES)
        channels, self.stride, class_count = shape.channels, shape.stride, cfg.MODEL.ROI_HEADS.NUM_CLASSES
        self.style = Extractor(channels, sizes.WIDTH, sizes.STYLE_KERNELS) if secot_cfg.DISENTANGLE else None
        self.content = Extractor(channels, sizes.WIDTH, sizes.CONTENT_KERNELS) if secot_cfg.DISENTANGLE else None
        has_text = secot_cfg.DISENTANGLE and secot_cfg.RESTYLE
        self.bridge = nn.Linear(channels, get_clip_model_config(cfg)["embed_dim"]) if has_text else None
        self.prototypes = PrototypeClustering(channels, class_count) if secot_cfg.PROTOTYPES else None
        self.merge = nn.Conv2d(channels * (1 + secot_cfg.DISENTANGLE), channels, 1, bias=False)
        nn.init.zeros_(self.merge.weight)
        if self.style:  # the style branch starts as the identity, since the bank was learned on the input map
            for parameter in self.style.convs[-1].parameters():
                nn.init.zeros_(parameter)

    @classmethod
    def enabled(cls, cfg: CfgNode) -> bool:
        """Whether DGOD.SECOT.DISENTANGLE or DGOD.SECOT.PROTOTYPES is set."""
        return cfg.DGOD.SECOT.DISENTANGLE or cfg.DGOD.SECOT.PROTOTYPES

    @classmethod
    def build_hooks(cls, cfg: CfgNode) -> list[HookBase]:
        """Check the component order. Only training needs the styles: a bundle has this component alone."""
        components = list(get_component_classes(cfg).values())
        if cfg.DGOD.SECOT.RESTYLE and StyleEvolution not in components[: components.index(cls)]:
            raise DGODError("Put StyleEvolution before StyleContentModules, or set DGOD.SECOT.RESTYLE false.")
        return []

    def transform_feature(self, name: str, feature: Tensor, step: Step) -> Tensor:
        """Add the modules' output to DGOD.SECOT.LAYER's `feature` [B, C, H, W], and their losses in training."""
        if name != self.layer:
            return feature
        valid = valid_area(step.batch.sizes, feature, self.stride)
        if self.style is None or self.content is None:
            assert self.prototypes is not None
            return feature + self.merge(self.prototypes(feature, valid))
        source = step.intermediates.get("unstyled", feature)
        style, content = source + self.style(source, valid), self.content(source, valid)
        enhanced = self.prototypes(content, valid) if self.prototypes else content
        if self.training:
            losses = self._compute_losses(source.detach(), style, content, enhanced, valid, step)
            step.losses |= {name: self.options["WEIGHT"] * loss for name, loss in losses.items()}
        if "restyle" in step.intermediates:
            style = step.intermediates["restyle"](style)
        # `feature` is restyled too; otherwise the backbone could avoid the styles by zeroing `merge`.
        return feature + self.merge(torch.cat([style, enhanced], 1))

    def _compute_losses(
        self, source: Tensor, style: Tensor, content: Tensor, enhanced: Tensor, valid: Tensor, step: Step
    ) -> dict[str, Tensor]:
        pair = (style, content) if self.options["POSITIVE"] == "style" else (content, style)
        losses = {"loss_disentangle": compute_disentangling_loss(source, *pair, valid, self.options["TEMPERATURE"])}
        if self.bridge:
            losses["loss_style"] = compute_style_loss(style, step.intermediates["source_text"], self.bridge, valid)
        if self.prototypes:
            losses["loss_content"] = compute_content_loss(enhanced, content, valid, self.options["CONTENT_DISTANCE"])
        return losses
