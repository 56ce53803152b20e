# Cityscapes to Foggy Cityscapes, source only.
_BASE_: ../../base/yolov4.yaml
DATASETS:
  TRAIN: [dgod_cityscapes_train]
  TEST: [dgod_foggy_cityscapes_val]
DGOD:
  TEST:
    AP_DEFINITION: voc12
