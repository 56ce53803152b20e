"""Gradient reversal (Ganin et al., JMLR 2016, eq. 16-17)."""

from typing import Any

import torch
from torch import Tensor


class _GradientReversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, strength: float) -> Tensor:
        ctx.strength = strength
        return features.view_as(features)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * -ctx.strength, None


def reverse_gradient(features: Tensor, strength: float) -> Tensor:
    """Return `features` unchanged, and multiply their gradient by `-strength`."""
    return _GradientReversal.apply(features, strength)
