# source_rcnn.yaml's 8 source images per iteration, with 4 unlabeled ones aligned at three scales.
_BASE_: source_rcnn.yaml
MODEL:
  META_ARCHITECTURE: MSDARCNN
SOLVER:
  IMS_PER_BATCH: 12
DGOD:
  MSDA:
    START: 0.5
  LOADER:
    TARGET_FRACTION: 0.333
