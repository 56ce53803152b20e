# Cityscapes to Foggy Cityscapes with FCOS, trained on the target's labels.
_BASE_: ../source_only/foggy_fcos.yaml
DATASETS:
  TRAIN: [dgod_foggy_cityscapes_train]
