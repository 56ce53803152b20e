# Narrow generators on a short schedule. Reads mnist/, fashion_mnist/ and bsds500/ under DETECTRON2_DATASETS.
_BASE_: ../cocogan/grey_to_negative.yaml
SOLVER:
  BASE_LR: 0.002
  WEIGHT_DECAY: 0.0
  MAX_ITER: 1500
  CHECKPOINT_PERIOD: 500
DGOD:
  EMA:
    ENABLED: true
    DECAY: 0.99
  COCOGAN:
    WIDTH: 16
    TARGET_FROM_SOURCE: true
    SPECTRAL_NORM: true
    CLASSIFIER_ITER: 600
