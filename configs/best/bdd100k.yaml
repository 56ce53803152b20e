# BDD100K, clear to rainy. Not measured.
_BASE_: da_r50.yaml
DATASETS:
  TRAIN: [dgod_bdd100k_clear_train]
  UNLABELED: [dgod_bdd100k_rainy_train]
  TEST: [dgod_bdd100k_rainy_val]
