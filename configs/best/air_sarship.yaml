# Optical ships to AIR-SARShip-1.0. Give your optical set as DATASETS.TRAIN. Not measured.
_BASE_: da_r50.yaml
MODEL:
  ANCHOR_GENERATOR:
    SIZES: [[16], [32], [64], [128], [256]]
DATASETS:
  UNLABELED: [dgod_air_sarship_train]
  TEST: [dgod_air_sarship_test]
INPUT:
  MIN_SIZE_TRAIN: [512]
  MAX_SIZE_TRAIN: 512
  MIN_SIZE_TEST: 512
  MAX_SIZE_TEST: 512
DGOD:
  SCENES:
    TILE_SIZE: 512
