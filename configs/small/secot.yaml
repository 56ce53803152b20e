# The small recipe. From halfway, half of its images take a pixel style learned from weather and art prompts.
_BASE_: source.yaml
MODEL:
  META_ARCHITECTURE: SECoTRCNN
DGOD:
  SECOT:
    START: 0.5
    DISENTANGLE: false
    PROTOTYPES: false
    RESTYLE_PROB: 0.5
    STRENGTH: [0.4, 1.0]
    STYLES:
      SPACE: pixels
      PROMPTS: [weather, art]
      COUNT: 48
      OBJECTIVE: direction
      REACH: 10.0
      OPTIMIZER: Adam
      BASE_LR: 0.1
      WEIGHT_DECAY: 0.0
      STEPS: 20
      IMAGES: 32
      IMAGES_PER_STEP: 1
      AT_ONCE: 8
