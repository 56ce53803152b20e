# The detector of CLIP the Gap: Faster R-CNN C4 on CLIP, with the class names as its classifier.
_BASE_: clip_rgb.yaml
MODEL:
  BACKBONE:
    NAME: build_clip_backbone
    FREEZE_AT: 4
  ROI_HEADS:
    NAME: SECoTROIHeads
INPUT:
  MIN_SIZE_TRAIN: [600]
  MIN_SIZE_TEST: 600
SOLVER:
  IMS_PER_BATCH: 2
  BASE_LR: 0.0005
  STEPS: [80000]
  MAX_ITER: 200000
