# For a domain that you have unlabeled images of: best_dg, then relighting and a mean teacher. 20,000 training images.
_BASE_: best_dg.yaml
SOLVER:
  IMS_PER_BATCH: 12
  MAX_ITER: 2000
DGOD:
  COMPONENTS: [MeanTeacher, Relighting, StrongAugmentation]
  RELIGHTING:
    START: 0.25
  EMA:
    DECAY: 0.992
  STRONG:
    START: 0.5
    BLUR_PROB: 0.0
    ERASE_PROB: 0.0
  LOADER:
    TARGET_FRACTION: 0.333
