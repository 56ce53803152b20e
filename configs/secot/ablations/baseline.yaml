# The `paper` preset's CLIP RN50 backbone, frozen as there, under the small recipe's FPN: cheap enough for a CPU.
_BASE_: ../../small/source.yaml
MODEL:
  PIXEL_MEAN: [122.771, 116.746, 104.094]
  PIXEL_STD: [68.501, 66.632, 70.323]
  BACKBONE:
    NAME: build_clip_fpn_backbone
    FREEZE_AT: 4
SOLVER:
  IMS_PER_BATCH: 2
  BASE_LR: 0.001
  WARMUP_ITERS: 50
  STEPS: [500]
  MAX_ITER: 600
  CHECKPOINT_PERIOD: 100
DGOD:
  # With SGD, so few iterations hardly train a head on CLIP's features.
  SOLVER:
    OPTIMIZER: AdamW
    TRUNK_LR_FACTOR: 0.02
    CLIP_NORM: 3.0
