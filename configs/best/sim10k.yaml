# Sim10k to Cityscapes. Not measured.
_BASE_: da_r50.yaml
DATASETS:
  TRAIN: [dgod_sim10k_train]
  UNLABELED: [dgod_cityscapes_train]
  TEST: [dgod_cityscapes_val]
DGOD:
  DATA:
    CLASSES: [car]
