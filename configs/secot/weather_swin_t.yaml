# Diverse Weather with SE-COT. Swin-T has no CLIP tail, so the styles act on pixels.
# Runs as it is on 1 or 2 GPUs. On 4, add: SOLVER.IMS_PER_BATCH 4 SOLVER.BASE_LR 0.00005 SOLVER.STEPS 40000 SOLVER.MAX_ITER 100000
_BASE_: source_only/weather_swin_t.yaml
MODEL:
  META_ARCHITECTURE: SECoTRCNN
DGOD:
  SECOT:
    RESTYLE_PROB: 0.5
    STRENGTH: [0.4, 1.0]
    STYLES:
      PROMPTS: [weather]
      SPACE: pixels
      OBJECTIVE: direction
      REACH: 10.0
      OPTIMIZER: Adam
      BASE_LR: 0.1
      WEIGHT_DECAY: 0.0
      STEPS: 20
