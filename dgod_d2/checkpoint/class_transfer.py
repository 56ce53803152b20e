"""Adapting a checkpoint's class-dependent tensors to a model with other classes, or another class order."""

import logging
from collections.abc import Sequence

import torch
from detectron2.config import CfgNode
from torch import Tensor, nn

from dgod_d2.errors import DGODError
from dgod_d2.modeling.class_layouts import ClassLayout, collect_class_layouts, compute_shapes_with_extra_class
from dgod_d2.modeling.interface import get_model_interface

logger = logging.getLogger(__name__)


def transfer_classes(
    cfg: CfgNode, model: nn.Module, weights: dict[str, Tensor], stored_classes: Sequence[str]
) -> dict[str, Tensor]:
    """
    `weights` with each class's entries at that class's index in DGOD.DATA.CLASSES.

    New classes keep `model`'s initial values, as does a class-dependent tensor whose layout is unknown.

    Args:
        cfg: the config that `model` was built from.
        model: the model to be trained.
        weights: the checkpoint's state dict.
        stored_classes: the checkpoint's class names. Without any, a tensor is kept if its shape fits.
    """
    classes, model_state = list(cfg.DGOD.DATA.CLASSES), model.state_dict()
    stored_classes = list(stored_classes) if classes else []
    if stored_classes and stored_classes == classes:
        return weights
    names = [name for name in model_state if name in weights]
    if not stored_classes:
        names = [name for name in names if weights[name].shape != model_state[name].shape]
    layouts = collect_class_layouts(model)
    needs_discovery = stored_classes or any(name not in layouts for name in names)
    class_axes = _discover_class_axes(cfg, model, stored_classes) if needs_discovery else {}
    transferred, reinitialized = {}, []
    for name in names:
        source, destination, axes = weights[name], model_state[name], class_axes.get(name, [])
        layout = layouts.get(name)
        if layout and stored_classes:
            repeats = layout.count_repeats(destination, len(classes))
            if not repeats or repeats != layout.count_repeats(source, len(stored_classes)):
                layout = None  # a class-agnostic layer, or a subclass with another layout
        if not layout and len(axes) == 1:
            sizes = [tensor.shape[axes[0] : axes[0] + 1] for tensor in (source, destination)]
            if stored_classes and sizes == [(len(stored_classes),), (len(classes),)]:
                layout = ClassLayout(axis=axes[0])  # one entry for each class is the only unambiguous layout
        if not _differ_only_along(source, destination, [layout.axis] if layout else axes):
            continue  # another architecture, which strict loading reports
        if layout:
            transferred[name] = layout.copy_classes(source, destination, stored_classes, classes)
        elif axes:
            transferred[name] = destination
            reinitialized.append(name)
    if transferred and (new_classes := sorted(set(classes) - set(stored_classes))):
        logger.warning("The checkpoint lacks the classes %s, so their outputs keep the initial values.", new_classes)
    if reinitialized:
        logger.warning(
            "The classes differ from the checkpoint's, so these tensors are reinitialized: %s. "
            "To transfer them by class name, declare `class_layouts` on their module.",
            ", ".join(reinitialized),
        )
    return weights | transferred


def _discover_class_axes(cfg: CfgNode, model: nn.Module, stored_classes: Sequence[str]) -> dict[str, list[int]]:
    """The class-dependent axes by state dict key. Raises if a stale class order could go undetected."""
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    probe_shapes: dict[str, torch.Size] = {}
    try:
        probe_shapes = compute_shapes_with_extra_class(cfg)
    except Exception as error:  # raised by a user's constructor, so of any type
        cause = f"building the model with one more class raises {error!r}"
    else:
        if differing_keys := sorted(shapes.keys() ^ probe_shapes.keys()):
            cause = f"the config's model with one more class differs in keys such as {differing_keys[0]}"
        else:
            cause = "no shape depends on MODEL.ROI_HEADS.NUM_CLASSES" if shapes == probe_shapes else ""
    if cause and stored_classes and get_model_interface(model).class_layouts is None:
        raise DGODError(
            f"MODEL.WEIGHTS has the classes {list(stored_classes)}, not {list(cfg.DGOD.DATA.CLASSES)}, and the "
            f"class-dependent tensors of {type(model).__name__} cannot be identified: {cause}. Set "
            "DGOD.DATA.CLASSES to the former, or declare every such tensor in the meta-architecture's `class_layouts`."
        )
    return {
        name: [axis for axis, sizes in enumerate(zip(shape, probe_shapes[name], strict=False)) if sizes[0] != sizes[1]]
        for name, shape in shapes.items()
        if name in probe_shapes
    }


def _differ_only_along(first: Tensor, second: Tensor, axes: Sequence[int]) -> bool:
    return first.ndim == second.ndim and all(
        first.shape[axis] == second.shape[axis] for axis in range(first.ndim) if axis not in axes
    )
