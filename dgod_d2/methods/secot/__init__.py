"""SE-COT (Zhang et al., CVPR 2025): styles learned from chained prompts prepare a detector for unseen domains."""

from detectron2.modeling import META_ARCH_REGISTRY

from dgod_d2.methods.secot.disentangling import StyleContentModules
from dgod_d2.methods.secot.restyling import StyleEvolution
from dgod_d2.methods.secot.text_classifier import SECoTROIHeads
from dgod_d2.modeling.rcnn import DomainRCNN

__all__ = ["SECoTRCNN", "SECoTROIHeads"]


@META_ARCH_REGISTRY.register()
class SECoTRCNN(DomainRCNN):
    """Faster R-CNN with restyling, style and content branches, and prototypes."""

    preset = (StyleEvolution.__name__, StyleContentModules.__name__)
