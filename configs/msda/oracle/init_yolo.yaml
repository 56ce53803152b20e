# INIT (as COCO files at these paths), sunny to rainy, trained on the target's labels.
_BASE_: ../source_only/init_yolo.yaml
DATASETS:
  TRAIN: [datasets/init/rainy_train.json]
