"""CSDA (Gao et al., ICCV 2023): aligns the domains by category and by scale."""

from detectron2.modeling import META_ARCH_REGISTRY, ROI_HEADS_REGISTRY

from dgod_d2.methods.csda.components import CategoryScaleAlignment, CSDAInstanceAlignment, CSDAPixelAlignment
from dgod_d2.modeling.dense import DomainFCOS
from dgod_d2.modeling.rcnn import DomainRCNN, DomainROIHeads

_REGION_COMPONENTS = (CSDAInstanceAlignment.__name__, CategoryScaleAlignment.__name__)


@META_ARCH_REGISTRY.register()
class CSDARCNN(DomainRCNN):
    """Faster R-CNN with all of CSDA."""

    preset = (CSDAPixelAlignment.__name__, *_REGION_COMPONENTS)


@ROI_HEADS_REGISTRY.register()
class CSDAROIHeads(DomainROIHeads):
    """Adds the instance discriminator, SGFF and SAFE to any `DomainRCNN`."""

    preset = _REGION_COMPONENTS


@META_ARCH_REGISTRY.register()
class CSDAFCOS(DomainFCOS):
    """FCOS with all of CSDA. Its regions are sampled locations."""

    preset = CSDARCNN.preset
