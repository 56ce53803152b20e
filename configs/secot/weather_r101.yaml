# Diverse Weather with SE-COT, the `paper` preset.
# Runs as it is on 1 or 2 GPUs. On 4, add: SOLVER.IMS_PER_BATCH 4 SOLVER.BASE_LR 0.001 SOLVER.STEPS 40000 SOLVER.MAX_ITER 100000
_BASE_: source_only/weather_r101.yaml
MODEL:
  META_ARCHITECTURE: SECoTRCNN
DGOD:
  SECOT:
    STYLES:
      PROMPTS: [weather]
