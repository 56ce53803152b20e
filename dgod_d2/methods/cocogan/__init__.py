"""CoCoGAN: a target-domain classifier with no target image of its task (Wang and Jiang, ICCV 2019)."""

from dgod_d2.methods.cocogan.evaluator import ClassificationEvaluator
from dgod_d2.methods.cocogan.model import CoCoGAN
from dgod_d2.methods.cocogan.predictor import TargetClassifier

__all__ = ["ClassificationEvaluator", "CoCoGAN", "TargetClassifier"]
