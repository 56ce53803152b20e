# DA-Faster (Chen et al., CVPR 2018), the classic baseline. Its baselines are foggy_rcnn.yaml in ../csda/source_only and oracle.
# Runs as it is on 1 or 2 GPUs. On 4, add: SOLVER.IMS_PER_BATCH 8 SOLVER.BASE_LR 0.005 SOLVER.STEPS 25000 SOLVER.MAX_ITER 35000
_BASE_: ../csda/foggy_rcnn.yaml
MODEL:
  META_ARCHITECTURE: MSDARCNN
  ROI_HEADS:
    NAME: MSDAROIHeads
DGOD:
  MSDA:
    FEATURES: [res4]
