# The ablation without the task classifiers.
_BASE_: grey_to_negative.yaml
DGOD:
  COCOGAN:
    ALIGNMENT: 0.0
