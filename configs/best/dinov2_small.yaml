# best_dg on a frozen DINOv2 ViT-S, for 8,000 windows: a detector, and a labeler for DGOD.SELF_TRAINING.LABELER.
_BASE_: ../small/best_dg.yaml
MODEL:
  BACKBONE:
    NAME: build_frozen_vit_fpn_backbone
SOLVER:
  MAX_ITER: 1000
DGOD:
  TIMM:
    NAME: vit_small_patch14_dinov2.lvd142m
  SOLVER:
    TRUNK_LR_FACTOR: 1.0  # the backbone trains only its new layers
