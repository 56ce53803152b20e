_BASE_: all.yaml
DGOD:
  SECOT:
    DISENTANGLE: false
