# Preprocessing of CLIP's weights.
VERSION: 2
MODEL:
  META_ARCHITECTURE: DomainRCNN
  PIXEL_MEAN: [122.771, 116.746, 104.094]
  PIXEL_STD: [68.501, 66.632, 70.323]
INPUT:
  FORMAT: RGB
DATALOADER:
  FILTER_EMPTY_ANNOTATIONS: false
  NUM_WORKERS: 8  # Detectron2's four cannot feed the fast step
