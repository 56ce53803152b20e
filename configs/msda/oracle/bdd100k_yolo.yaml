# BDD100K, clear to rainy, trained on the target's labels.
_BASE_: ../source_only/bdd100k_yolo.yaml
DATASETS:
  TRAIN: [dgod_bdd100k_rainy_train]
