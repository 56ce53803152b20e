"""One-stage detectors with fixed shapes."""

from dgod_d2.modeling.dense.fcos import DomainFCOS
from dgod_d2.modeling.dense.yolo import DomainYOLO

__all__ = ["DomainFCOS", "DomainYOLO"]
