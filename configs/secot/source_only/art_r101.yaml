# VOC to art, source only, on CLIP RN101.
_BASE_: art_r50.yaml
DGOD:
  CLIP:
    NAME: RN101-quickgelu
