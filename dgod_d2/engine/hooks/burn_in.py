"""Burn-in: components that become active only after a fraction of the run."""

from detectron2.config import CfgNode
from detectron2.engine import HookBase

from dgod_d2.config import get_config_value
from dgod_d2.engine.phases import switch_phase
from dgod_d2.errors import DGODError
from dgod_d2.modeling.components import get_component_classes


class BurnInHook(HookBase):
    """
    Keeps each component inactive until the fraction of SOLVER.MAX_ITER that its `start_key` gives.
    Batches omit their unlabeled images until a component needs them, so the burn-in equals a source-only run.
    """

    def __init__(self, cfg: CfgNode) -> None:
        self.start_fractions: dict[str, float] = {}
        self.inactive_names: set[str] = set()
        components = get_component_classes(cfg)
        takeover_keys = [component.takeover_key for component in components.values() if component.takeover_key]
        for name, component in components.items():
            key = component.start_key
            fraction = self.start_fractions[name] = get_config_value(cfg, key) if key else 0
            if not 0 <= fraction < 1:
                raise DGODError(f"{key} is a fraction of SOLVER.MAX_ITER, so it must be in [0, 1), not {fraction}.")
            for takeover_key in takeover_keys if fraction and component.aligns_domains else ():
                if fraction >= get_config_value(cfg, takeover_key):
                    raise DGODError(f"{key} ({fraction}) must be less than {takeover_key}, where alignment ends.")

    def before_step(self) -> None:
        """Switch the phase at the first iteration of the run and of each component."""
        iteration, max_iter = self.trainer.iter, self.trainer.max_iter
        names = {name for name, fraction in self.start_fractions.items() if iteration < round(fraction * max_iter)}
        # Only transitions are applied: in a run resumed after a component's start, a stage may have disabled it.
        if names != self.inactive_names:
            switch_phase(self.trainer, {name: name not in names for name in names ^ self.inactive_names})
            self.inactive_names = names
