# Cityscapes to Foggy Cityscapes with Faster R-CNN, trained on the target's labels.
_BASE_: ../source_only/foggy_rcnn.yaml
DATASETS:
  TRAIN: [dgod_foggy_cityscapes_train]
