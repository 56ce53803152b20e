"""Optical-to-SAR progressive transfer (Shi et al., TGRS 2022): pixels, then features, then predictions."""

from detectron2.config import CfgNode
from detectron2.engine import HookBase
from detectron2.modeling import META_ARCH_REGISTRY, ROI_HEADS_REGISTRY

from dgod_d2.config import config_section
from dgod_d2.methods.progressive.cfar import GaussianCFAR
from dgod_d2.methods.progressive.transition import TransitionStage
from dgod_d2.modeling.components import COMPONENT_REGISTRY, Component, DetectorShapes, declare_component_condition
from dgod_d2.modeling.discriminators import FeatureAlignment
from dgod_d2.modeling.rcnn import DomainRCNN, DomainROIHeads

__all__ = ["GaussianCFAR", "ProgressiveRCNN", "RobustROIHeads"]


@config_section
def add_alignment_config(cfg: CfgNode) -> None:
    """The feature level of progressive transfer: adversarial alignment of one bottom-up stage."""
    alignment_cfg = cfg.DGOD.BLOCK_ALIGNMENT = CfgNode()
    alignment_cfg.ENABLED = True  # False removes BlockAlignment from ProgressiveRCNN
    alignment_cfg.FEATURE = ""  # the feature map to align; empty selects the last bottom-up stage
    alignment_cfg.REVERSAL = 0.1  # the gradient reversal scale between the features and the discriminator
    alignment_cfg.WEIGHT = 1.0  # the weight of the domain loss
    declare_component_condition("DGOD.BLOCK_ALIGNMENT", "BlockAlignment")


@COMPONENT_REGISTRY.register()
class PixelTransfer(Component):
    """The pixel level (section 3.1): the detector trains on source images translated by OSGAN."""

    fixed_shape = True

    @classmethod
    def enabled(cls, cfg: CfgNode) -> bool:
        """Whether OSGAN or composites are enabled."""
        return cfg.DGOD.OSGAN.ENABLED or cfg.DGOD.COMPOSITES.FRACTION > 0

    @classmethod
    def build_hooks(cls, cfg: CfgNode) -> list[HookBase]:
        """Build the hook that generates the transition domain."""
        return [TransitionStage(cfg)]


@COMPONENT_REGISTRY.register()
class BlockAlignment(FeatureAlignment):
    """The feature level (section 3.2). Shallow features of the two sensors differ too much to align."""

    def __init__(self, cfg: CfgNode, shapes: DetectorShapes) -> None:
        alignment_cfg = cfg.DGOD.BLOCK_ALIGNMENT
        feature = alignment_cfg.FEATURE or list(shapes.trunk)[-1]
        super().__init__(cfg, shapes, features=[feature], reversal=alignment_cfg.REVERSAL, weight=alignment_cfg.WEIGHT)

    @classmethod
    def enabled(cls, cfg: CfgNode) -> bool:
        """Return DGOD.BLOCK_ALIGNMENT.ENABLED."""
        return cfg.DGOD.BLOCK_ALIGNMENT.ENABLED


@META_ARCH_REGISTRY.register()
class ProgressiveRCNN(DomainRCNN):
    """Faster R-CNN with all three levels."""

    preset = (PixelTransfer.__name__, BlockAlignment.__name__, "SelfTraining")


@ROI_HEADS_REGISTRY.register()
class RobustROIHeads(DomainROIHeads):
    """The prediction level (section 3.3): adds self-training rounds, with smoothing of their pseudo-labels."""

    preset = ("SelfTraining",)
