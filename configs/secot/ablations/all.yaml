# The `paper` preset with a smaller bank, from halfway.
_BASE_: baseline.yaml
MODEL:
  META_ARCHITECTURE: SECoTRCNN
DGOD:
  SECOT:
    START: 0.5
    STRENGTH: [0.0, 0.5]
    STYLES:
      COUNT: 16
      STEPS: 30
      IMAGES: 16
      AT_ONCE: 4
