"""CSDA's losses (Gao et al., ICCV 2023), as training-only components for Faster R-CNN and FCOS."""

from typing import Any

from detectron2.config import CfgNode
from torch import Tensor, nn
from torch.nn import functional as F

from dgod_d2.config import config_section, require_positive, require_range
from dgod_d2.errors import DGODError
from dgod_d2.methods.csda.enhancement import ScaleAttention
from dgod_d2.methods.csda.fusion import AREA_RANGES, GraphFusion, assign_scale_bins
from dgod_d2.methods.csda.nodes import Nodes, select_nodes
from dgod_d2.modeling.class_layouts import ClassLayout
from dgod_d2.modeling.components import COMPONENT_REGISTRY, Component, DetectorShapes, Step, declare_component_condition
from dgod_d2.modeling.discriminators import FeatureAlignment, InstanceDiscriminator, RegionAlignment, add_domain_loss
from dgod_d2.modeling.interface import get_meta_arch_class
from dgod_d2.modeling.rcnn import DomainRCNN
from dgod_d2.ops import masked_mean


@config_section
def add_csda_config(cfg: CfgNode) -> None:
    """CSDA, which aligns the source and target domains by category and by scale."""
    csda_cfg = cfg.DGOD.CSDA = CfgNode()
    # Feature maps with a pixel discriminator; empty selects the pyramid levels, or else the last bottom-up stage.
    csda_cfg.FEATURES = ()
    csda_cfg.START = 0.0  # the fraction of SOLVER.MAX_ITER that trains on source images only
    csda_cfg.REVERSAL = 0.1  # the gradient reversal scale between the features and each discriminator
    csda_cfg.PIXEL_WEIGHT = 1.0  # the weight of the pixel-level domain loss; 0 removes its discriminators
    csda_cfg.INSTANCE_WEIGHT = 1.0  # the weight of the instance-level domain loss; 0 removes its discriminator
    csda_cfg.SGFF_WEIGHT = 1.0  # the loss weight of scale-guided feature fusion (SGFF); 0 removes it
    csda_cfg.SAFE_WEIGHT = 0.2  # the loss weight of scale-auxiliary feature enhancement (SAFE); 0 removes it
    csda_cfg.SCALE_WEIGHTS = (0.01, 0.05, 0.1)  # SGFF's domain loss weights for small, medium and large boxes
    csda_cfg.BETA = 20.0  # SAFE encodes a box's side length in pixels as tanh(length / (2 * BETA))
    csda_cfg.NODES = 100  # the maximum number of graph nodes per domain and rank
    # The minimum class score of an unlabeled object node. None selects 0.5 on R-CNN and 0.25 on other detectors.
    csda_cfg.SCORE_THRESH = None
    # The minimum background probability of a background node. None selects 0.5 on R-CNN and 0.95 on other detectors.
    csda_cfg.BACKGROUND_THRESH = None
    csda_cfg.PIXEL_WIDTH = 512  # the hidden channel count of the pixel discriminators
    csda_cfg.INSTANCE_WIDTH = 1024  # the hidden width of the instance discriminators
    declare_component_condition("DGOD.CSDA", "CSDAPixelAlignment", "CSDAInstanceAlignment", "CategoryScaleAlignment")


def get_node_thresholds(cfg: CfgNode) -> dict[str, float]:
    """Return DGOD.CSDA.SCORE_THRESH and BACKGROUND_THRESH by name, with the configured detector's default for None."""
    thresholds = {"SCORE_THRESH": 0.5, "BACKGROUND_THRESH": 0.5}
    if not issubclass(get_meta_arch_class(cfg), DomainRCNN):
        # Focal loss scores many objects below 0.5, so that threshold would label them as background.
        thresholds = {"SCORE_THRESH": 0.25, "BACKGROUND_THRESH": 0.95}
    overrides = {name: cfg.DGOD.CSDA[name] for name in thresholds if cfg.DGOD.CSDA[name] is not None}
    require_range(cfg, "DGOD.CSDA", **dict.fromkeys(overrides, "[0, 1]"))
    return thresholds | overrides


class _CSDAComponent(Component):
    start_key = "DGOD.CSDA.START"


@COMPONENT_REGISTRY.register()
class CSDAPixelAlignment(FeatureAlignment, _CSDAComponent):
    """The pixel-level domain loss L_pix, averaged over the feature maps."""

    def __init__(self, cfg: CfgNode, shapes: DetectorShapes) -> None:
        csda_cfg = cfg.DGOD.CSDA
        require_positive(cfg, "DGOD.CSDA", "PIXEL_WIDTH")
        levels = [name for name in shapes.features if name not in shapes.trunk]
        names = csda_cfg.FEATURES or levels or list(shapes.trunk)[-1:]
        weight, width = csda_cfg.PIXEL_WEIGHT / len(names), csda_cfg.PIXEL_WIDTH
        super().__init__(cfg, shapes, features=names, reversal=csda_cfg.REVERSAL, weight=weight, width=width)

    @classmethod
    def enabled(cls, cfg: CfgNode) -> bool:
        """Whether DGOD.CSDA.PIXEL_WEIGHT is positive."""
        return cfg.DGOD.CSDA.PIXEL_WEIGHT > 0


@COMPONENT_REGISTRY.register()
class CSDAInstanceAlignment(RegionAlignment, _CSDAComponent):
    """The instance-level domain loss L_ins."""

    def __init__(self, cfg: CfgNode, shapes: DetectorShapes) -> None:
        csda_cfg = cfg.DGOD.CSDA
        require_positive(cfg, "DGOD.CSDA", "INSTANCE_WIDTH")
        weight, width = csda_cfg.INSTANCE_WEIGHT, csda_cfg.INSTANCE_WIDTH
        super().__init__(cfg, shapes, reversal=csda_cfg.REVERSAL, weight=weight, width=width)

    @classmethod
    def enabled(cls, cfg: CfgNode) -> bool:
        """Whether DGOD.CSDA.INSTANCE_WEIGHT is positive."""
        return cfg.DGOD.CSDA.INSTANCE_WEIGHT > 0


class CategoryLoss(nn.Module):
    """L_cg and L_fe: the cross-entropy of a two-layer classifier, which keeps node features class-discriminative."""

    def __init__(self, channels: int, class_count: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(channels, 256), nn.ReLU(), nn.Linear(256, class_count + 1))
        self.class_layouts = {"layers.2": ClassLayout(has_background=True)}

    def forward(self, features: Tensor, nodes: Nodes) -> Tensor:
        """Return the mean loss of `features` [N, D] over the valid `nodes`."""
        return masked_mean(F.cross_entropy(self.layers(features).float(), nodes.classes, reduction="none"), nodes.valid)


@COMPONENT_REGISTRY.register()
class CategoryScaleAlignment(_CSDAComponent):
    """SGFF and SAFE, over one set of nodes. Each rank builds its graphs from its own images."""

    fixed_shape = True
    aligns_domains = True
    uses_target_regions = True

    def __init__(self, cfg: CfgNode, shapes: DetectorShapes) -> None:
        super().__init__(cfg, shapes)
        csda_cfg, channels, class_count = cfg.DGOD.CSDA, shapes.region_channels, cfg.MODEL.ROI_HEADS.NUM_CLASSES
        require_positive(cfg, "DGOD.CSDA", "BETA", "INSTANCE_WIDTH")
        require_range(cfg, "DGOD.CSDA", NODES="[2, inf)")
        if len(csda_cfg.SCALE_WEIGHTS) != len(AREA_RANGES):
            raise DGODError(f"DGOD.CSDA.SCALE_WEIGHTS must have 3 elements, not {csda_cfg.SCALE_WEIGHTS}.")
        self.options: dict[str, Any] = dict(csda_cfg, **get_node_thresholds(cfg))
        if csda_cfg.SGFF_WEIGHT > 0:
            self.fusion, self.fused_category = GraphFusion(channels), CategoryLoss(channels, class_count)
            self.discriminators = nn.ModuleDict(
                {
                    name: InstanceDiscriminator(channels, csda_cfg.REVERSAL, csda_cfg.INSTANCE_WIDTH)
                    for name in AREA_RANGES
                }
            )
        if csda_cfg.SAFE_WEIGHT > 0:
            self.attention = ScaleAttention(channels, csda_cfg.BETA)
            self.enhanced_category = CategoryLoss(channels, class_count)

    @classmethod
    def enabled(cls, cfg: CfgNode) -> bool:
        """Whether SGFF or SAFE has a positive weight."""
        return cfg.DGOD.CSDA.SGFF_WEIGHT > 0 or cfg.DGOD.CSDA.SAFE_WEIGHT > 0

    def add_losses(self, step: Step) -> None:
        """Add SGFF's category loss and per-scale domain losses, and SAFE's category loss."""
        assert step.regions is not None
        options = self.options
        thresholds = options["SCORE_THRESH"], options["BACKGROUND_THRESH"]
        nodes = select_nodes(step.regions, step.batch.is_target, options["NODES"], *thresholds)
        step.metrics["csda/target_nodes"] = (nodes.valid & nodes.is_target).sum().float()
        features = nodes.features
        if (weight := options["SGFF_WEIGHT"]) > 0:
            features = self.fusion(nodes)
            step.losses["loss_category"] = weight * self.fused_category(features, nodes)
            bins = assign_scale_bins(nodes.boxes)
            for (name, bin_mask), scale_weight in zip(bins.items(), options["SCALE_WEIGHTS"], strict=True):
                logits = self.discriminators[name](features)
                add_domain_loss(step, name, logits, nodes.valid & bin_mask, weight * scale_weight, nodes.is_target)
        if (weight := options["SAFE_WEIGHT"]) > 0:
            enhanced = self.attention(features, nodes.boxes, nodes.valid)
            step.losses["loss_enhanced"] = weight * self.enhanced_category(enhanced, nodes)
