"""Wrapping a model in DDP, and synchronizing buffers and scalars across ranks."""

from typing import Any

import torch
import torch.distributed as dist
from detectron2.utils import comm
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def wrap_ddp(model: nn.Module) -> nn.Module:
    """Wrap `model` in DDP if there are several ranks. Call it again whenever `requires_grad` of a parameter changes."""
    if comm.get_world_size() == 1:
        return model
    device = next(model.parameters()).device
    # Only running statistics diverge between ranks; frozen buffers need no broadcast in every iteration.
    has_running_stats = any(getattr(module, "track_running_stats", False) for module in model.modules())
    return DistributedDataParallel(
        model, device_ids=[device] if device.type == "cuda" else None, broadcast_buffers=has_running_stats
    )


def unwrap_ddp(model: nn.Module) -> Any:
    """Return the module inside a DDP wrapper, or `model` itself if it is not wrapped."""
    return model.module if isinstance(model, DistributedDataParallel) else model


def broadcast_buffers(model: nn.Module) -> None:
    """Broadcast rank 0's buffers, which DDP does only before a forward pass. Every rank must call this."""
    if isinstance(model, DistributedDataParallel) and model.broadcast_buffers:
        for buffer in model.buffers():
            dist.broadcast(buffer, 0)


def all_reduce_max(value: int) -> int:
    """
    Return the maximum of `value` over all ranks. Every rank must call this.
    It is cheap enough for every iteration: one Gloo collective, and no GPU synchronization.
    """
    if comm.get_world_size() == 1:
        return value
    maximum = torch.tensor(value)
    dist.all_reduce(maximum, dist.ReduceOp.MAX, comm._get_global_gloo_group())
    return int(maximum)
