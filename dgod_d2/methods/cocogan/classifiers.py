"""Training and inference of the classifiers in the paper's protocol: source, target and oracle."""

import torch
from detectron2.config import CfgNode
from torch import Tensor, nn
from torch.nn import functional as F

from dgod_d2.methods.cocogan.networks import LeNet, to_unit_range

_BATCH_SIZE = 64


def fit_classifier(cfg: CfgNode, images: Tensor, labels: Tensor) -> LeNet:
    """Train a LeNet on uint8 `images` [N, C, 28, 28], with `labels` as class indices [N] or probabilities [N, K]."""
    device, iteration_count = torch.device(cfg.MODEL.DEVICE), cfg.DGOD.COCOGAN.CLASSIFIER_ITER
    torch.manual_seed(max(cfg.SEED, 0))
    classifier = LeNet(len(cfg.DGOD.DATA.CLASSES)).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimizer = torch.optim.Adam(classifier.parameters(), 0.001, fused=True)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, iteration_count)
    # Class-balanced sampling, since a GAN favors some classes. The clamp limits the weight of a rare outlier.
    classes = labels if labels.dim() == 1 else labels.argmax(1)
    weights = 1 / classes.bincount().clamp(min=len(classes) // 200)[classes]
    with torch.enable_grad():
        for indices in torch.multinomial(weights, iteration_count * _BATCH_SIZE, replacement=True).split(_BATCH_SIZE):
            optimizer.zero_grad()
            logits = classifier(to_unit_range(images[indices], device))
            F.cross_entropy(logits, labels[indices].to(device)).backward()
            optimizer.step()
            scheduler.step()
    return classifier.requires_grad_(False)


@torch.no_grad()
def predict_probabilities(classifier: nn.Module, images: Tensor) -> Tensor:
    """Return class probabilities [N, K] on the CPU for uint8 `images` [N, C, 28, 28]."""
    device = next(classifier.parameters()).device
    return torch.cat([classifier(to_unit_range(batch, device)).softmax(1).cpu() for batch in images.split(256)])
