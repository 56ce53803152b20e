# KITTI to Cityscapes with Faster R-CNN, source only.
_BASE_: ../../base/vgg16.yaml
DATASETS:
  TRAIN: [dgod_kitti_car_train]
  TEST: [dgod_cityscapes_val]
INPUT:
  MIN_SIZE_TRAIN: [480, 544, 600, 672, 736]
SOLVER:
  IMS_PER_BATCH: 2
  BASE_LR: 0.0025
# The benchmark protocol: drop images without boxes, and train crowd regions as background.
DATALOADER:
  FILTER_EMPTY_ANNOTATIONS: true
DGOD:
  IGNORE_CROWD: false
  DATA:
    CLASSES: [car]
