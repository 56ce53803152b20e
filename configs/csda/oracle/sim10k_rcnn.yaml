# Sim10k to Cityscapes with Faster R-CNN, trained on the target's labels.
_BASE_: ../source_only/sim10k_rcnn.yaml
DATASETS:
  TRAIN: [dgod_cityscapes_train]
