# The small recipe with FCOS: source only.
_BASE_: source_rcnn.yaml
MODEL:
  META_ARCHITECTURE: DomainFCOS
  FPN:
    IN_FEATURES: [res3, res4, res5]
DGOD:
  FCOS:
    IN_FEATURES: [p3, p4, p5, p6]
    NUM_CONVS: 2
