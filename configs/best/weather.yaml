# Diverse Weather. Not measured.
_BASE_: dg_r50.yaml
DATASETS:
  TRAIN: [dgod_weather_day_train]
  TEST:
    - dgod_weather_day_test
    - dgod_weather_night_sunny
    - dgod_weather_dusk_rainy
    - dgod_weather_night_rainy
    - dgod_weather_day_foggy
