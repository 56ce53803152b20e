"""Self-training in rounds."""

from dgod_d2.methods.self_training.component import SelfTraining

__all__ = ["SelfTraining"]
