# INIT (as COCO files at these paths), sunny to rainy, source only.
_BASE_: ../../base/yolov4.yaml
DATASETS:
  TRAIN: [datasets/init/sunny_train.json]
  TEST: [datasets/init/rainy_test.json]
# The benchmark protocol: drop images without boxes, and train crowd regions as background.
DATALOADER:
  FILTER_EMPTY_ANNOTATIONS: true
DGOD:
  IGNORE_CROWD: false
  TEST:
    AP_DEFINITION: voc12
