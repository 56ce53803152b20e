# Sim10k to Cityscapes with FCOS, trained on the target's labels.
_BASE_: ../source_only/sim10k_fcos.yaml
DATASETS:
  TRAIN: [dgod_cityscapes_train]
