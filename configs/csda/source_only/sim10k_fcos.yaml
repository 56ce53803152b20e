# Sim10k to Cityscapes with FCOS, source only.
_BASE_: ../../base/vgg16_fcos.yaml
DATASETS:
  TRAIN: [dgod_sim10k_train]
  TEST: [dgod_cityscapes_val]
DGOD:
  DATA:
    CLASSES: [car]
