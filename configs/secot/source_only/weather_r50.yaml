# Diverse Weather, source only, on CLIP RN50.
_BASE_: ../../base/clip_c4.yaml
DATASETS:
  TRAIN: [dgod_weather_day_train]
  TEST:
    - dgod_weather_day_test
    - dgod_weather_night_sunny
    - dgod_weather_dusk_rainy
    - dgod_weather_night_rainy
    - dgod_weather_day_foggy
# The benchmark protocol: drop images without boxes, and train crowd regions as background.
DATALOADER:
  FILTER_EMPTY_ANNOTATIONS: true
DGOD:
  IGNORE_CROWD: false
