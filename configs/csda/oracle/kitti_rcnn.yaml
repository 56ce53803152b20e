# KITTI to Cityscapes with Faster R-CNN, trained on the target's labels.
_BASE_: ../source_only/kitti_rcnn.yaml
DATASETS:
  TRAIN: [dgod_cityscapes_train]
