# Preprocessing of timm's ImageNet weights.
VERSION: 2
MODEL:
  META_ARCHITECTURE: DomainRCNN
  PIXEL_MEAN: [123.675, 116.28, 103.53]
  PIXEL_STD: [58.395, 57.12, 57.375]
INPUT:
  FORMAT: RGB
DATALOADER:
  FILTER_EMPTY_ANNOTATIONS: false
  NUM_WORKERS: 8  # Detectron2's four cannot feed the fast step
