_BASE_: chain.yaml
DGOD:
  SECOT:
    STYLES:
      DEPTH: 1
