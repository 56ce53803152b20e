"""A component from outside the package. Importing this module registers it and its config key."""

from detectron2.config import CfgNode

from dgod_d2 import COMPONENT_REGISTRY, Component, config_section
from dgod_d2.modeling.components import DetectorShapes, Step
from dgod_d2.ops import masked_mean, valid_area


@config_section
def add_match_means_config(cfg: CfgNode) -> None:
    cfg.DGOD.MATCH_MEANS = CfgNode({"WEIGHT": 1.0})


@COMPONENT_REGISTRY.register()
class MatchMeans(Component):
    """Pulls together the two domains' mean features at the trunk's last stage."""

    aligns_domains = True
    fixed_shape = True

    def __init__(self, cfg: CfgNode, shapes: DetectorShapes) -> None:
        super().__init__(cfg, shapes)
        self.weight = cfg.DGOD.MATCH_MEANS.WEIGHT
        self.stage, self.shape = list(shapes.trunk.items())[-1]

    def add_losses(self, step: Step) -> None:
        features = step.features[self.stage].float()
        valid = valid_area(step.batch.sizes, features, self.shape.stride)
        is_target = step.batch.is_target.view(-1, 1, 1, 1)
        source, target = (
            masked_mean(features, valid & domain_mask, (0, 2, 3)) for domain_mask in (~is_target, is_target)
        )
        step.losses["loss_means"] = self.weight * (source - target).square().mean()
