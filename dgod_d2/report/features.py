"""Views of a detector's bottom-up features: a t-SNE of the domains, and heatmaps."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from detectron2.config import CfgNode
from matplotlib import colormaps
from PIL import Image
from sklearn.manifold import TSNE
from torch import Tensor

from dgod_d2.data.records import Record
from dgod_d2.errors import DGODError
from dgod_d2.evaluation.samples import read_thumbnail
from dgod_d2.inference.batching import load_preprocessed_images
from dgod_d2.modeling.acceleration import autocast
from dgod_d2.modeling.backbones.stages import get_stage_shapes
from dgod_d2.modeling.batch import PaddedShape, pack_batch
from dgod_d2.modeling.components import Step
from dgod_d2.modeling.detector import Detector
from dgod_d2.report.images import THUMBNAIL_SIZE, AnnotatedImage

_HEATMAP_STRIDE = 16  # deep enough to respond to objects, and fine enough to resolve small ones
_MIN_POINT_COUNT = 5


def compute_mean_features(cfg: CfgNode, model: Detector, records: Sequence[Record]) -> np.ndarray:
    """Return the last bottom-up stage's features [N, C], averaged over each image."""
    stage = list(get_stage_shapes(model.backbone))[-1]
    return np.stack([feature.mean((1, 2)).numpy() for feature in _iterate_feature_maps(cfg, model, records, stage)])


def compute_embedding(domains: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Map each domain's features [N, C] to points [N, 2] of one joint t-SNE."""
    features = np.concatenate(list(domains.values()))
    if len(features) < _MIN_POINT_COUNT or not np.ptp(features, axis=0).any():
        raise DGODError(f"It needs at least {_MIN_POINT_COUNT} images, with features that differ.")
    points = TSNE(perplexity=min(30, (len(features) - 1) / 3), random_state=0).fit_transform(features)
    ends = np.cumsum([len(domain_features) for domain_features in domains.values()])
    return dict(zip(domains, np.split(points, ends[:-1]), strict=True))


def draw_heatmaps(cfg: CfgNode, model: Detector, records: Sequence[Record]) -> list[AnnotatedImage]:
    """Overlay each record with the L2 norm of its feature vectors, normalized to that image's range."""
    shapes = get_stage_shapes(model.backbone)
    stage = min(shapes, key=lambda name: abs(shapes[name].stride - _HEATMAP_STRIDE))
    heatmaps = []
    for record, feature in zip(records, _iterate_feature_maps(cfg, model, records, stage), strict=True):
        thumbnail = read_thumbnail(cfg, record, THUMBNAIL_SIZE).convert("L").convert("RGB")
        norm_image = Image.fromarray(feature.norm(dim=0).numpy())
        norms = np.asarray(norm_image.resize(thumbnail.size, Image.Resampling.BICUBIC))
        colors = colormaps["inferno"]((norms - norms.min()) / (np.ptp(norms) or 1), bytes=True)[..., :3]
        heatmaps.append(AnnotatedImage.from_record(record, Image.blend(thumbnail, Image.fromarray(colors), 0.65)))
    return heatmaps


def _iterate_feature_maps(cfg: CfgNode, model: Detector, records: Sequence[Record], stage: str) -> Iterator[Tensor]:
    """Yield each record's features [C, H, W], without the padding."""
    stride = get_stage_shapes(model.backbone)[stage].stride
    for view in load_preprocessed_images(cfg, enumerate(records), prefetch_count=1):
        inputs = [view.to_model_input()]
        padded_shape = PaddedShape.from_inputs(inputs, model.backbone.size_divisibility)
        context = Step(pack_batch(inputs, padded_shape, model.device, ()))
        with torch.no_grad(), autocast(model.device, model.bf16):
            model.extract_features(context, 1)
        height, width = (-(-length // stride) for length in view.image.shape[1:])
        feature = context.features[stage][0, :, :height, :width].float().cpu()
        if not feature.isfinite().all():
            raise DGODError("The model's features are not finite.")
        yield feature
