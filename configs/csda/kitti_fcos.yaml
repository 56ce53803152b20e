# KITTI to Cityscapes with FCOS.
# Runs as it is on 1 or 2 GPUs. On 4, add: SOLVER.IMS_PER_BATCH 8 SOLVER.BASE_LR 0.005 SOLVER.STEPS 45000 SOLVER.MAX_ITER 50000
_BASE_: source_only/kitti_fcos.yaml
MODEL:
  META_ARCHITECTURE: CSDAFCOS
DATASETS:
  UNLABELED: [dgod_cityscapes_train]
SOLVER:
  IMS_PER_BATCH: 4
DGOD:
  CSDA:
    SCORE_THRESH: 0.5  # as in the R-CNN configs; FCOS's default is 0.25
