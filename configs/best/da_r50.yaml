# small/best_da.yaml's recipe on the same detector, for 1 to 8 GPUs. Not measured.
_BASE_: dg_r50.yaml
SOLVER:
  IMS_PER_BATCH: 24
DGOD:
  COMPONENTS: [MeanTeacher, Relighting, StrongAugmentation]
  RELIGHTING:
    START: 0.25
  STRONG:
    START: 0.5
    BLUR_PROB: 0.0
    ERASE_PROB: 0.0
  LOADER:
    TARGET_FRACTION: 0.333
