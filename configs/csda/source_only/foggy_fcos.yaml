# Cityscapes to Foggy Cityscapes with FCOS, source only.
_BASE_: ../../base/vgg16_fcos.yaml
DATASETS:
  TRAIN: [dgod_cityscapes_train]
  TEST: [dgod_foggy_cityscapes_val]
# The benchmark protocol: drop images without boxes, and train crowd regions as background.
DATALOADER:
  FILTER_EMPTY_ANNOTATIONS: true
DGOD:
  IGNORE_CROWD: false
