# Diverse Weather, source only, on CLIP RN101.
_BASE_: weather_r50.yaml
DGOD:
  CLIP:
    NAME: RN101-quickgelu
