# FCOS on P3 to P7 over VGG16's conv4_3, conv5_3 and last pooling.
_BASE_: imagenet_rgb.yaml
MODEL:
  META_ARCHITECTURE: DomainFCOS
  BACKBONE:
    NAME: build_timm_fpn_backbone
    FREEZE_AT: 1
  FPN:
    IN_FEATURES: [res3, res4, res5]
INPUT:
  MIN_SIZE_TRAIN: [800]
  MIN_SIZE_TEST: 800
SOLVER:
  IMS_PER_BATCH: 2
  BASE_LR: 0.0025
  WEIGHT_DECAY: 0.0005
  STEPS: [90000]
  MAX_ITER: 100000
DGOD:
  FPN_P6P7: true
  TIMM:
    NAME: vgg16.tv_in1k
  SOLVER:
    CLIP_NORM: 10.0
