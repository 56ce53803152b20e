# The paper's setting. Its optical set is private, so give your own as DATASETS.TRAIN.
# Batch 4 runs on 1 or 2 GPUs; for 4, add SOLVER.REFERENCE_WORLD_SIZE 2.
_BASE_: ../base/vgg16.yaml
MODEL:
  META_ARCHITECTURE: ProgressiveRCNN
  ROI_HEADS:
    NAME: RobustROIHeads
  ANCHOR_GENERATOR:
    SIZES: [[16, 32, 64, 128, 256]]
DATASETS:
  UNLABELED: [dgod_air_sarship_train]
  TEST: [dgod_air_sarship_test]
INPUT:
  MIN_SIZE_TRAIN: [512]
  MAX_SIZE_TRAIN: 512
  MIN_SIZE_TEST: 512
  MAX_SIZE_TEST: 512
SOLVER:
  STEPS: [32000]
  MAX_ITER: 40000
# The benchmark protocol: drop images without boxes, and train crowd regions as background.
DATALOADER:
  FILTER_EMPTY_ANNOTATIONS: true
DGOD:
  IGNORE_CROWD: false
  SCENES:
    TILE_SIZE: 512
  SELF_TRAINING:
    STOP_WHEN_ALL_IN: true
OUTPUT_DIR: output/progressive
