# VOC to art. Not measured.
_BASE_: dg_r50.yaml
DATASETS:
  TRAIN: [dgod_voc2007_trainval, dgod_voc2012_trainval]
  TEST: [dgod_voc2007_test, dgod_clipart_all, dgod_watercolor_test, dgod_comic_test]
