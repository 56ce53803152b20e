"""An exponential moving average of the weights."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.engine import HookBase
from torch import Tensor, nn

from dgod_d2.config import config_section, declare_always_in_effect, scales_with_ranks, step_decay
from dgod_d2.engine.distributed.ddp import broadcast_buffers, unwrap_ddp


@config_section
def add_ema_config(cfg: CfgNode) -> None:
    """An exponential moving average (EMA) of the weights."""
    cfg.DGOD.EMA = CfgNode()
    # True maintains the EMA, and uses it for evaluation, pseudo-labeling and prediction.
    cfg.DGOD.EMA.ENABLED = False
    cfg.DGOD.EMA.DECAY = 0.999  # the weight of the previous average in each update; early iterations use less
    scales_with_ranks("DGOD.EMA", DECAY=step_decay)
    declare_always_in_effect("DGOD.EMA.ENABLED")


class ModelEMA(HookBase):
    """
    A hook that averages the trainable parameters and the running statistics of `model` after each iteration.

    Attributes:
        averaged: a complete state dict for `model`, which is updated in place.
    """

    def __init__(self, model: nn.Module, decay: float) -> None:
        self.decay = decay
        self.current = model.state_dict()  # shares memory with the model
        self.averaged = {name: value.clone() for name, value in self.current.items()}
        averaged_names = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
        for prefix, module in model.named_modules():
            if getattr(module, "track_running_stats", False):
                averaged_names |= {f"{prefix}.running_mean", f"{prefix}.running_var"}
        self._pairs = [[tensors[name] for name in sorted(averaged_names)] for tensors in (self.averaged, self.current)]

    def load(self, weights: dict[str, Tensor]) -> None:
        """Copy the state dict `weights` into the average. Tensors that it lacks keep their values."""
        _copy_tensors(self.averaged, weights)

    def after_step(self) -> None:
        """Update the average."""
        # The decay ramps up, or the initial weights of the heads would persist for thousands of iterations.
        # The ramp averages over a fixed fraction of the iterations so far, so it suits any batch size.
        decay = min(self.decay, (1 + self.trainer.iter) / (10 + self.trainer.iter))
        torch._foreach_lerp_(self._pairs[0], self._pairs[1], 1 - decay)

    @contextmanager
    def use_average(self) -> Iterator[None]:
        """Within this context, the model has the averaged weights. The copy is in place, so CUDA graphs stay valid."""
        saved_state = {name: value.clone() for name, value in self.current.items()}
        _copy_tensors(self.current, self.averaged)
        try:
            yield
        finally:
            _copy_tensors(self.current, saved_state)


@contextmanager
def use_ema_weights(trainer: Any) -> Iterator[Any]:
    """Yield the trainer's model without DDP, with its EMA weights if there are any. Every rank must call this."""
    ema = getattr(trainer, "ema", None)
    with ema.use_average() if ema else nullcontext():
        broadcast_buffers(trainer.model)
        yield unwrap_ddp(trainer.model)


def _copy_tensors(destination: dict[str, Tensor], source: dict[str, Tensor]) -> None:
    for name, value in destination.items():
        value.copy_(source.get(name, value))
