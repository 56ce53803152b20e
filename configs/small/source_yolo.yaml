# The small recipe with a narrow YOLOv4 neck and head: source only.
_BASE_: source_rcnn.yaml
MODEL:
  META_ARCHITECTURE: DomainYOLO
  BACKBONE:
    NAME: build_timm_backbone
DGOD:
  TIMM:
    OUT_FEATURES: [res3, res4, res5]
  YOLO:
    WIDTH: 32
    BLOCK_CONVS: 3
    FIT_ANCHORS: true
    ANCHOR_THRESH: 0.5
    NMS_THRESH: 0.5
