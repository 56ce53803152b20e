"""The C4 box head of CLIP the Gap (Vidit et al., CVPR 2023), which SE-COT builds on."""

from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import ROI_HEADS_REGISTRY, FastRCNNOutputLayers
from torch import Tensor, nn
from torch.nn import functional as F

from dgod_d2.errors import DGODError
from dgod_d2.modeling.backbones.clip_backbone import (
    apply_attention_pool,
    build_image_tower,
    convert_clip_layer,
    embed_texts,
    get_clip_model_config,
    has_clip_backbone,
    load_clip,
)
from dgod_d2.modeling.rcnn import DomainRes5ROIHeads
from dgod_d2.modeling.rcnn.roi_heads import pool_regions

_LOGIT_SCALE = 100


class TextClassifier(nn.Module):
    """Logits are 100 times the cosine with "a photo of a <class>". The background's embedding and logit are 0."""

    embeddings: Tensor

    def __init__(self, cfg: CfgNode) -> None:
        super().__init__()
        self.cfg = cfg
        rows = torch.zeros(cfg.MODEL.ROI_HEADS.NUM_CLASSES + 1, get_clip_model_config(cfg)["embed_dim"])
        self.register_buffer("embeddings", rows)
        if not cfg.MODEL.WEIGHTS:
            self._embed_missing()
        self.register_load_state_dict_post_hook(type(self)._embed_missing)

    def forward(self, embeddings: Tensor) -> Tensor:
        """Return logits [N, K + 1] for region `embeddings` [N, D]."""
        return _LOGIT_SCALE * F.linear(F.normalize(embeddings), self.embeddings)

    def _embed_missing(self, _keys: Any = None) -> None:
        """Checkpoints hold the embeddings of their classes, so the text encoder is needed only for new ones."""
        missing = ~self.embeddings[:-1].any(1)
        if missing.any():
            names = self.cfg.DGOD.DATA.CLASSES
            if len(names) != len(missing):
                raise DGODError("SECoTROIHeads needs the class names: call setup_datasets, or set DGOD.DATA.CLASSES.")
            prompts = [f"a photo of a {name.replace('_', ' ')}" for name in names]
            embedded = embed_texts(self.cfg, load_clip(self.cfg), prompts).to(self.embeddings.device)
            self.embeddings[:-1][missing] = embedded[missing]


class TextPredictor(FastRCNNOutputLayers):
    """A box predictor that classifies by CLIP embedding and regresses boxes from pooled features."""

    def forward(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """Return logits and box deltas. Each row of `vectors` is the mean of layer 4, then the CLIP embedding."""
        split = self.bbox_pred.in_features
        return self.cls_score(vectors[:, split:]), self.bbox_pred(vectors[:, :split])


@ROI_HEADS_REGISTRY.register()
class SECoTROIHeads(DomainRes5ROIHeads):
    """Regions go through CLIP's layer 4 and attention pool, and are classified by their class names."""

    @configurable
    def __init__(self, *, attention: nn.Module, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.attention = attention

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        """Return the constructor arguments, with layer 4 and the attention pool from one CLIP image tower."""
        if not has_clip_backbone(cfg) or list(cfg.MODEL.ROI_HEADS.IN_FEATURES) != ["res4"]:
            raise DGODError("SECoTROIHeads reads res4 of build_clip_backbone. Under an FPN, use DomainROIHeads.")
        tower = build_image_tower(cfg)
        if (resolution := tower.image_size[0] // 16) != cfg.MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION:
            raise DGODError(f"This CLIP's attention pool needs MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION {resolution}.")
        predictor = TextPredictor(cfg, ShapeSpec(channels=tower.attnpool.q_proj.in_features))
        predictor.cls_score = TextClassifier(cfg)
        modules = {"res5": convert_clip_layer(tower, "res5"), "attention": tower.attnpool, "box_predictor": predictor}
        return super().from_config(cfg, input_shape) | modules

    @classmethod
    def _build_res5_block(cls, cfg: CfgNode) -> tuple[nn.Module, int]:
        """Only the width: `from_config` takes the layer from the tower that also gives the attention pool."""
        return nn.Identity(), get_clip_model_config(cfg)["vision_cfg"]["width"] * 32

    @property
    def region_channels(self) -> int:
        """The channel count of layer 4 plus the CLIP embedding dimension."""
        return super().region_channels + self.box_predictor.cls_score.embeddings.shape[1]

    def extract_region_features(self, features: dict[str, Tensor], boxes: Tensor) -> Tensor:
        """Return the concatenated layer 4 mean and CLIP embedding [B * R, D] of `boxes` [B, R, 4]."""
        maps = self.res5(pool_regions(self.pooler, [features["res4"]], boxes))
        return torch.cat([maps.mean((2, 3)), apply_attention_pool(self.attention, maps)], 1)
