# OSGAN without composites.
_BASE_: pixels.yaml
DGOD:
  COMPOSITES:
    FRACTION: 0.0
OUTPUT_DIR: output/progressive_osgan
