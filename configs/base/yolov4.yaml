# YOLOv4 at 608 pixels. Darknet sums its losses, so its learning rate does not carry over.
_BASE_: imagenet_rgb.yaml
MODEL:
  META_ARCHITECTURE: DomainYOLO
  BACKBONE:
    NAME: build_timm_backbone
    FREEZE_AT: 0
  RESNETS:
    NORM: BN
  ROI_HEADS:
    SCORE_THRESH_TEST: 0.005
INPUT:
  MIN_SIZE_TRAIN: [608]
  MAX_SIZE_TRAIN: 1216
  MIN_SIZE_TEST: 608
  MAX_SIZE_TEST: 1216
SOLVER:
  IMS_PER_BATCH: 16
  BASE_LR: 0.01
  WEIGHT_DECAY: 0.0005
  STEPS: [24000, 27000]
  MAX_ITER: 30000
DGOD:
  TIMM:
    NAME: cspdarknet53.ra_in1k
    OUT_FEATURES: [res3, res4, res5]
  SOLVER:
    CLIP_NORM: 10.0
