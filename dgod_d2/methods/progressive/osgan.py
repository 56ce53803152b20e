"""OSGAN: a cycle-consistent GAN whose generator has a skip connection (Shi et al., TGRS 2022, section 3.1.2)."""

from functools import partial
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from torch import Tensor, nn
from torch.nn import functional as F

from dgod_d2.config import batch_size, config_section, declare_condition, require_range, scales_with_ranks, step_count
from dgod_d2.engine.gan_training import GANModel
from dgod_d2.methods.progressive.radar import simulate_radar_image
from dgod_d2.modeling.acceleration import accelerate_training, autocast, get_memory_format, uses_bf16
from dgod_d2.modeling.components import uses_component
from dgod_d2.modeling.layers import EdgePaddedConv, InstanceNorm, UpConv


@config_section
def add_osgan_config(cfg: CfgNode) -> None:
    """OSGAN, the pixel level of progressive transfer: a CycleGAN that translates source images to the target domain."""
    gan_cfg = cfg.DGOD.OSGAN = CfgNode()
    gan_cfg.ENABLED = True  # False trains the detector on untranslated source images
    gan_cfg.SKIP = True  # concatenate the encoder's output to the decoder's input; False gives plain CycleGAN
    gan_cfg.WIDTH = 64  # the channel count of the first layer of each generator and discriminator
    gan_cfg.BLOCKS = 8  # the number of residual blocks in each generator
    gan_cfg.DISCRIMINATOR_LAYERS = 3  # the number of stride-2 layers; 3 gives the 70 x 70 PatchGAN
    gan_cfg.INSTANCE_NORM = True  # needs a CROP_SIZE near the image size, or statistics differ in translation
    gan_cfg.RESIDUAL = False  # generate a zero-initialized change to the input, which keeps objects in position
    gan_cfg.GREY = False  # translate only brightness; learning to discard color would take most of a short run
    gan_cfg.RADAR_MODEL = False  # generate reflectivity, to which a fixed model adds ship echoes, blur and speckle
    gan_cfg.CYCLE_WEIGHT = 10.0  # the weight of the L1 cycle consistency loss
    gan_cfg.CYCLE_POOL = 1  # the cycle loss's pooling size, since speckle cannot be reconstructed per pixel
    gan_cfg.BASE_LR = 0.0002  # Adam's learning rate, which decays to 0 over the second half of training
    gan_cfg.MAX_ITER = 50000  # the number of GAN training iterations
    gan_cfg.CHECKPOINT_PERIOD = 500  # iterations between GAN checkpoints
    gan_cfg.IMS_PER_BATCH = 8  # images per iteration, over both domains and all ranks
    gan_cfg.CROP_SIZE = 256  # the side length of the training crops, in pixels
    gan_cfg.CROPS_PER_IMAGE = 1  # the number of crops sampled from each loaded image
    gan_cfg.SALIENT_FRACTION = 0.0  # the fraction of crops sampled near salient pixels instead of empty sea
    scales_with_ranks("DGOD.OSGAN", MAX_ITER=step_count, CHECKPOINT_PERIOD=step_count, IMS_PER_BATCH=batch_size)
    requirement = "PixelTransfer in DGOD.COMPONENTS or in a preset, and DGOD.OSGAN.ENABLED True"
    declare_condition(
        "DGOD.OSGAN", lambda cfg: cfg.DGOD.OSGAN.ENABLED and uses_component(cfg, "PixelTransfer"), requirement
    )


def _build_norm(enabled: bool) -> nn.Module:
    return InstanceNorm() if enabled else nn.Identity()


def _add_activation(layer: Any, norm: bool, slope: float) -> nn.Module:
    if not norm:  # torch's default initialization would attenuate the activations at each layer
        nn.init.kaiming_normal_(layer.weight, slope)
    return nn.Sequential(layer, _build_norm(norm), nn.LeakyReLU(slope, inplace=True))


def _build_conv(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Module:
    return EdgePaddedConv(inputs, outputs, size, stride, size // 2, padding_mode="reflect")


class Generator(nn.Module):
    """
    A ResNet generator that maps images in [-1, 1], of any size, to images of the same size.

    Args:
        channels: the image channel count.
        width: the channel count of the first layer.
        blocks: the number of residual blocks.
        skip: whether the decoder also reads the encoder's output.
        norm: whether to use instance normalization.
        residual: whether the output is a zero-initialized change to the input.
        radar: whether the output passes through `simulate_radar_image`.
        layout: the memory format of the activations.
    """

    def __init__(
        self,
        channels: int,
        width: int,
        blocks: int,
        *,
        skip: bool,
        norm: bool,
        residual: bool,
        radar: bool,
        layout: torch.memory_format,
    ) -> None:
        super().__init__()
        self.channels, self.skip, self.residual, self.radar, self.layout = channels, skip, residual, radar, layout
        activate = partial(_add_activation, norm=norm, slope=0)
        hidden = 4 * width
        self.encoder = nn.Sequential(
            activate(_build_conv(channels, width, 7)),
            activate(_build_conv(width, 2 * width, stride=2)),
            activate(_build_conv(2 * width, hidden, stride=2)),
        )
        self.blocks = nn.ModuleList(
            nn.Sequential(activate(_build_conv(hidden, hidden)), _build_conv(hidden, hidden), _build_norm(norm))
            for _ in range(blocks)
        )
        self.decoder = nn.Sequential(
            activate(UpConv(hidden * (1 + skip), 2 * width, 4, 2, 1)),
            activate(UpConv(2 * width, width, 4, 2, 1)),
            _build_conv(width, channels, 7),
        )
        if residual:
            for parameter in self.decoder[-1].parameters():
                nn.init.zeros_(parameter)

    def forward(self, images: Tensor, ships: Tensor | None = None) -> Tensor:
        """Translate `images` [B, C, H, W]. `ships` [B, 1, H, W] is the radar model's echo strength."""
        height, width = images.shape[-2:]
        x = shallow = self.encoder(images.contiguous(memory_format=self.layout))
        for block in self.blocks:
            x = x + block(x)
        x = self.decoder(torch.cat([x, shallow], 1) if self.skip else x)[..., :height, :width].float()
        if self.residual:
            x = x + (0.99 * images).atanh()
        # At low values exp(2x) matches (1 + tanh(x)) / 2; unlike tanh, it lets bright targets saturate.
        return 2 * simulate_radar_image(2 * x, ships) - 1 if self.radar else x.tanh()


def build_patch_discriminator(channels: int, width: int, layers: int, norm: bool) -> nn.Module:
    """Build a PatchGAN (Isola et al., CVPR 2017) with `layers` stride-2 convolutions, the first of `width` channels."""
    widths = [width * 2**layer for layer in range(layers + 1)]
    modules = [_add_activation(nn.Conv2d(channels, width, 4, 2, 1), norm=False, slope=0.2)]
    for layer in range(layers):
        conv = nn.Conv2d(widths[layer], widths[layer + 1], 4, 2 if layer < layers - 1 else 1, 1)
        modules.append(_add_activation(conv, norm, slope=0.2))
    return nn.Sequential(*modules, nn.Conv2d(widths[-1], 1, 4, 1, 1))


class OSGAN(GANModel):
    """
    Both translation directions.

    Args:
        generators: by output domain, "source" and "target".
        discriminators: by input domain.
        cycle_weight: the weight of the cycle consistency loss.
        cycle_pool: the size of the average pooling before that loss.
        bf16: whether to run under bfloat16 autocast.
        layout: the memory format of the weights.
    """

    generators: nn.ModuleDict
    discriminators: nn.ModuleDict

    @configurable
    def __init__(
        self,
        *,
        generators: dict[str, Generator],
        discriminators: dict[str, nn.Module],
        cycle_weight: float,
        cycle_pool: int = 1,
        bf16: bool = False,
        layout: torch.memory_format = torch.contiguous_format,
    ) -> None:
        super().__init__()
        self.generators, self.discriminators = nn.ModuleDict(generators), nn.ModuleDict(discriminators)
        self.cycle_weight, self.cycle_pool, self.bf16 = cycle_weight, cycle_pool, bf16
        self.is_grayscale = generators["target"].channels == 1
        self.to(memory_format=layout)

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        """Validate DGOD.OSGAN and return the constructor arguments."""
        gan_cfg = cfg.DGOD.OSGAN
        sizes = ("WIDTH", "DISCRIMINATOR_LAYERS", "CYCLE_POOL", "CROPS_PER_IMAGE", "MAX_ITER", "CHECKPOINT_PERIOD")
        require_range(cfg, "DGOD.OSGAN", BASE_LR="(0, inf)", **dict.fromkeys(sizes, "(0, inf)"))
        require_range(cfg, "DGOD.OSGAN", CROP_SIZE=f"[{3 * 2**gan_cfg.DISCRIMINATOR_LAYERS}, inf)")
        channels, norm, layout = 1 if gan_cfg.GREY else 3, gan_cfg.INSTANCE_NORM, get_memory_format(cfg)
        options = {"skip": gan_cfg.SKIP, "norm": norm, "residual": gan_cfg.RESIDUAL, "layout": layout}
        generator = partial(Generator, channels, gan_cfg.WIDTH, gan_cfg.BLOCKS, **options)
        discriminator = partial(build_patch_discriminator, channels, gan_cfg.WIDTH, gan_cfg.DISCRIMINATOR_LAYERS, norm)
        return {
            "generators": {"source": generator(radar=False), "target": generator(radar=gan_cfg.RADAR_MODEL)},
            "discriminators": {"source": discriminator(), "target": discriminator()},
            "cycle_weight": gan_cfg.CYCLE_WEIGHT,
            "cycle_pool": gan_cfg.CYCLE_POOL,
            "bf16": uses_bf16(cfg),
            "layout": layout,
        }

    def pack_inputs(self, inputs: list[dict[str, Any]]) -> dict[str, Tensor]:
        """Concatenate the crops of `inputs` into uint8 [N, H, W, C] by domain."""
        return {
            name: torch.cat([x["crops"] for x in inputs if x["is_target"] == (name == "target")])
            for name in self.generators
        }

    def compute_generator_losses(self, batch: dict[str, Tensor]) -> tuple[dict[str, Tensor], Any]:
        """Return the least-squares adversarial and L1 cycle losses, and (real, detached fake) images by domain."""
        real, ships = {}, {}
        for name, crops in batch.items():
            real[name], ships[name] = self._unpack(crops)
        losses, images = {}, {}
        for name, other in (("target", "source"), ("source", "target")):
            fake = self.generators[name](real[other], ships[other])
            losses[f"fool_{name}"] = _compute_mse(self.discriminators[name](fake), 1)
            difference = F.avg_pool2d(self.generators[other](fake) - real[other], self.cycle_pool)
            losses[f"cycle_{other}"] = self.cycle_weight * difference.abs().mean()
            images[name] = real[name], fake.detach()
        return losses, images

    def compute_discriminator_losses(self, images: Any) -> dict[str, Tensor]:
        """Return each domain's least-squares loss on its (real, fake) `images`."""
        losses = {}
        for name, (real, fake) in images.items():
            real_scores, fake_scores = self.discriminators[name](torch.cat([real, fake])).split([len(real), len(fake)])
            losses[f"judge_{name}"] = (_compute_mse(real_scores, 1) + _compute_mse(fake_scores, 0)) / 2
        return losses

    @torch.no_grad()
    def translate(self, image: Tensor) -> Tensor:
        """Translate a uint8 source `image` [H, W, C] from `read_gan_input` to a uint8 target image [H, W, 3]."""
        with autocast(self.device, self.bf16):
            translated = self.generators["target"](*self._unpack(image[None]))[0].expand(3, -1, -1)
        return ((translated + 1) * 127.5).round().byte().permute(1, 2, 0).contiguous().cpu()

    def _unpack(self, stacked: Tensor) -> tuple[Tensor, Tensor | None]:
        """Split uint8 [N, H, W, C] into images in [-1, 1] and, if C is 4, ship masks in [0, 1]."""
        planes = stacked.to(self.device).permute(0, 3, 1, 2).float()
        images = planes[:, :3] / 127.5 - 1
        ships = planes[:, 3:] / 255 if planes.shape[1] > 3 else None
        return images.mean(1, keepdim=True) if self.is_grayscale else images, ships


def build_osgan(cfg: CfgNode) -> OSGAN:
    """Build an `OSGAN` on MODEL.DEVICE, with its training step accelerated as DGOD.FAST selects."""
    gan = OSGAN(cfg).to(cfg.MODEL.DEVICE)
    accelerate_training(cfg, gan, cfg.DGOD.OSGAN.MAX_ITER)
    return gan


def _compute_mse(scores: Tensor, target: float) -> Tensor:
    return (scores.float() - target).square().mean()
