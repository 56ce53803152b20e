"""Faster R-CNN with fixed shapes. Modules and parameter names are Detectron2's."""

from dgod_d2.modeling.rcnn.meta_arch import DomainRCNN, assemble_rcnn
from dgod_d2.modeling.rcnn.roi_heads import DomainRes5ROIHeads, DomainROIHeads
from dgod_d2.modeling.rcnn.rpn import FixedShapeRPN

__all__ = ["DomainRCNN", "DomainROIHeads", "DomainRes5ROIHeads", "FixedShapeRPN", "assemble_rcnn"]
