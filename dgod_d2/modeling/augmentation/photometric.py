"""Strong augmentation on the detector's device: color jitter, grayscale, blur and erasing."""

from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.engine import HookBase
from torch import Tensor, nn

from dgod_d2.config import config_section
from dgod_d2.modeling.components import COMPONENT_REGISTRY, Component, DetectorShapes, Step, declare_component_condition
from dgod_d2.modeling.interface import is_domain_detector
from dgod_d2.ops import masked_mean, valid_area
from dgod_d2.ops.blur import masked_blur
from dgod_d2.ops.color import compute_luma


@config_section
def add_strong_augmentation_config(cfg: CfgNode) -> None:
    """Photometric augmentation by the `StrongAugmentation` component. Each probability applies per image."""
    strong_cfg = cfg.DGOD.STRONG = CfgNode()
    strong_cfg.START = 0.0  # The fraction of SOLVER.MAX_ITER after which the augmentation starts.
    strong_cfg.JITTER = 0.4  # Brightness, contrast and saturation are each scaled by a factor within 1 +- JITTER.
    strong_cfg.JITTER_PROB = 0.8  # The probability of color jitter.
    strong_cfg.GREY_PROB = 0.2  # The probability of conversion to grayscale.
    strong_cfg.BLUR_PROB = 0.5  # The probability of Gaussian blur.
    strong_cfg.BLUR_MAX_SIGMA = 2.0  # The maximum standard deviation of the blur, in pixels.
    strong_cfg.ERASE_PROB = 0.5  # The probability that one rectangle is filled with the image's mean color.
    strong_cfg.ERASE_MAX_SIDE = 0.3  # The maximum height and width of that rectangle, as a fraction of the image's.
    declare_component_condition("DGOD.STRONG", "StrongAugmentation")


@COMPONENT_REGISTRY.register()
class StrongAugmentation(Component):
    """
    Color jitter, grayscale conversion, blur and erasing, sampled independently for each image.

    It applies to both domains, because a discriminator could otherwise identify the domain by the augmentation.
    """

    fixed_shape = supports_stock_detectors = True
    start_key = "DGOD.STRONG.START"

    def __init__(self, cfg: CfgNode, shapes: DetectorShapes) -> None:
        super().__init__(cfg, shapes)
        self.options, self.is_bgr = dict(cfg.DGOD.STRONG), cfg.INPUT.FORMAT == "BGR"

    @classmethod
    def build_hooks(cls, cfg: CfgNode) -> list[HookBase]:
        """Build the hook that augments the inputs of a detector that calls no components."""
        return [] if is_domain_detector(cfg) else [_InputAugmentationHook(cfg, cls(cfg, DetectorShapes({}, {}, 0)))]

    def transform_images(self, images: Tensor, step: Step) -> Tensor:
        """Augment the batch of `step`; see `augment_images`."""
        return self.augment_images(images, step.batch.sizes)

    def augment_images(self, images: Tensor, sizes: Tensor) -> Tensor:
        """Augment `images` [B, 3, H, W] in 0..255. Padding beyond `sizes` [B, 2] does not affect the result."""
        valid = valid_area(sizes, images)
        with torch.autocast(images.device.type, enabled=False):
            images = self._jitter_colors(images, valid)
            sigma = self.options["BLUR_MAX_SIGMA"] * _sample_uniform(images) * self._sample_mask(images, "BLUR_PROB")
            return self._erase_rectangles(masked_blur(images, valid, sigma), valid, sizes)

    def _jitter_colors(self, images: Tensor, valid: Tensor) -> Tensor:
        jitter_range = self.options["JITTER"] * self._sample_mask(images, "JITTER_PROB")
        brightness, contrast, saturation = (1 + jitter_range * (2 * _sample_uniform(images) - 1) for _ in range(3))
        gray = compute_luma(images, self.is_bgr)
        images = torch.lerp(gray, images, saturation * ~self._sample_mask(images, "GREY_PROB"))
        mean = masked_mean(gray, valid, (2, 3), keepdim=True)
        return (torch.lerp(mean, images, contrast) * brightness).clamp(0, 255)

    def _erase_rectangles(self, images: Tensor, valid: Tensor, sizes: Tensor) -> Tensor:
        erase_sizes = sizes * self.options["ERASE_MAX_SIDE"] * torch.rand_like(sizes)
        start = (sizes - erase_sizes) * torch.rand_like(sizes)
        grids = [torch.arange(length, device=images.device) for length in images.shape[2:]]
        edges = zip(grids, start.T[..., None], (start + erase_sizes).T[..., None], strict=True)
        rows, columns = ((grid >= low) & (grid < high) for grid, low, high in edges)
        erased = rows[:, None, :, None] & columns[:, None, None, :] & self._sample_mask(images, "ERASE_PROB")
        return torch.where(erased, masked_mean(images, valid, (2, 3), keepdim=True), images)

    def _sample_mask(self, images: Tensor, key: str) -> Tensor:
        return _sample_uniform(images) < self.options[key]


class _InputAugmentationHook(HookBase):
    """Applies `augmentation` to each `image` of the model's training inputs, from DGOD.STRONG.START."""

    def __init__(self, cfg: CfgNode, augmentation: StrongAugmentation) -> None:
        self.augmentation, self.device, self.start_fraction = augmentation, cfg.MODEL.DEVICE, cfg.DGOD.STRONG.START

    def before_train(self) -> None:
        self.trainer.model.register_forward_pre_hook(self._augment_inputs)

    def _augment_inputs(self, model: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        if not model.training or self.trainer.iter < round(self.start_fraction * self.trainer.max_iter):
            return arguments
        inputs, *other_arguments = arguments
        return [sample | {"image": self._augment_image(sample["image"])} for sample in inputs], *other_arguments

    def _augment_image(self, image: Tensor) -> Tensor:
        images = image.to(self.device, non_blocking=True)[None].float()
        return self.augmentation.augment_images(images, images.new_tensor([image.shape[1:]]))[0].round().to(image.dtype)


def _sample_uniform(images: Tensor) -> Tensor:
    return torch.rand(len(images), 1, 1, 1, device=images.device)
