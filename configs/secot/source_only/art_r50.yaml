# VOC to art, source only, on CLIP RN50.
_BASE_: ../../base/clip_c4.yaml
DATASETS:
  TRAIN: [dgod_voc2007_trainval, dgod_voc2012_trainval]
  TEST: [dgod_voc2007_test, dgod_clipart_all, dgod_watercolor_test, dgod_comic_test]
# The benchmark protocol: drop images without boxes, and train crowd regions as background.
DATALOADER:
  FILTER_EMPTY_ANNOTATIONS: true
DGOD:
  IGNORE_CROWD: false
