# BDD100K, clear to rainy, source only.
_BASE_: ../../base/yolov4.yaml
DATASETS:
  TRAIN: [dgod_bdd100k_clear_train]
  TEST: [dgod_bdd100k_rainy_val]
# The benchmark protocol: drop images without boxes, and train crowd regions as background.
DATALOADER:
  FILTER_EMPTY_ANNOTATIONS: true
DGOD:
  IGNORE_CROWD: false
  TEST:
    AP_DEFINITION: voc12
