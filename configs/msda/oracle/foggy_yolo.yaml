# Cityscapes to Foggy Cityscapes, trained on the target's labels.
_BASE_: ../source_only/foggy_yolo.yaml
DATASETS:
  TRAIN: [dgod_foggy_cityscapes_train]
