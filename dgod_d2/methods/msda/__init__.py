"""Multiscale adversarial alignment (MS-DAYOLO: Hnewa and Radha, ICIP 2021), with DA-Faster's options."""

from detectron2.config import CfgNode
from detectron2.modeling import META_ARCH_REGISTRY, ROI_HEADS_REGISTRY

from dgod_d2.config import config_section
from dgod_d2.errors import DGODError
from dgod_d2.modeling.components import (
    COMPONENT_REGISTRY,
    Component,
    DetectorShapes,
    Step,
    declare_component_condition,
    get_component_classes,
)
from dgod_d2.modeling.dense import DomainYOLO
from dgod_d2.modeling.discriminators import FeatureAlignment, RegionAlignment
from dgod_d2.modeling.rcnn import DomainRCNN, DomainROIHeads
from dgod_d2.ops import masked_mean


@config_section
def add_msda_config(cfg: CfgNode) -> None:
    """Multiscale adversarial feature alignment, with DA-Faster's optional instance-level losses."""
    cfg.DGOD.MSDA = CfgNode()
    cfg.DGOD.MSDA.FEATURES = ()  # bottom-up stages or pyramid levels to align; empty selects the 3 deepest stages
    cfg.DGOD.MSDA.START = 0.0  # the fraction of SOLVER.MAX_ITER that trains on source images only
    cfg.DGOD.MSDA.REVERSAL = 0.1  # the gradient reversal scale between the features and each discriminator
    cfg.DGOD.MSDA.WEIGHT = 1.0  # the weight of the image-level domain loss at each scale
    cfg.DGOD.MSDA.INSTANCE_WEIGHT = 1.0  # the weight of the instance-level domain loss of MSDAROIHeads; 0 disables it
    cfg.DGOD.MSDA.CONSISTENCY_WEIGHT = 0.1  # the weight of the image-instance consistency loss; 0 disables it
    declare_component_condition("DGOD.MSDA", "MultiscaleAlignment", "InstanceAlignment")
    for name in ("INSTANCE_WEIGHT", "CONSISTENCY_WEIGHT"):
        declare_component_condition(f"DGOD.MSDA.{name}", "InstanceAlignment")


class _MSDAComponent(Component):
    start_key = "DGOD.MSDA.START"


@COMPONENT_REGISTRY.register()
class MultiscaleAlignment(FeatureAlignment, _MSDAComponent):
    """MS-DAYOLO's domain adaptive network: mean cross-entropy at each scale, summed over scales."""

    def __init__(self, cfg: CfgNode, shapes: DetectorShapes) -> None:
        msda_cfg = cfg.DGOD.MSDA
        features = msda_cfg.FEATURES or list(shapes.trunk)[-3:]
        super().__init__(cfg, shapes, features=features, reversal=msda_cfg.REVERSAL, weight=msda_cfg.WEIGHT)


@COMPONENT_REGISTRY.register()
class InstanceAlignment(RegionAlignment, _MSDAComponent):
    """DA-Faster's instance-level loss and consistency regularizer (Chen et al., CVPR 2018)."""

    def __init__(self, cfg: CfgNode, shapes: DetectorShapes) -> None:
        super().__init__(cfg, shapes, reversal=cfg.DGOD.MSDA.REVERSAL, weight=cfg.DGOD.MSDA.INSTANCE_WEIGHT)
        self.consistency_weight = cfg.DGOD.MSDA.CONSISTENCY_WEIGHT
        components = list(get_component_classes(cfg).values())
        earlier = components[: components.index(type(self))]
        if self.consistency_weight and not any(issubclass(component, FeatureAlignment) for component in earlier):
            raise DGODError(
                "The consistency loss needs an image-level discriminator before InstanceAlignment. "
                "Use MSDARCNN, or set DGOD.MSDA.CONSISTENCY_WEIGHT 0."
            )

    @classmethod
    def enabled(cls, cfg: CfgNode) -> bool:
        """Whether either loss has a nonzero weight."""
        return bool(cfg.DGOD.MSDA.INSTANCE_WEIGHT or cfg.DGOD.MSDA.CONSISTENCY_WEIGHT)

    def add_losses(self, step: Step) -> None:
        """Add the instance-level domain loss, and the squared difference from the image-level domain probability."""
        assert step.regions is not None
        super().add_losses(step)
        probability = step.intermediates.get("image_domain_probability")  # its component may start later
        if self.consistency_weight and probability is not None:
            difference = step.intermediates["region_domain_logits"].float().sigmoid() - probability[:, None]
            step.losses["loss_consistency"] = self.consistency_weight * masked_mean(difference**2, step.regions.valid)


@META_ARCH_REGISTRY.register()
class MSDARCNN(DomainRCNN):
    """Faster R-CNN with a domain classifier at three scales."""

    preset = ("MultiscaleAlignment",)


@META_ARCH_REGISTRY.register()
class MSDAYOLO(DomainYOLO):
    """The paper's detector. Both domains pass through the bottom-up network, and only the source through the neck."""

    preset = (*DomainYOLO.preset, "MultiscaleAlignment")


@ROI_HEADS_REGISTRY.register()
class MSDAROIHeads(DomainROIHeads):
    """Adds a domain classifier on region features, kept consistent with the image-level ones."""

    preset = ("InstanceAlignment",)
