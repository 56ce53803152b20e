# BDD100K, clear to rainy.
# Runs as it is on 1, 2 or 4 GPUs. If it does not fit, add DGOD.SOLVER.ACCUMULATE 2 or 4.
_BASE_: source_only/bdd100k_yolo.yaml
MODEL:
  META_ARCHITECTURE: MSDAYOLO
DATASETS:
  UNLABELED: [dgod_bdd100k_rainy_train]
SOLVER:
  IMS_PER_BATCH: 32
