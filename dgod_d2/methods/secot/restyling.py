"""Restyling in stage B: each labeled source image gets a style sampled from the bank."""

import math
from functools import partial

import torch
from detectron2.config import CfgNode
from detectron2.engine import HookBase
from torch import Tensor

from dgod_d2.errors import DGODError
from dgod_d2.methods.secot.bank import StyleBank
from dgod_d2.methods.secot.config import check_secot_config, get_style_layer
from dgod_d2.methods.secot.spaces import SPACES
from dgod_d2.methods.secot.stage import StyleStage
from dgod_d2.modeling.components import COMPONENT_REGISTRY, Component, DetectorShapes, Step
from dgod_d2.ops import valid_area


@COMPONENT_REGISTRY.register()
class StyleEvolution(Component):
    """Chain-of-thought style evolution (section 3.1). It has no weights, and does nothing at inference."""

    fixed_shape = True
    start_key = "DGOD.SECOT.START"
    styles: Tensor
    source_text: Tensor

    def __init__(self, cfg: CfgNode, shapes: DetectorShapes) -> None:
        super().__init__(cfg, shapes)
        check_secot_config(cfg)
        secot_cfg = cfg.DGOD.SECOT
        self.space, self.layer = SPACES[secot_cfg.STYLES.SPACE], get_style_layer(cfg)
        self.stride = shapes.get_stage_shape(self.layer).stride if self.layer else 1
        self.probability, self.strength = secot_cfg.RESTYLE_PROB, tuple(secot_cfg.STRENGTH)
        self.is_bgr = cfg.INPUT.FORMAT == "BGR"
        for name in ("styles", "source_text"):
            self.register_buffer(name, torch.empty(0), persistent=False)

    @classmethod
    def enabled(cls, cfg: CfgNode) -> bool:
        """Return DGOD.SECOT.RESTYLE."""
        return cfg.DGOD.SECOT.RESTYLE

    @classmethod
    def build_hooks(cls, cfg: CfgNode) -> list[HookBase]:
        """Build the hook that loads or learns the style bank."""
        return [StyleStage(cfg)]

    @property
    def transforms_features(self) -> bool:
        """False, since restyling happens only in training."""
        return False

    def set_bank(self, bank: StyleBank) -> None:
        """Copy the styles and the source text embedding of `bank` to this component's device."""
        self.styles, self.source_text = bank.styles.to(self.styles.device), bank.source_text.to(self.styles.device)

    def transform_images(self, images: Tensor, step: Step) -> Tensor:
        """Restyle randomly selected source `images` [B, 3, H, W], if styles transform pixels."""
        if not len(self.styles):
            raise DGODError("There is no style bank yet. Register `build_method_hooks(cfg)` with the trainer.")
        step.intermediates["source_text"] = self.source_text
        if self.layer:
            return images
        # Only the maximum number of restyled images is processed, which dominates the cost on a CPU.
        assert step.batch.targets is not None
        labeled_count = len(step.batch.targets.counts)
        count = math.ceil(self.probability * labeled_count)
        indices = torch.rand(labeled_count, device=images.device).topk(count).indices
        styles, strength = self._sample_styles(step.batch.is_target[indices], self.probability * labeled_count / count)
        originals = images[indices].flip(1) if self.is_bgr else images[indices]
        styled = self.space.apply(originals, valid_area(step.batch.sizes[indices], images), styles, strength)
        return images.index_copy(0, indices, styled.flip(1) if self.is_bgr else styled)

    def transform_feature(self, name: str, feature: Tensor, step: Step) -> Tensor:
        """In training, restyle DGOD.SECOT.LAYER's `feature` [B, C, H, W], if styles transform features."""
        if name != self.layer or not self.training:
            return feature
        styles, strength = self._sample_styles(step.batch.is_target, self.probability)
        valid = valid_area(step.batch.sizes, feature, self.stride)
        restyle = partial(self.space.apply, valid=valid, styles=styles, strength=strength)
        step.intermediates.update(unstyled=feature, restyle=restyle)
        return restyle(feature).relu()

    def _sample_styles(self, is_target: Tensor, probability: float) -> tuple[Tensor, Tensor]:
        """Sample styles [B, P] and strengths [B, 1]. The strength is 0 for target images."""
        styles = self.styles[torch.randint(len(self.styles), is_target.shape, device=is_target.device)]
        uniform, fraction = torch.rand(2, len(is_target), device=is_target.device)
        low, high = self.strength
        return styles, ((low + (high - low) * fraction) * (uniform < probability) * ~is_target)[:, None]
