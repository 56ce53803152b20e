"""SE-COT's config keys. The defaults are the `paper` preset; configs/secot/reference.yaml holds the other."""

from detectron2.config import CfgNode

from dgod_d2.config import config_section, require_positive, require_range
from dgod_d2.errors import DGODError
from dgod_d2.methods.secot.chains import DEPTHS
from dgod_d2.methods.secot.spaces import SPACES
from dgod_d2.modeling.backbones.clip_backbone import STAGES, has_clip_backbone
from dgod_d2.modeling.components import declare_component_condition


@config_section
def add_secot_config(cfg: CfgNode) -> None:
    """SE-COT, which prepares a detector for unseen domains with styles learned from chained text prompts."""
    secot_cfg = cfg.DGOD.SECOT = CfgNode()
    secot_cfg.LAYER = "res2"  # the bottom-up stage whose output the modules and the feature styles transform
    secot_cfg.START = 0.0  # the fraction of SOLVER.MAX_ITER before SE-COT starts
    secot_cfg.RESTYLE = True  # apply styles from the bank to source images in training
    secot_cfg.DISENTANGLE = True  # add the style and content branches
    secot_cfg.PROTOTYPES = True  # add class prototype clustering
    secot_cfg.BANK = ""  # a style bank, or a checkpoint that holds one; empty learns one as STYLES specifies
    secot_cfg.RESTYLE_PROB = 1.0  # the probability that a source image is restyled
    secot_cfg.STRENGTH = (1.0, 1.0)  # the range of each image's style strength; below 1 blends with the original

    styles = secot_cfg.STYLES = CfgNode()
    styles.SPACE = "adain"  # "adain" or "scale_shift" on features of a CLIP backbone, or "pixels" for any
    styles.PROMPTS = ("weather",)  # names of shipped vocabularies, or paths of YAML files
    styles.DEPTH = 3  # the number of prompt chain levels that are summed, from 1 to 5
    styles.COUNT = 500  # the number of styles in the bank
    # The optimization target: "text" is the chain's embedding, and "direction" is the image's embedding moved by REACH
    # in the direction from the source description to the chain.
    styles.OBJECTIVE = "text"
    styles.REACH = 0.7  # the distance in CLIP's embedding space for the OBJECTIVE "direction"
    styles.OPTIMIZER = "SGD"  # the optimizer of the styles: "SGD" or "Adam"
    styles.BASE_LR = 1.0  # the learning rate of the styles
    styles.WEIGHT_DECAY = 0.0005  # the weight decay of the styles
    styles.STEPS = 100  # the number of optimization iterations per style
    styles.IMAGES = 64  # the number of source images, sampled evenly from the training set
    styles.IMAGES_PER_STEP = 2  # the number of images per style and iteration
    styles.AT_ONCE = 32  # the number of styles optimized in one batch; also the unit of sharding and resuming

    extractors = secot_cfg.EXTRACTORS = CfgNode()
    extractors.WIDTH = 64  # the hidden channel count of the style and content branches
    extractors.STYLE_KERNELS = (1, 3, 1)  # the odd kernel size of each convolution of the style branch
    extractors.CONTENT_KERNELS = (1, 3, 1)  # the odd kernel size of each convolution of the content branch

    losses = secot_cfg.LOSSES = CfgNode()
    losses.POSITIVE = "style"  # the branch that the contrastive loss pulls towards the input: "style" or "content"
    losses.TEMPERATURE = 1.0  # the temperature of the contrastive loss
    losses.CONTENT_DISTANCE = "cosine"  # the distance between content and prototypes: "cosine" or "mse"
    losses.WEIGHT = 1.0  # the weight of the contrastive, style and content losses
    declare_component_condition("DGOD.SECOT", "StyleEvolution", "StyleContentModules")


def check_secot_config(cfg: CfgNode) -> None:
    """Raise `DGODError` if a key of DGOD.SECOT is invalid."""
    secot_cfg = cfg.DGOD.SECOT
    require_positive(cfg, "DGOD.SECOT.STYLES", "COUNT", "STEPS", "IMAGES", "IMAGES_PER_STEP", "AT_ONCE", "BASE_LR")
    require_range(cfg, "DGOD.SECOT", RESTYLE_PROB="(0, 1]", STRENGTH="[0, inf)")
    require_positive(cfg, "DGOD.SECOT.EXTRACTORS", "WIDTH")
    require_positive(cfg, "DGOD.SECOT.LOSSES", "TEMPERATURE")
    for key, choices in {
        "STYLES.SPACE": tuple(SPACES),
        "STYLES.DEPTH": tuple(DEPTHS),
        "STYLES.OBJECTIVE": ("text", "direction"),
        "STYLES.OPTIMIZER": ("SGD", "Adam"),
        "LOSSES.POSITIVE": ("style", "content"),
        "LOSSES.CONTENT_DISTANCE": ("cosine", "mse"),
    }.items():
        parent, name = key.split(".")
        if secot_cfg[parent][name] not in choices:
            raise DGODError(f"DGOD.SECOT.{key} must be one of {choices}, not {secot_cfg[parent][name]!r}.")
    if len(secot_cfg.STRENGTH) != 2 or secot_cfg.STRENGTH[0] > secot_cfg.STRENGTH[1]:
        raise DGODError(f"DGOD.SECOT.STRENGTH must be a pair (minimum, maximum), not {secot_cfg.STRENGTH}.")
    kernels = (secot_cfg.EXTRACTORS.STYLE_KERNELS, secot_cfg.EXTRACTORS.CONTENT_KERNELS)
    if not all(sizes and all(size > 0 and size % 2 == 1 for size in sizes) for sizes in kernels):
        raise DGODError(f"The kernels in DGOD.SECOT.EXTRACTORS must have odd sizes, not {kernels}.")
    if secot_cfg.RESTYLE and get_style_layer(cfg) and not (has_clip_backbone(cfg) and secot_cfg.LAYER in STAGES):
        raise DGODError(
            f"Styles on features need a CLIP backbone and a DGOD.SECOT.LAYER among {STAGES}. "
            "For another backbone, set DGOD.SECOT.STYLES.SPACE pixels."
        )


def get_style_layer(cfg: CfgNode) -> str | None:
    """Return the bottom-up stage that styles transform, or None if they transform pixels."""
    return None if cfg.DGOD.SECOT.STYLES.SPACE == "pixels" else cfg.DGOD.SECOT.LAYER
