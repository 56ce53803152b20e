# INIT (as COCO files at these paths), sunny to rainy.
# Runs as it is on 1, 2 or 4 GPUs. If it does not fit, add DGOD.SOLVER.ACCUMULATE 2 or 4.
_BASE_: source_only/init_yolo.yaml
MODEL:
  META_ARCHITECTURE: MSDAYOLO
DATASETS:
  UNLABELED: [datasets/init/rainy_train.json]
SOLVER:
  IMS_PER_BATCH: 32
