CUDNN_BENCHMARK: false
DATALOADER:
  ASPECT_RATIO_GROUPING: true
  FILTER_EMPTY_ANNOTATIONS: true
  NUM_WORKERS: 0
  REPEAT_THRESHOLD: 0.0
  SAMPLER_TRAIN: TrainingSampler
DATASETS:
  PRECOMPUTED_PROPOSAL_TOPK_TEST: 1000
  PRECOMPUTED_PROPOSAL_TOPK_TRAIN: 2000
  PROPOSAL_FILES_TEST: []
  PROPOSAL_FILES_TRAIN: []
  TEST:
  - /data/night.json
  TRAIN:
  - /data/day.json
  UNLABELED:
  - /data/night
DGOD:
  BLOCK_ALIGNMENT:
    ENABLED: true
    FEATURE: ''
    REVERSAL: 0.1
    WEIGHT: 1.0
  CFAR:
    CLUTTER_SIZE: 141
    FALSE_ALARM_RATE: 1.0e-06
    GUARD_SIZE: 101
    JOIN_SIZE: 5
    MIN_AREA: 20
  CLIP:
    NAME: local-dir:tiny_clip
    PRETRAINED: ''
  COCOGAN:
    ALIGNMENT: 0.1
    CLASSIFIER_ITER: 1000
    PAIRS: 20000
    PHOTOS: bsds500
    SHEET_PERIOD: 500
    SOURCE_DOMAIN: grey
    SPECTRAL_NORM: false
    TARGET_DOMAIN: negative
    TARGET_FROM_SOURCE: false
    WIDTH: 128
  COMPONENTS: []
  COMPOSITES:
    ANGLE: 30.0
    FRACTION: 1.0
    MIN_SCALE: 1.0
    SEA: ''
    SHIFT: 0.1
  CSDA:
    BACKGROUND_THRESH: 0.5
    BETA: 20.0
    FEATURES: []
    INSTANCE_WEIGHT: 1.0
    INSTANCE_WIDTH: 1024
    NODES: 100
    PIXEL_WEIGHT: 1.0
    PIXEL_WIDTH: 512
    REVERSAL: 0.1
    SAFE_WEIGHT: 0.2
    SCALE_WEIGHTS:
    - 0.01
    - 0.05
    - 0.1
    SCORE_THRESH: 0.5
    SGFF_WEIGHT: 1.0
    START: 0.0
  DATA:
    ALIASES:
    - - pedestrian
      - person
    - - bike
      - bicycle
    - - motor
      - motorcycle
    - - motorbike
      - motorcycle
    - - aeroplane
      - airplane
    - - plane
      - airplane
    - - sofa
      - couch
    - - tvmonitor
      - tv
    CLASSES:
    - ball
    - crate
    LABELED_TARGET: []
  EMA:
    DECAY: 0.999
    ENABLED: true
  FAST:
    BF16: false
    COMPILE_MIN_ITER: 5000
    ENABLED: true
  FCOS:
    IN_FEATURES:
    - p3
    - p4
    - p5
    - p6
    - p7
    NMS_THRESH: 0.6
    NUM_CONVS: 4
    REACH: 8.0
  FPN_P6P7: false
  LOADER:
    TARGET_FRACTION: 0.5
  MEAN_TEACHER:
    SCORE_THRESH: 0.8
    SOFT: false
    START: 0.5
    STRETCH: 1.5
    TEMPERATURE: 1.0
  MONITOR:
    IMAGES: 100
    PICTURE_PERIOD: 250
  MOSAIC:
    PROB: 0.5
  MSDA:
    CONSISTENCY_WEIGHT: 0.1
    FEATURES: []
    INSTANCE_WEIGHT: 1.0
    REVERSAL: 0.1
    START: 0.0
    WEIGHT: 1.0
  ONNX_SIZE: []
  OSGAN:
    BASE_LR: 0.0002
    BLOCKS: 8
    CHECKPOINT_PERIOD: 500
    CROPS_PER_IMAGE: 1
    CROP_SIZE: 256
    CYCLE_POOL: 1
    CYCLE_WEIGHT: 10.0
    DISCRIMINATOR_LAYERS: 3
    ENABLED: true
    GREY: false
    IMS_PER_BATCH: 8
    INSTANCE_NORM: true
    MAX_ITER: 50000
    RADAR_MODEL: false
    RESIDUAL: false
    SALIENT_FRACTION: 0.0
    SKIP: true
    WIDTH: 64
  RELIGHTING:
    SHARE: 0.333
    START: 0.0
  SCENES:
    MAX_SHRINK: 4.0
    MIN_VISIBLE: 0.3
    OVERLAP: 0.25
    RESOLUTION: 0.0
    SOURCE:
      BANDS: []
      LAND_MASK: ''
      NODATA: null
      RESOLUTION: 0.0
      VALUES: linear
    SOURCE_TESTS: []
    TARGET:
      BANDS: []
      LAND_MASK: ''
      NODATA: null
      RESOLUTION: 0.0
      VALUES: linear
    TILE_SIZE: 0
  SECOT:
    BANK: ''
    DISENTANGLE: false
    EXTRACTORS:
      CONTENT_KERNELS: &id001
      - 1
      - 3
      - 1
      STYLE_KERNELS: *id001
      WIDTH: 64
    LAYER: res2
    LOSSES:
      CONTENT_DISTANCE: cosine
      POSITIVE: style
      TEMPERATURE: 1.0
      WEIGHT: 1.0
    PROTOTYPES: false
    RESTYLE: true
    RESTYLE_PROB: 0.5
    START: 0.5
    STRENGTH:
    - 0.4
    - 1.0
    STYLES:
      AT_ONCE: 2
      BASE_LR: 0.1
      COUNT: 2
      DEPTH: 3
      IMAGES: 2
      IMAGES_PER_STEP: 1
      OBJECTIVE: direction
      OPTIMIZER: Adam
      PROMPTS:
      - weather
      - art
      REACH: 10.0
      SPACE: pixels
      STEPS: 2
      WEIGHT_DECAY: 0.0
  SELF_TRAINING:
    ENABLED: true
    FRACTIONS:
    - 0.5
    - 0.7
    - 0.9
    - 1.0
    KEEP_ALIGNMENT: false
    KEEP_SOURCE: true
    LABELER: ''
    LABELER_ROUNDS: 1
    SCORE_THRESH: 0.8
    SMOOTHING: 0.1
    START: 0.5
    STOP_WHEN_ALL_IN: false
  SOLVER:
    ACCUMULATE: 1
    CLIP_NORM: 0.0
    MAX_BAD_STEPS: 20
    OPTIMIZER: SGD
    TRUNK_LR_FACTOR: 1.0
  STRONG:
    BLUR_MAX_SIGMA: 2.0
    BLUR_PROB: 0.5
    ERASE_MAX_SIDE: 0.3
    ERASE_PROB: 0.5
    GREY_PROB: 0.2
    JITTER: 0.4
    JITTER_PROB: 0.8
    START: 0.0
  TEST:
    AP_DEFINITION: ''
    BATCH_SIZE: 0
    IOU_THRESH: 0.5
    SCORE_THRESH: 0.5
  TIMM:
    NAME: resnet18.tv_in1k
    OUT_FEATURES:
    - res4
    PRETRAINED: false
  YOLO:
    ANCHORS:
    - - 12
      - 16
    - - 19
      - 36
    - - 40
      - 28
    - - 36
      - 75
    - - 76
      - 55
    - - 72
      - 146
    - - 142
      - 110
    - - 192
      - 243
    - - 459
      - 401
    ANCHOR_THRESH: 0.213
    BLOCK_CONVS: 5
    BOX_WEIGHT: 2.0
    FIT_ANCHORS: false
    IGNORE_THRESH: 0.7
    IN_FEATURES:
    - res3
    - res4
    - res5
    NMS_THRESH: 0.6
    WIDTH: 128
  ZOOM:
    ENABLED: false
    ON_OBJECT_PROB: 0.7
    RANGE:
    - 0.7
    - 1.5
    WINDOW: 0.7
GLOBAL:
  HACK: 1.0
INPUT:
  CROP:
    ENABLED: false
    SIZE:
    - 0.9
    - 0.9
    TYPE: relative_range
  FORMAT: RGB
  MASK_FORMAT: polygon
  MAX_SIZE_TEST: 416
  MAX_SIZE_TRAIN: 416
  MIN_SIZE_TEST: 64
  MIN_SIZE_TRAIN:
  - 64
  MIN_SIZE_TRAIN_SAMPLING: choice
  RANDOM_FLIP: horizontal
MODEL:
  ANCHOR_GENERATOR:
    ANGLES:
    - - -90
      - 0
      - 90
    ASPECT_RATIOS:
    - - 0.5
      - 1.0
      - 2.0
    NAME: DefaultAnchorGenerator
    OFFSET: 0.0
    SIZES:
    - - 16
  BACKBONE:
    FREEZE_AT: 0
    NAME: build_resnet_backbone
  DEVICE: cpu
  FPN:
    FUSE_TYPE: sum
    IN_FEATURES:
    - res2
    - res3
    - res4
    - res5
    NORM: ''
    OUT_CHANNELS: 64
  KEYPOINT_ON: false
  LOAD_PROPOSALS: false
  MASK_ON: false
  META_ARCHITECTURE: SECoTRCNN
  PANOPTIC_FPN:
    COMBINE:
      ENABLED: true
      INSTANCES_CONFIDENCE_THRESH: 0.5
      OVERLAP_THRESH: 0.5
      STUFF_AREA_LIMIT: 4096
    INSTANCE_LOSS_WEIGHT: 1.0
  PIXEL_MEAN:
  - 123.675
  - 116.28
  - 103.53
  PIXEL_STD:
  - 58.395
  - 57.12
  - 57.375
  PROPOSAL_GENERATOR:
    MIN_SIZE: 0
    NAME: RPN
  RESNETS:
    DEFORM_MODULATED: false
    DEFORM_NUM_GROUPS: 1
    DEFORM_ON_PER_STAGE:
    - false
    - false
    - false
    - false
    DEPTH: 50
    NORM: FrozenBN
    NUM_GROUPS: 1
    OUT_FEATURES:
    - res2
    RES2_OUT_CHANNELS: 8
    RES5_DILATION: 1
    STEM_OUT_CHANNELS: 4
    STRIDE_IN_1X1: true
    WIDTH_PER_GROUP: 2
  RETINANET:
    BBOX_REG_LOSS_TYPE: smooth_l1
    BBOX_REG_WEIGHTS: &id003
    - 1.0
    - 1.0
    - 1.0
    - 1.0
    FOCAL_LOSS_ALPHA: 0.25
    FOCAL_LOSS_GAMMA: 2.0
    IN_FEATURES:
    - p3
    - p4
    - p5
    - p6
    - p7
    IOU_LABELS:
    - 0
    - -1
    - 1
    IOU_THRESHOLDS:
    - 0.4
    - 0.5
    NMS_THRESH_TEST: 0.5
    NORM: ''
    NUM_CLASSES: 2
    NUM_CONVS: 4
    PRIOR_PROB: 0.01
    SCORE_THRESH_TEST: 0.05
    SMOOTH_L1_LOSS_BETA: 0.1
    TOPK_CANDIDATES_TEST: 1000
  ROI_BOX_CASCADE_HEAD:
    BBOX_REG_WEIGHTS:
    - &id002
      - 10.0
      - 10.0
      - 5.0
      - 5.0
    - - 20.0
      - 20.0
      - 10.0
      - 10.0
    - - 30.0
      - 30.0
      - 15.0
      - 15.0
    IOUS:
    - 0.5
    - 0.6
    - 0.7
  ROI_BOX_HEAD:
    BBOX_REG_LOSS_TYPE: smooth_l1
    BBOX_REG_LOSS_WEIGHT: 1.0
    BBOX_REG_WEIGHTS: *id002
    CLS_AGNOSTIC_BBOX_REG: false
    CONV_DIM: 256
    FC_DIM: 16
    NAME: FastRCNNConvFCHead
    NORM: ''
    NUM_CONV: 0
    NUM_FC: 2
    POOLER_RESOLUTION: 3
    POOLER_SAMPLING_RATIO: 0
    POOLER_TYPE: ROIAlignV2
    SMOOTH_L1_BETA: 0.0
    TRAIN_ON_PRED_BOXES: false
  ROI_HEADS:
    BATCH_SIZE_PER_IMAGE: 8
    IN_FEATURES:
    - res2
    IOU_LABELS:
    - 0
    - 1
    IOU_THRESHOLDS:
    - 0.5
    NAME: DomainROIHeads
    NMS_THRESH_TEST: 0.5
    NUM_CLASSES: 2
    POSITIVE_FRACTION: 0.25
    PROPOSAL_APPEND_GT: true
    SCORE_THRESH_TEST: 0.0
  ROI_KEYPOINT_HEAD:
    CONV_DIMS:
    - 512
    - 512
    - 512
    - 512
    - 512
    - 512
    - 512
    - 512
    LOSS_WEIGHT: 1.0
    MIN_KEYPOINTS_PER_IMAGE: 1
    NAME: KRCNNConvDeconvUpsampleHead
    NORMALIZE_LOSS_BY_VISIBLE_KEYPOINTS: true
    NUM_KEYPOINTS: 17
    POOLER_RESOLUTION: 14
    POOLER_SAMPLING_RATIO: 0
    POOLER_TYPE: ROIAlignV2
  ROI_MASK_HEAD:
    CLS_AGNOSTIC_MASK: false
    CONV_DIM: 256
    NAME: MaskRCNNConvUpsampleHead
    NORM: ''
    NUM_CONV: 0
    POOLER_RESOLUTION: 14
    POOLER_SAMPLING_RATIO: 0
    POOLER_TYPE: ROIAlignV2
  RPN:
    BATCH_SIZE_PER_IMAGE: 256
    BBOX_REG_LOSS_TYPE: smooth_l1
    BBOX_REG_LOSS_WEIGHT: 1.0
    BBOX_REG_WEIGHTS: *id003
    BOUNDARY_THRESH: -1
    CONV_DIMS:
    - -1
    HEAD_NAME: StandardRPNHead
    IN_FEATURES:
    - res2
    IOU_LABELS:
    - 0
    - -1
    - 1
    IOU_THRESHOLDS:
    - 0.3
    - 0.7
    LOSS_WEIGHT: 1.0
    NMS_THRESH: 0.7
    POSITIVE_FRACTION: 0.5
    POST_NMS_TOPK_TEST: 10
    POST_NMS_TOPK_TRAIN: 20
    PRE_NMS_TOPK_TEST: 1000
    PRE_NMS_TOPK_TRAIN: 1000
    SMOOTH_L1_BETA: 0.0
  SEM_SEG_HEAD:
    COMMON_STRIDE: 4
    CONVS_DIM: 128
    IGNORE_VALUE: 255
    IN_FEATURES:
    - p2
    - p3
    - p4
    - p5
    LOSS_WEIGHT: 1.0
    NAME: SemSegFPNHead
    NORM: GN
    NUM_CLASSES: 54
  WEIGHTS: ''
OUTPUT_DIR: table/secot/seed_1
SEED: 1
SOLVER:
  AMP:
    ENABLED: false
  BASE_LR: 0.01
  BIAS_LR_FACTOR: 1.0
  CHECKPOINT_PERIOD: 250
  CLIP_GRADIENTS:
    CLIP_TYPE: value
    CLIP_VALUE: 1.0
    ENABLED: false
    NORM_TYPE: 2.0
  GAMMA: 0.1
  IMS_PER_BATCH: 2
  LR_SCHEDULER_NAME: WarmupMultiStepLR
  MAX_ITER: 8
  MOMENTUM: 0.9
  NESTEROV: false
  REFERENCE_WORLD_SIZE: 0
  STEPS: []
  WARMUP_FACTOR: 0.001
  WARMUP_ITERS: 1
  WARMUP_METHOD: linear
  WEIGHT_DECAY: 0.0001
  WEIGHT_DECAY_BIAS: null
  WEIGHT_DECAY_NORM: 0.0
TEST:
  AUG:
    ENABLED: false
    FLIP: true
    MAX_SIZE: 4000
    MIN_SIZES:
    - 400
    - 500
    - 600
    - 700
    - 800
    - 900
    - 1000
    - 1100
    - 1200
  DETECTIONS_PER_IMAGE: 100
  EVAL_PERIOD: 0
  EXPECTED_RESULTS: []
  KEYPOINT_OKS_SIGMAS: []
  PRECISE_BN:
    ENABLED: false
    NUM_ITER: 200
VERSION: 2
VIS_PERIOD: 0
