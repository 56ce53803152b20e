"""Registration and validation of config keys, and building a config from files and command-line overrides."""

import ast
import json
import math
import operator
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple

import torch
import yaml
from detectron2.config import CfgNode, get_cfg
from detectron2.utils.file_io import PathManager

from dgod_d2.config.unknown_keys import select_script_keys
from dgod_d2.config.yaml_files import ConfigLayer, flatten, read_layers
from dgod_d2.config.yaml_files import find_shipped_directory as find_shipped_directory
from dgod_d2.errors import DGODError
from dgod_d2.plugin_loading import load_plugins

Section = Callable[[CfgNode], None]
CONFIG_SECTIONS: list[Section] = []

# Maps a configured value and the factor by which the batch size was scaled to the value that is used.
ScalingRule = Callable[[Any, float], Any]
SCALING_RULES: dict[tuple[str, str], ScalingRule] = {}


class Condition(NamedTuple):
    """When a config key is in effect."""

    holds: Callable[[CfgNode], Any]
    requirement: str  # what enables the key, completing "it needs ..."


CONDITIONS: dict[str, Condition] = {}  # by key or section; a key needs its own condition and its section's
# Keys that older stored runs lack, with the value that describes how those runs behaved.
LEGACY_VALUES = dict.fromkeys(
    ("DGOD.IGNORE_CROWD", "DGOD.TEST.RAISE_DETECTION_LIMIT", "DGOD.TEST.RAISE_CANDIDATE_LIMIT"), False
)
_BOUND_COMPARISONS = {"[": operator.ge, "(": operator.gt, "]": operator.le, ")": operator.lt}
_LAYERS = "loaded_layers"  # an instance attribute of a config, which `clone` copies and `dump` omits


def config_section(add_keys: Section) -> Section:
    """Register a function that adds keys, so that they are declared beside the code that reads them."""
    CONFIG_SECTIONS.append(add_keys)
    return add_keys


def declare_condition(key: str, holds: Callable[[CfgNode], Any], requirement: str) -> None:
    """Declare that the key or section `key` is in effect only if `holds(cfg)`. Errors quote `requirement`."""
    CONDITIONS[key] = Condition(holds, requirement)


def declare_always_in_effect(*keys: str) -> None:
    """Declare keys or sections that every run reads."""
    for key in keys:
        declare_condition(key, lambda cfg: True, "")


def scales_with_ranks(prefix: str, **rules: ScalingRule) -> None:
    """Register how each key `prefix.NAME` scales with SOLVER.REFERENCE_WORLD_SIZE, as in `MAX_ITER=step_count`."""
    SCALING_RULES.update({(prefix, name): rule for name, rule in rules.items()})


def step_count(iterations: int, scale_factor: float) -> int:
    """Scale a duration, period or ramp so that it covers the same number of images. Zero stays zero."""
    return max(round(iterations / scale_factor), 1) if iterations > 0 else iterations


def batch_size(image_count: int, scale_factor: float) -> int:
    """Scale a batch size that is summed over all ranks, so that the batch size per rank is unchanged."""
    return round(image_count * scale_factor)


def step_decay(decay: float, scale_factor: float) -> float:
    """Scale a factor that is applied once per iteration, so that the decay per image is unchanged."""
    return decay**scale_factor if decay > 0 else decay


@config_section
def add_unlabeled_dataset_config(cfg: CfgNode) -> None:
    """The target domain's images, beside Detectron2's `DATASETS.TRAIN` and `DATASETS.TEST`."""
    cfg.DATASETS.UNLABELED = ()  # paths or registered names of target datasets; training never uses their labels


def add_dgod_config(cfg: CfgNode) -> None:
    """Add `DGOD.*`, `DATASETS.UNLABELED` and the keys of installed plugins to a Detectron2 config, in place."""
    load_plugins()  # sections are registered when their modules are imported
    PathManager.set_logging(False)  # iopath's telemetry prints tracebacks
    warnings.filterwarnings("ignore", "torch.meshgrid")  # raised inside Detectron2's anchor generator
    warnings.filterwarnings("ignore", "TypedStorage", module="detectron2")  # and by its messages between ranks
    cfg.DGOD = CfgNode()
    for add_keys in CONFIG_SECTIONS:
        add_keys(cfg)


def load_config(path: str | Path | None = None, overrides: Sequence[Any] = ()) -> CfgNode:
    """
    Build a config from the defaults, a YAML file and overrides, in that order.

    Args:
        path: a YAML file, which is loaded in safe mode and cannot run code. None uses only the defaults.
        overrides: a flat sequence of `KEY VALUE` pairs. Each value is converted to the type of the key's default.

    Returns:
        A config that is not frozen. Its MODEL.DEVICE is "cpu" if CUDA is unavailable.
    """
    layers = [] if path is None else read_layers(Path(path))
    if len(overrides) % 2:
        raise DGODError(f"Overrides come in KEY VALUE pairs, but {overrides[-1]!r} has no value.")
    layers.append(ConfigLayer(None, dict(zip(overrides[::2], overrides[1::2], strict=True))))
    cfg = build_config(layers)
    vars(cfg)[_LAYERS] = layers
    if not re.fullmatch(r"cpu|cuda(:\d+)?", cfg.MODEL.DEVICE):
        raise DGODError(f"MODEL.DEVICE must be cpu, cuda or cuda:N, not {cfg.MODEL.DEVICE!r}.")
    if not torch.cuda.is_available():
        cfg.MODEL.DEVICE = "cpu"
    return cfg


def build_config(layers: Sequence[ConfigLayer] = ()) -> CfgNode:
    """Apply `layers` to the defaults. A file's value replaces that of its `_BASE_` before it is converted."""
    cfg = get_cfg()
    add_dgod_config(cfg)
    cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS = False  # background images are negatives that suppress false alarms
    defaults = dict(flatten(cfg))
    script_values = select_script_keys(layers, defaults)
    for key, value in script_values.items():  # kept, since the user's own modules may read them
        section, name = _get_parent_section(cfg, key)
        section[name] = value
    file_values = {key: (value, layer.path) for layer in layers if layer.path for key, value in layer.values.items()}
    overrides = [(key, (value, None)) for layer in layers if not layer.path for key, value in layer.values.items()]
    for key, (value, path) in [*file_values.items(), *overrides]:
        if key in defaults or key in script_values:
            _assign_value(cfg, key, value, origin=str(path or "the command line"))
    return cfg


def get_layers(cfg: CfgNode) -> list[ConfigLayer] | None:
    """Return the layers that `load_config` applied, base file first. None for a config built otherwise."""
    return vars(cfg).get(_LAYERS)


def to_flat_json(cfg: CfgNode) -> dict[str, Any]:
    """Return the leaves by dotted key after a JSON round trip, so that a tuple equals the list that stores it."""
    return json.loads(json.dumps(dict(flatten(cfg)), default=str))


def find_changed_keys(previous: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    """Return the keys whose values differ. A key that one mapping lacks, as after an upgrade, is not a change."""
    return [key for key, value in current.items() if previous.get(key, value) != value]


def get_config_value(cfg: CfgNode, key: str) -> Any:
    """Return the value or section at the dotted `key`."""
    return reduce(getattr, key.split("."), cfg)


def require_range(cfg: CfgNode, prefix: str, **intervals: str) -> None:
    """
    Raise `DGODError` unless each key `prefix.NAME` is a number in its interval. Tuples are checked per element.

    Args:
        prefix: the dotted name of a section.
        intervals: by key name, in interval notation: a bracket includes its bound and a parenthesis excludes it.

    Example:
        `require_range(cfg, "DGOD.TEST", IOU_THRESH="(0, 1]", BATCH_SIZE="[0, inf)")`
    """
    for name, interval in intervals.items():
        value = get_config_value(cfg, f"{prefix}.{name}")
        lower, upper = map(float, interval[1:-1].split(","))
        is_above, is_below = _BOUND_COMPARISONS[interval[0]], _BOUND_COMPARISONS[interval[-1]]
        items = value if isinstance(value, tuple | list) else [value]
        if not all(isinstance(item, int | float) and is_above(item, lower) and is_below(item, upper) for item in items):
            requirement = "positive" if interval.startswith("(0, inf") else f"in {interval}"
            if interval[0] == "[" and upper == math.inf:
                requirement = f"at least {lower:g}"
            subject = "Each element of " if items is value else ""
            raise DGODError(f"{subject}{prefix}.{name} must be {requirement}, not {value!r}.")


def require_positive(cfg: CfgNode, prefix: str, *names: str) -> None:
    """Raise `DGODError` unless each key `prefix.NAME` is greater than zero."""
    require_range(cfg, prefix, **dict.fromkeys(names, "(0, inf]"))


def _get_parent_section(cfg: CfgNode, key: str) -> tuple[CfgNode, str]:
    """Return the section that holds the dotted `key`, which is created if absent, and the key's name in it."""
    *parents, name = key.split(".")
    for parent in parents:
        cfg = cfg[parent] if parent in cfg else cfg.setdefault(parent, CfgNode())
    return cfg, name


def _assign_value(cfg: CfgNode, key: str, value: Any, origin: str) -> None:
    section, name = _get_parent_section(cfg, key)
    try:
        section[name] = _convert_value(value, default=section[name])
    except (ValueError, yaml.YAMLError):
        raise DGODError(f"{key} in {origin} is {value!r}, but takes a value like {section[name]!r}.") from None


def _convert_value(value: Any, default: Any) -> Any:
    """Convert to the type of `default`. Unlike yacs, keep `OUTPUT_DIR 2024` a string and accept a path for a tuple."""
    if value is default:
        return value
    if isinstance(default, str) and isinstance(value, str | int | Path | None):
        return "" if value is None else str(value)  # scripts assign None to MODEL.WEIGHTS
    if isinstance(default, tuple | list):
        return type(default)(_convert_items(value, is_numeric=bool(default) and isinstance(default[0], int | float)))
    if isinstance(value, str):
        value = _parse_literal(value)
    if type(value) is int and type(default) is float:
        return float(value)
    if type(value) is float and type(default) is int and value.is_integer():  # a script's result of a division
        return int(value)
    # A stored run may hold None where the other Detectron2 line's default is a number.
    if default is None or type(value) is type(default) or (value is None and type(default) is float):
        return value
    raise ValueError(value)


def _convert_items(value: Any, is_numeric: bool) -> list[Any]:
    if isinstance(value, str) and (value.startswith(("(", "[")) or value.isdecimal() or is_numeric):
        value = _parse_literal(value)
    items = value if isinstance(value, tuple | list) else [value]
    if is_numeric and not all(isinstance(item, int | float) for item in items):
        raise ValueError(value)
    return [str(item) if isinstance(item, Path) else item for item in items]


def _parse_literal(text: str) -> Any:
    """Parse a Python literal, which is Detectron2's syntax for overrides, or else YAML."""
    try:
        # No value contains an escape sequence, while Windows paths contain backslashes.
        return ast.literal_eval(text.replace("\\", "\\\\"))
    except (SyntaxError, ValueError):
        return yaml.safe_load(text)
