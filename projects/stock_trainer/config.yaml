# Any method's config can be the base. This one aligns features and then self-trains.
_BASE_: ../../configs/demo/adapted.yaml
MODEL:
  BACKBONE:
    NAME: build_my_backbone
DATASETS:
  TRAIN: [my_day]
  UNLABELED: [my_night]
  TEST: [my_test]
DGOD:
  COMPONENTS: [MatchMeans, SelfTraining]
OUTPUT_DIR: output/stock_trainer
