# KITTI to Cityscapes with Faster R-CNN.
# Runs as it is on 1 or 2 GPUs. On 4, add: SOLVER.IMS_PER_BATCH 8 SOLVER.BASE_LR 0.005 SOLVER.STEPS 25000 SOLVER.MAX_ITER 35000
_BASE_: source_only/kitti_rcnn.yaml
MODEL:
  META_ARCHITECTURE: CSDARCNN
  ROI_HEADS:
    NAME: CSDAROIHeads
DATASETS:
  UNLABELED: [dgod_cityscapes_train]
SOLVER:
  IMS_PER_BATCH: 4
