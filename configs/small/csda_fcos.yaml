# source_fcos.yaml's 8 source images per iteration, with 4 unlabeled ones aligned by category and scale.
_BASE_: source_fcos.yaml
MODEL:
  META_ARCHITECTURE: CSDAFCOS
SOLVER:
  IMS_PER_BATCH: 12
DGOD:
  CSDA:
    FEATURES: [res3, res4, res5]
    START: 0.5
    # The category losses act right under FCOS's classifier and disturb it, so they get a fifth of their weight.
    SGFF_WEIGHT: 0.2
    SAFE_WEIGHT: 0.04
    SCALE_WEIGHTS: [1.0, 1.0, 1.0]
    PIXEL_WIDTH: 64
    INSTANCE_WIDTH: 256
  LOADER:
    TARGET_FRACTION: 0.333
