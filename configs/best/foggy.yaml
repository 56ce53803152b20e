# Cityscapes to Foggy Cityscapes. Not measured.
_BASE_: da_r50.yaml
DATASETS:
  TRAIN: [dgod_cityscapes_train]
  UNLABELED: [dgod_foggy_cityscapes_train]
  TEST: [dgod_foggy_cityscapes_val]
