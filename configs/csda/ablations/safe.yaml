_BASE_: ../../small/csda.yaml
DGOD:
  CSDA:
    SGFF_WEIGHT: 0.0
