"""The phase controller: the only code that enables or disables components during a run."""

from collections.abc import Mapping, Sequence
from typing import Any

from dgod_d2.data.records import Record
from dgod_d2.engine.build_loader import get_train_loader
from dgod_d2.engine.distributed.ddp import unwrap_ddp, wrap_ddp
from dgod_d2.modeling.interface import get_model_interface


def switch_phase(trainer: Any, is_active_by_name: Mapping[str, bool], **streams: Sequence[Record]) -> None:
    """
    Enable or disable components, and update DDP and the training loader to match. While no active component
    aligns domains, the loader omits the unlabeled images. Every rank must call this, between two iterations.

    Args:
        trainer: a `DGODTrainer` or Detectron2's `DefaultTrainer`.
        is_active_by_name: the new state of each component to set. Names that the model lacks are ignored.
        streams: the fields of the loader's `Streams` to replace.
    """
    if streams:
        get_train_loader(trainer).change_streams(**streams)
    model = unwrap_ddp(trainer.model)
    components = get_model_interface(model).components.items()
    toggled = [item for name, item in components if is_active_by_name.get(name, item.active) != item.active]
    for component in toggled:
        model.set_active(component, not component.active)
    if any(list(component.parameters()) for component in toggled):
        trainer.model = wrap_ddp(model)
    if any(component.aligns_domains for component in toggled):
        is_aligning = any(component.aligns_domains for component in model.active_components)
        get_train_loader(trainer).set_skip_unlabeled(not is_aligning)
