# source_rcnn.yaml's 8 source images per iteration, with 4 unlabeled ones aligned by category and scale.
_BASE_: source_rcnn.yaml
MODEL:
  META_ARCHITECTURE: CSDARCNN
  ROI_HEADS:
    NAME: CSDAROIHeads
SOLVER:
  IMS_PER_BATCH: 12
DGOD:
  CSDA:
    FEATURES: [res3, res4, res5]
    START: 0.5
    PIXEL_WIDTH: 64
    INSTANCE_WIDTH: 256
  LOADER:
    TARGET_FRACTION: 0.333
