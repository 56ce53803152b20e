# source_yolo.yaml's 8 source images per iteration, with 4 unlabeled ones aligned at three scales.
_BASE_: source_yolo.yaml
MODEL:
  META_ARCHITECTURE: MSDAYOLO
SOLVER:
  IMS_PER_BATCH: 12
DGOD:
  MSDA:
    START: 0.5
    REVERSAL: 0.4  # at the paper's 0.1, the classifiers stay well above chance in so short a run
  LOADER:
    TARGET_FRACTION: 0.333
