"""BatchNorm's running statistics, which a forward pass updates even if its optimizer step is skipped."""

from typing import Any

import torch
import torch.distributed as dist
from detectron2.utils import comm
from torch import Tensor, nn


class BatchNormState:
    """The running means and variances of all normalization layers of `model` that track them."""

    def __init__(self, model: nn.Module) -> None:
        norms: list[Any] = [module for module in model.modules() if getattr(module, "track_running_stats", False)]
        self.tensors = [tensor for norm in norms for tensor in (norm.running_mean, norm.running_var)]
        self.snapshot = torch.empty(0)

    def save_snapshot(self) -> None:
        """Copy the statistics. Call this before the forward pass."""
        if self.tensors:
            self.snapshot = torch.cat(self.tensors)

    def restore_and_broadcast(self, is_step_applied: Tensor) -> None:
        """
        Restore the snapshot unless the boolean scalar `is_step_applied` is True, then broadcast rank 0's statistics,
        so that an EMA or a teacher model reads the same values on all ranks. Every rank must call this.
        """
        if self.tensors:
            statistics = torch.where(is_step_applied, torch.cat(self.tensors), self.snapshot)
            if comm.get_world_size() > 1:
                dist.broadcast(statistics, 0)
            torch._foreach_copy_(self.tensors, statistics.split([len(tensor) for tensor in self.tensors]))
