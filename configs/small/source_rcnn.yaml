# Source only, on the schedule that the alignment methods share: 8,000 zoomed windows, AdamW and EMA weights.
_BASE_: source.yaml
SOLVER:
  BASE_LR: 0.001
  WEIGHT_DECAY: 0.05
  STEPS: []
  MAX_ITER: 1000
DGOD:
  ZOOM:
    ENABLED: true
  EMA:
    ENABLED: true
    DECAY: 0.995
  SOLVER:
    OPTIMIZER: AdamW
    TRUNK_LR_FACTOR: 0.1
    CLIP_NORM: 3.0
