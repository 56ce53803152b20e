# VOC to art, source only, on Swin-T.
_BASE_: ../../base/swin_t_fpn.yaml
DATASETS:
  TRAIN: [dgod_voc2007_trainval, dgod_voc2012_trainval]
  TEST: [dgod_voc2007_test, dgod_clipart_all, dgod_watercolor_test, dgod_comic_test]
SOLVER:
  IMS_PER_BATCH: 2
  BASE_LR: 0.000025
  STEPS: [80000]
  MAX_ITER: 200000
# The benchmark protocol: drop images without boxes, and train crowd regions as background.
DATALOADER:
  FILTER_EMPTY_ANNOTATIONS: true
DGOD:
  IGNORE_CROWD: false
