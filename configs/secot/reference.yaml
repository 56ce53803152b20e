# Diverse Weather with the `reference` preset, which follows the authors' code where it differs from the paper.
_BASE_: weather_r101.yaml
MODEL:
  BACKBONE:
    FREEZE_AT: 3
DGOD:
  SECOT:
    LAYER: res4
    RESTYLE_PROB: 0.5
    STYLES:
      SPACE: scale_shift
    EXTRACTORS:
      WIDTH: 512
      STYLE_KERNELS: [5, 5, 5]
      CONTENT_KERNELS: [3, 3, 3]
    LOSSES:
      POSITIVE: content
      CONTENT_DISTANCE: mse
