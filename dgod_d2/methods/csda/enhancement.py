"""SAFE, scale-auxiliary feature enhancement (Gao et al., ICCV 2023): attention weighted by scale and position."""

import torch
from torch import Tensor, nn

from dgod_d2.ops.boxes import compute_centers, compute_sizes

_FREQUENCIES = 8
_KEY_DIM = 256


def compute_scale_encoding(boxes: Tensor, beta: float) -> Tensor:
    """
    Return an encoding [N, N, 64] of each pair of `boxes` [N, 4].

    The log center offsets and the differences of f_sm(size) = tanh(size / (2 * beta)) are embedded in sines and
    cosines, as in Relation Networks (Hu et al., CVPR 2018).
    """
    centers, sizes = compute_centers(boxes), compute_sizes(boxes).clamp(min=1)
    mapped = torch.tanh(sizes / (2 * beta))
    offsets = ((centers[:, None] - centers).abs() / sizes[:, None]).clamp(min=1e-3).log()
    geometry = torch.cat([offsets, mapped[:, None] - mapped], 2)
    phases = 100 * geometry[..., None] / 1000 ** (torch.arange(_FREQUENCIES, device=boxes.device) / _FREQUENCIES)
    return torch.cat([phases.sin(), phases.cos()], 3).flatten(2)


class ScaleAttention(nn.Module):
    """Residual self-attention over nodes, weighted by a learned similarity of their scale encodings."""

    def __init__(self, channels: int, beta: float) -> None:
        super().__init__()
        self.beta = beta
        self.query, self.key = nn.Linear(channels, _KEY_DIM), nn.Linear(channels, _KEY_DIM)
        self.value = nn.Linear(channels, channels)
        self.scale_similarity = nn.Linear(8 * _FREQUENCIES, 1)
        nn.init.ones_(self.scale_similarity.bias)  # otherwise the ReLU initially zeroes half of all pairs

    def forward(self, features: Tensor, boxes: Tensor, valid: Tensor) -> Tensor:
        """Return the enhanced `features` [N, D] of `boxes` [N, 4]. Only `valid` [N] nodes are attended to."""
        similarity = self.scale_similarity(compute_scale_encoding(boxes, self.beta))[..., 0].float()
        logits = (self.query(features) @ self.key(features).T).float() * _KEY_DIM**-0.5
        logits = (logits + similarity.clamp(min=1e-6).log()).masked_fill(~valid, -1e9)
        return features + logits.softmax(1) @ self.value(features)
