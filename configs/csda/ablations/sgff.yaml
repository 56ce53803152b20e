_BASE_: ../../small/csda.yaml
DGOD:
  CSDA:
    SAFE_WEIGHT: 0.0
