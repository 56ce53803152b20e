"""The coupled networks, after CoGAN (Liu and Tuzel, NIPS 2016). Images are 28 x 28, in [-1, 1]."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dgod_d2.modeling.class_layouts import ClassLayout
from dgod_d2.modeling.layers import EdgePaddedConv, UpConv

_NOISE_DIM = 100
_FEATURE_DIM = 500
_STYLE_DIM = 8


class CoupledGenerators(nn.Module):
    """
    Four shared transposed convolutions generate the content, and one head per domain its appearance.

    Args:
        channels: the image channel count of "source" and "target".
        width: the channel count of the last shared layer.
        from_source: whether the target head reads the source image instead of the last shared layer.
    """

    def __init__(self, channels: dict[str, int], width: int, from_source: bool) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        in_channels = _NOISE_DIM
        for outputs in (8 * width, 4 * width, 2 * width, width):
            shape = (3, 2, 1) if layers else (4, 1, 0)
            # Always batch statistics: running statistics fit neither EMA weights nor a changing generator.
            norm = nn.BatchNorm2d(outputs, track_running_stats=False)
            layers += [UpConv(in_channels, outputs, *shape), norm, nn.LeakyReLU(0.2)]
            in_channels = outputs
        self.first, self.shared = layers[0], nn.Sequential(*layers[1:])
        # Equivalent to a one-hot task input to the first layer, where it would be 1 weak input among 100.
        self.task = nn.Embedding(2, 8 * width * 4 * 4)
        nn.init.normal_(self.task.weight, std=0.1)
        self.source_head = UpConv(width, channels["source"], 6, 1, 1)
        outputs = channels["target"]
        self.target_head = Restyler(channels["source"], outputs) if from_source else UpConv(width, outputs, 6, 1, 1)

    def forward(self, count: int) -> dict[str, Tensor]:
        """Return images [2 * count, C, 28, 28] by domain: `count` of the unrelated task, then of the relevant task."""
        tasks = make_task_labels(count, self.task.weight.device)
        start = self.first(torch.randn(len(tasks), _NOISE_DIM, 1, 1, device=tasks.device))
        content = self.shared(start + self.task(tasks).view(start.shape))
        source = self.source_head(content).float().tanh()
        # Without the detach, the source image could encode hidden signals that only the unrelated task has.
        head_input = source.detach() if isinstance(self.target_head, Restyler) else content
        return {"source": source, "target": self.target_head(head_input).float().tanh()}


class Restyler(nn.Module):
    """A target head with a 5 x 5 receptive field on the source image, so that its mapping is task-independent."""

    def __init__(self, inputs: int, outputs: int, width: int = 16) -> None:
        super().__init__()
        self.look = EdgePaddedConv(inputs, width, 3, padding=1, padding_mode="replicate")
        self.style = nn.Linear(_STYLE_DIM, width)
        self.paint = nn.Sequential(
            nn.LeakyReLU(0.2),
            EdgePaddedConv(width, width, 3, padding=1, padding_mode="replicate"),
            nn.LeakyReLU(0.2),
            nn.Conv2d(width, outputs, 1),
        )

    def forward(self, images: Tensor) -> Tensor:
        """Map source `images` [N, C, H, W] to target images before the tanh."""
        # Smooth noise models what the source image does not determine, such as the background.
        noise = torch.randn(len(images), 1, 1, _STYLE_DIM, device=images.device)
        noise = noise + 0.5 * torch.randn(len(images), 4, 4, _STYLE_DIM, device=images.device)
        style = F.interpolate(self.style(noise).permute(0, 3, 1, 2), images.shape[-2:], mode="bilinear")
        return self.paint(self.look(images) + style)


class CoupledDiscriminators(nn.Module):
    """
    One first convolution per domain, then shared layers. Only the output layer is conditioned on the task, so that the
    features can be aligned between tasks.

    Args:
        channels: the image channel count by domain.
        aligned: whether to build the task classifiers.
        spectral_norm: whether to apply spectral normalization.
    """

    def __init__(self, channels: dict[str, int], aligned: bool, spectral_norm: bool) -> None:
        super().__init__()
        self.stems = nn.ModuleDict({name: _build_conv_block(count) for name, count in channels.items()})
        self.shared = _build_shared_layers()
        self.judges = nn.Linear(_FEATURE_DIM, 2)
        for layer in list(self.modules()) if spectral_norm else ():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                nn.utils.parametrizations.spectral_norm(layer)
        self.task_classifiers = nn.ModuleDict({name: nn.Linear(_FEATURE_DIM, 1) for name in channels if aligned})

    def extract_features(self, images: dict[str, Tensor]) -> dict[str, Tensor]:
        """Map `images` [N, C, 28, 28] to features [N, 500], both by domain."""
        stems = [self.stems[name](batch) for name, batch in images.items()]
        return dict(zip(images, self.shared(torch.cat(stems)).split([len(stem) for stem in stems]), strict=True))

    def compute_real_logits(self, features: Tensor, tasks: Tensor) -> Tensor:
        """Return the logit [N] that each row of `features` [N, 500] is a real image of its task in `tasks` [N]."""
        return self.judges(features).float().gather(1, tasks[:, None])[:, 0]


class LeNet(nn.Sequential):
    """Accepts grayscale or color images, so that a source classifier can be evaluated on any target domain."""

    def __init__(self, class_count: int) -> None:
        super().__init__(_build_conv_block(3), _build_shared_layers(), nn.Linear(_FEATURE_DIM, class_count))
        self.class_layouts = {"2": ClassLayout()}

    def forward(self, images: Tensor) -> Tensor:
        """Return class logits [N, K] for `images` [N, 1 or 3, 28, 28]."""
        return super().forward(images.expand(-1, 3, -1, -1))


def make_task_labels(count: int, device: torch.device) -> Tensor:
    """Return [2 * count] labels: `count` zeros for the unrelated task, then `count` ones for the relevant task."""
    return torch.arange(2 * count, device=device) // count


def to_unit_range(images: Tensor, device: torch.device) -> Tensor:
    """Move uint8 `images` to `device` and scale them to [-1, 1]."""
    return images.to(device) / 127.5 - 1


def to_bytes(images: Tensor) -> Tensor:
    """Convert `images` in [-1, 1] to uint8."""
    return ((images + 1) * 127.5).round().byte()


def _build_conv_block(in_channels: int, out_channels: int = 20) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(in_channels, out_channels, 5), nn.MaxPool2d(2), nn.LeakyReLU(0.2))


def _build_shared_layers() -> nn.Module:
    return nn.Sequential(*_build_conv_block(20, 50), nn.Flatten(), nn.Linear(800, _FEATURE_DIM), nn.LeakyReLU(0.2))
