# The same without label smoothing.
_BASE_: rst_proposal_smooth.yaml
DGOD:
  SELF_TRAINING:
    SMOOTHING: 0.0
OUTPUT_DIR: output/progressive_rst_proposal
