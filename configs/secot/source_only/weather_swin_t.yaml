# Diverse Weather, source only, on Swin-T.
_BASE_: ../../base/swin_t_fpn.yaml
DATASETS:
  TRAIN: [dgod_weather_day_train]
  TEST:
    - dgod_weather_day_test
    - dgod_weather_night_sunny
    - dgod_weather_dusk_rainy
    - dgod_weather_night_rainy
    - dgod_weather_day_foggy
SOLVER:
  IMS_PER_BATCH: 2
  BASE_LR: 0.000025
  STEPS: [80000]
  MAX_ITER: 200000
# The benchmark protocol: drop images without boxes, and train crowd regions as background.
DATALOADER:
  FILTER_EMPTY_ANNOTATIONS: true
DGOD:
  IGNORE_CROWD: false
