_BASE_: all.yaml
DGOD:
  SECOT:
    PROTOTYPES: false
