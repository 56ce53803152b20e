"""Builds the hooks that methods need, for `DGODTrainer` or Detectron2's `DefaultTrainer`."""

from detectron2.config import CfgNode
from detectron2.engine import HookBase

from dgod_d2.engine.hooks.burn_in import BurnInHook
from dgod_d2.engine.hooks.monitor import MonitorHook
from dgod_d2.engine.hooks.stock_trainer import StockTrainerAdapter
from dgod_d2.engine.unused_keys import check_unused_keys
from dgod_d2.modeling.components import get_component_classes
from dgod_d2.modeling.interface import get_model_interface


def build_method_hooks(cfg: CfgNode) -> list[HookBase]:
    """
    Build the hooks that run the configured components' stages, the burn-in and the monitor, in execution order.
    Register them with Detectron2's `DefaultTrainer`; `DGODTrainer` does so itself.
    Raises `DGODError` if a value in `cfg` would have no effect.
    """
    check_unused_keys(cfg)
    interface = get_model_interface(cfg)
    stage_hooks = [hook for component in get_component_classes(cfg).values() for hook in component.build_hooks(cfg)]
    monitor_hooks = [MonitorHook(cfg)] if interface.is_detector else []
    model_hooks = interface.build_hooks(cfg)
    return [StockTrainerAdapter(cfg), _SeekLoaderHook(), *model_hooks, *stage_hooks, BurnInHook(cfg), *monitor_hooks]


class _SeekLoaderHook(HookBase):
    def before_train(self) -> None:
        if hasattr(self.trainer.data_loader, "seek"):
            self.trainer.data_loader.seek(self.trainer.start_iter)
