"""Which tensors of a model depend on its classes, and where each class's entries are."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from detectron2.config import CfgNode
from detectron2.modeling import FastRCNNOutputLayers, build_model
from detectron2.modeling.meta_arch.retinanet import RetinaNetHead
from detectron2.modeling.roi_heads import MaskRCNNConvUpsampleHead
from torch import Tensor, nn

from dgod_d2.config import flatten, get_config_value
from dgod_d2.data.loading.seeding import seed_generators


class ClassLayout(NamedTuple):
    """
    Where the entries of K classes are in a tensor. A module declares them in the attribute `class_layouts`,
    a dict whose keys name its layers or tensors, such as `{"class_embed": ClassLayout(has_background=True)}`.

    The axis holds K blocks in class order. That sequence may repeat, as it does for each anchor of RetinaNet.

    Args:
        block_size: the number of consecutive entries of one class.
        has_background: whether one background entry follows all blocks.
        axis: the axis that depends on K.
    """

    block_size: int = 1
    has_background: bool = False
    axis: int = 0

    def count_repeats(self, tensor: Tensor, class_count: int) -> int:
        """Return how often `tensor` holds the blocks of `class_count` classes; 0 if its shape does not fit."""
        if tensor.ndim <= self.axis:
            return 0
        repeats, remainder = divmod(tensor.shape[self.axis] - self.has_background, class_count * self.block_size)
        return 0 if remainder else repeats

    def copy_classes(
        self, source: Tensor, destination: Tensor, source_classes: Sequence[str], classes: Sequence[str]
    ) -> Tensor:
        """Return a copy of `destination` with `source`'s entries for the background and the classes in both lists."""
        result = destination.clone()
        source_rows, result_rows = (tensor.movedim(self.axis, 0) for tensor in (source, result))
        if self.has_background:
            result_rows[-1] = source_rows[-1]
            source_rows, result_rows = source_rows[:-1], result_rows[:-1]
        for index, name in enumerate(classes):
            if name in source_classes:
                source_blocks = source_rows.unflatten(0, (-1, len(source_classes), self.block_size))
                result_blocks = result_rows.unflatten(0, (-1, len(classes), self.block_size))
                result_blocks[:, index] = source_blocks[:, source_classes.index(name)]
        return result


_DETECTRON2_LAYOUTS: dict[type[nn.Module], dict[str, ClassLayout]] = {
    FastRCNNOutputLayers: {"cls_score": ClassLayout(has_background=True), "bbox_pred": ClassLayout(block_size=4)},
    MaskRCNNConvUpsampleHead: {"predictor": ClassLayout()},
    RetinaNetHead: {"cls_score": ClassLayout()},
}


def collect_class_layouts(model: nn.Module) -> dict[str, ClassLayout]:
    """Return the layouts that `model`'s modules declare, and those of Detectron2's heads, by state dict key."""
    layouts: dict[str, ClassLayout] = {}
    keys = list(model.state_dict())
    for path, module in model.named_modules(remove_duplicate=False):
        inherited = next((value for base, value in _DETECTRON2_LAYOUTS.items() if isinstance(module, base)), {})
        for name, layout in (inherited | getattr(module, "class_layouts", {})).items():
            prefix = f"{path}.{name}.".lstrip(".")
            layouts |= {key: layout for key in keys if f"{key}.".startswith(prefix)}
    return layouts


def compute_shapes_with_extra_class(cfg: CfgNode) -> dict[str, torch.Size]:
    """Return the state dict shapes of `cfg`'s model with one more class, to identify class-dependent tensors."""
    probe_cfg = cfg.clone()
    probe_cfg.defrost()
    class_count = cfg.MODEL.ROI_HEADS.NUM_CLASSES
    for key, value in flatten(cfg):
        parent, _, name = key.rpartition(".")
        # Projects keep the count under project-specific keys. A semantic head has other classes.
        if name == "NUM_CLASSES" and value == class_count and parent not in ("", "MODEL.SEM_SEG_HEAD"):
            get_config_value(probe_cfg, parent)[name] = class_count + 1
    probe_cfg.DGOD.DATA.CLASSES = (*cfg.DGOD.DATA.CLASSES, "extra class")
    # With MODEL.WEIGHTS set, no constructor downloads weights, embeds class names or fits anchors.
    probe_cfg.MODEL.DEVICE, probe_cfg.MODEL.WEIGHTS = "cpu", cfg.MODEL.WEIGHTS or "unused"
    with seed_generators(0):  # restores the generators, so that the run does not depend on this build
        return {name: tensor.shape for name, tensor in build_model(probe_cfg).state_dict().items()}
