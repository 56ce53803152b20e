"""CLIP's ResNets and text encoder, through open_clip."""

from collections.abc import Sequence
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.layers import Conv2d, FrozenBatchNorm2d, ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, Backbone
from torch import Tensor, nn
from torch.nn import functional as F

from dgod_d2.config import config_section, declare_condition
from dgod_d2.errors import DGODError
from dgod_d2.modeling.backbones.config_checks import CLIP_BACKBONES, check_preprocessing, check_stages, uses_backbone
from dgod_d2.modeling.backbones.folding import fold_frozen_norms
from dgod_d2.modeling.backbones.fpn import build_fpn
from dgod_d2.modeling.backbones.stages import StagedBackbone, Transform, run_resnet_stages
from dgod_d2.modeling.components import uses_component

STAGES = ("res2", "res3", "res4", "res5")  # CLIP's layers 1 to 4
PIXEL_MEAN = [122.771, 116.746, 104.094]
PIXEL_STD = [68.501, 66.632, 70.323]
_TEXT_CHUNK_SIZE = 64


@config_section
def add_clip_config(cfg: CfgNode) -> None:
    """The CLIP model used by the CLIP backbones and by SE-COT."""
    clip_cfg = cfg.DGOD.CLIP = CfgNode()
    clip_cfg.NAME = "RN50-quickgelu"  # An open_clip ResNet model. OpenAI's weights need a name with -quickgelu.
    clip_cfg.PRETRAINED = "openai"  # An open_clip weights tag or a file path. Empty selects random weights.
    declare_condition(
        "DGOD.CLIP",
        lambda cfg: uses_backbone(cfg, *CLIP_BACKBONES) or uses_component(cfg, "StyleEvolution", "StyleContentModules"),
        f"MODEL.BACKBONE.NAME {' or '.join(CLIP_BACKBONES)}, or StyleEvolution in DGOD.COMPONENTS",
    )


class CLIPBackbone(StagedBackbone):
    """
    The stem and stages of a CLIP ResNet, with frozen norms.

    Args:
        tower: open_clip's `ModifiedResNet`, whose modules are reused.
        out_features: the stages to return. Deeper stages are omitted.
        freeze_at: as MODEL.BACKBONE.FREEZE_AT: 1 freezes the stem, 2 also res2, and so on.
    """

    def __init__(self, tower: Any, out_features: Sequence[str], freeze_at: int) -> None:
        super().__init__()
        check_stages("CLIP", out_features, STAGES)
        self.out_features = tuple(out_features)
        self.stem = nn.Sequential(
            *(_attach_frozen_norm(getattr(tower, f"conv{i}"), getattr(tower, f"bn{i}"), F.relu_) for i in (1, 2, 3)),
            tower.avgpool,
        ).requires_grad_(freeze_at < 1)
        self.stage_shapes = {}
        for index, name in enumerate(STAGES[: max(map(STAGES.index, out_features)) + 1]):
            layer = convert_clip_layer(tower, name).requires_grad_(freeze_at < index + 2)
            self.add_module(name, layer)
            self.stage_shapes[name] = ShapeSpec(channels=layer[-1].conv3.out_channels, stride=4 << index)

    @property
    def size_divisibility(self) -> int:
        """The largest stride: average pooling rounds down, which would drop the image's last rows."""
        return max(shape.stride for shape in self.stage_shapes.values())

    def run_stages(self, x: Tensor, transform: Transform) -> dict[str, Tensor]:
        """See `StagedBackbone.run_stages`."""
        return run_resnet_stages(self, self.stage_shapes, x, transform)


class ImageEncoder(nn.Module):
    """CLIP's frozen image encoder, which can start and stop at any stage. The stage None denotes the pixels."""

    mean: Tensor
    std: Tensor

    def __init__(self, tower: Any) -> None:
        super().__init__()
        self.image_size = tower.image_size[0]
        self.trunk, self.pool = CLIPBackbone(tower, STAGES, freeze_at=5), tower.attnpool.requires_grad_(False)
        self.register_buffer("mean", torch.tensor(PIXEL_MEAN).view(3, 1, 1))
        self.register_buffer("std", torch.tensor(PIXEL_STD).view(3, 1, 1))
        fold_frozen_norms(self)
        self.to(memory_format=torch.channels_last)

    def forward_stages(self, x: Tensor, start: str | None, stop: str | None) -> Tensor:
        """Map `x` [B, C, H, W], the output of stage `start` or RGB in 0..255, to the output of stage `stop`."""
        if start is None and stop is not None:
            x = self.trunk.stem(((x - self.mean) / self.std).contiguous(memory_format=torch.channels_last))
        first, last = (0 if name is None else STAGES.index(name) + 1 for name in (start, stop))
        for name in STAGES[first:last]:
            x = getattr(self.trunk, name)(x)
        return x

    def forward(self, x: Tensor, start: str | None = None) -> Tensor:
        """Return unit-norm embeddings [B, D] for `x`, the output of stage `start`."""
        return F.normalize(apply_attention_pool(self.pool, self.forward_stages(x, start, STAGES[-1])).float())


@BACKBONE_REGISTRY.register()
def build_clip_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> Backbone:
    """Build DGOD.CLIP.NAME's ResNet with the outputs MODEL.RESNETS.OUT_FEATURES."""
    return CLIPBackbone(build_image_tower(cfg), cfg.MODEL.RESNETS.OUT_FEATURES, cfg.MODEL.BACKBONE.FREEZE_AT)


@BACKBONE_REGISTRY.register()
def build_clip_fpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> Backbone:
    """Build an FPN on DGOD.CLIP.NAME's ResNet."""
    return build_fpn(cfg, CLIPBackbone(build_image_tower(cfg), cfg.MODEL.FPN.IN_FEATURES, cfg.MODEL.BACKBONE.FREEZE_AT))


def has_clip_backbone(cfg: CfgNode) -> bool:
    """Whether MODEL.BACKBONE.NAME is one of the CLIP backbones."""
    return cfg.MODEL.BACKBONE.NAME in CLIP_BACKBONES


def build_image_tower(cfg: CfgNode) -> Any:
    """Build CLIP's image encoder. If MODEL.WEIGHTS is set, nothing is downloaded and no text encoder is built."""
    if cfg.DGOD.CLIP.PRETRAINED and not cfg.MODEL.WEIGHTS:
        check_preprocessing(cfg, f"CLIP {cfg.DGOD.CLIP.NAME}", PIXEL_MEAN, PIXEL_STD)
        return load_clip(cfg).visual
    from open_clip.modified_resnet import ModifiedResNet

    model_config = get_clip_model_config(cfg)
    vision_cfg, embed_dim = model_config["vision_cfg"], model_config["embed_dim"]
    head_count = vision_cfg["width"] * 32 // vision_cfg.get("head_width", 64)
    return ModifiedResNet(vision_cfg["layers"], embed_dim, head_count, vision_cfg["image_size"], vision_cfg["width"])


def get_clip_model_config(cfg: CfgNode) -> dict[str, Any]:
    """Return open_clip's architecture config for DGOD.CLIP.NAME, which must be a ResNet model."""
    import open_clip  # slow to import

    name = cfg.DGOD.CLIP.NAME
    model_config = open_clip.get_model_config(name)
    if not model_config or not isinstance(model_config["vision_cfg"].get("layers"), list):
        raise DGODError(f"DGOD.CLIP.NAME {name!r} is none of open_clip's ResNets, such as RN50-quickgelu.")
    return model_config


def load_clip(cfg: CfgNode) -> Any:
    """Load the complete open_clip model DGOD.CLIP.NAME with the weights DGOD.CLIP.PRETRAINED, in eval mode."""
    import open_clip

    get_clip_model_config(cfg)
    name, weights = cfg.DGOD.CLIP.NAME, cfg.DGOD.CLIP.PRETRAINED
    try:
        return open_clip.create_model(name, weights or None).eval()
    except (RuntimeError, OSError) as error:
        raise DGODError(f"Cannot load the weights {weights!r} of CLIP {name}: {error}") from error


@torch.no_grad()
def embed_texts(cfg: CfgNode, clip: Any, texts: Sequence[str]) -> Tensor:
    """Return unit-norm embeddings [N, D] of `texts`. Raises for a text that the tokenizer would truncate."""
    from open_clip import SimpleTokenizer

    tokenizer = SimpleTokenizer(context_length=clip.context_length)
    for text in texts:
        if len(tokenizer.encode(text)) > clip.context_length - 2:
            raise DGODError(f"CLIP {cfg.DGOD.CLIP.NAME} accepts at most {clip.context_length - 2} tokens: {text!r}")
    chunks = tokenizer(list(texts)).to(clip.logit_scale.device).split(_TEXT_CHUNK_SIZE)
    return torch.cat([clip.encode_text(tokens, normalize=True).float() for tokens in chunks])


def convert_clip_layer(tower: Any, stage: str) -> Any:
    """Return `tower`'s blocks for `stage`, with each norm frozen and attached to its convolution for folding."""
    layer = getattr(tower, f"layer{STAGES.index(stage) + 1}")
    for block in layer:
        for i in (1, 2, 3):
            block.add_module(f"conv{i}", _attach_frozen_norm(getattr(block, f"conv{i}"), getattr(block, f"bn{i}")))
            block.add_module(f"bn{i}", nn.Identity())
        if block.downsample is not None:
            pool, conv, norm = block.downsample
            block.downsample = nn.Sequential(pool, _attach_frozen_norm(conv, norm))
    return layer


def apply_attention_pool(pool: Any, maps: Tensor) -> Tensor:
    """
    Return the output [N, D] of open_clip's attention `pool` for `maps` [N, C, H, W].

    Only the mean token's output is used, so the key and value projections are applied once for that query instead of
    once per location, which is about 1/40 of the computation.
    """
    tokens = maps.flatten(2).transpose(1, 2)
    tokens = torch.cat([tokens.mean(1, keepdim=True), tokens], 1) + pool.positional_embedding
    head_shape = (pool.num_heads, -1)
    query = pool.q_proj(tokens[:, 0]).unflatten(1, head_shape)
    key_queries = torch.einsum("nhd,hdc->nhc", query, pool.k_proj.weight.unflatten(0, head_shape))
    offsets = (query * pool.k_proj.bias.unflatten(0, head_shape)).sum(2, keepdim=True)
    weights = ((key_queries @ tokens.transpose(1, 2) + offsets) * query.shape[2] ** -0.5).softmax(2)
    values = torch.einsum("nhc,hdc->nhd", weights @ tokens, pool.v_proj.weight.unflatten(0, head_shape))
    return pool.c_proj(values.flatten(1) + pool.v_proj.bias)


def _attach_frozen_norm(conv: Any, norm: nn.Module, activation: Any = None) -> Conv2d:
    sizes = (conv.in_channels, conv.out_channels, conv.kernel_size, conv.stride, conv.padding)
    frozen = FrozenBatchNorm2d.convert_frozen_batchnorm(norm)
    frozen.num_batches_tracked = None  # only one Detectron2 line keeps it, and weights must load in both
    merged = Conv2d(*sizes, bias=False, norm=frozen, activation=activation, device="meta")
    merged.weight = conv.weight
    return merged
