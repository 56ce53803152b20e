# KITTI to Cityscapes with FCOS, source only.
_BASE_: ../../base/vgg16_fcos.yaml
DATASETS:
  TRAIN: [dgod_kitti_car_train]
  TEST: [dgod_cityscapes_val]
DGOD:
  DATA:
    CLASSES: [car]
