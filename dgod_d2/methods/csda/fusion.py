"""SGFF, scale-guided feature fusion (Gao et al., ICCV 2023): intra-domain and inter-domain graphs."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dgod_d2.methods.csda.nodes import Nodes
from dgod_d2.ops.boxes import compute_areas

AREA_RANGES = {"small": (-1, 32**2), "medium": (32**2, 96**2), "large": (96**2, torch.inf)}  # COCO's, in resized pixels


def compute_adjacency(features: Tensor, classes: Tensor, valid: Tensor) -> Tensor:
    """
    Return the edge weights [N, N] of nodes with `features` [N, D], `classes` [N] and `valid` [N].

    The weight is 1 for equal classes, the non-negative cosine similarity otherwise, and 0 for invalid nodes.
    """
    unit = F.normalize(features.float())
    weights = torch.where(classes[:, None] == classes, 1, (unit @ unit.T).clamp(min=0))
    return weights * (valid[:, None] & valid)


class GraphConvolution(nn.Module):
    """Kipf and Welling's layer (ICLR 2017, eq. 2), with a residual that keeps the nodes of one class distinct."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.linear = nn.Linear(channels, channels)

    def forward(self, features: Tensor, classes: Tensor, valid: Tensor) -> Tensor:
        """Return the updated `features` [N, D]. The arguments are those of `compute_adjacency`."""
        weights = compute_adjacency(features, classes, valid)
        scale = weights.sum(1).clamp(min=1).rsqrt()
        return features + self.linear((scale[:, None] * weights * scale) @ features).relu()


class GraphFusion(nn.Module):
    """Both intra-domain graphs use one layer: separate weights would reveal a node's domain to the discriminator."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.within, self.across = GraphConvolution(channels), GraphConvolution(channels)

    def forward(self, nodes: Nodes) -> Tensor:
        """Return node features [N, D] after the intra-domain and then the inter-domain convolution."""
        source, target = zip(*(x.chunk(2) for x in (nodes.features, nodes.classes, nodes.valid)), strict=True)
        return self.across(torch.cat([self.within(*source), self.within(*target)]), nodes.classes, nodes.valid)


def assign_scale_bins(boxes: Tensor) -> dict[str, Tensor]:
    """Return a mask [N] of `boxes` [N, 4] for each area range in `AREA_RANGES`."""
    areas = compute_areas(boxes)
    return {name: (areas > min_area) & (areas <= max_area) for name, (min_area, max_area) in AREA_RANGES.items()}
