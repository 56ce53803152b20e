# For a domain that you have no images of: 20,000 zoomed windows in text styles, with a low backbone learning rate.
_BASE_: secot.yaml
SOLVER:
  BASE_LR: 0.001
  WEIGHT_DECAY: 0.05
  STEPS: []  # the EMA replaces a learning-rate drop, after which the detector would fit the source too closely
  MAX_ITER: 2500
DGOD:
  SECOT:
    START: 0.0
  ZOOM:
    ENABLED: true
  EMA:
    ENABLED: true
    DECAY: 0.995
  SOLVER:
    OPTIMIZER: AdamW
    TRUNK_LR_FACTOR: 0.1
    CLIP_NORM: 3.0
