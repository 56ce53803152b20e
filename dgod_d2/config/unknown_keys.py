"""Classifies config keys without a default: those of Detectron2's other line, of a user's script, and misspellings."""

import difflib
import logging
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from typing import Any

from dgod_d2.config.yaml_files import ConfigLayer, get_stock_keys, is_dump
from dgod_d2.errors import DGODError
from dgod_d2.plugin_loading import IMPORT_HINT

logger = logging.getLogger(__name__)

# The keys of Detectron2's git main that its 2021 release lacks, with the values that describe that release.
_MAIN_DEFAULTS = {
    "DATALOADER.REPEAT_SQRT": True,
    "FLOAT32_PRECISION": "",
    "MODEL.ROI_BOX_HEAD.FED_LOSS_FREQ_WEIGHT_POWER": 0.5,
    "MODEL.ROI_BOX_HEAD.FED_LOSS_NUM_CLASSES": 50,
    "MODEL.ROI_BOX_HEAD.USE_FED_LOSS": False,
    "MODEL.ROI_BOX_HEAD.USE_SIGMOID_CE": False,
    "SOLVER.BASE_LR_END": 0.0,
    "SOLVER.NUM_DECAYS": 3,
    "SOLVER.RESCALE_INTERVAL": False,
}
_MAIN_MODEL_KEYS = ("MODEL.ROI_BOX_HEAD.USE_FED_LOSS", "MODEL.ROI_BOX_HEAD.USE_SIGMOID_CE")


def select_script_keys(layers: Sequence[ConfigLayer], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """
    Return the keys that a user's script added to a dumped config among `layers`, with their values.

    Raises one `DGODError` that names every other key that `defaults`, a flat mapping, lacks. The exception is a key of
    Detectron2's git main that cannot change the model, which is left out.
    """
    script_values: dict[str, Any] = {}
    main_layers: dict[str, ConfigLayer] = {}
    problems = []
    for layer in layers:
        for key, value in layer.values.items():
            if key in defaults or key in script_values:
                continue
            if key in _MAIN_DEFAULTS:
                main_layers[key] = layer
            elif _is_script_key(key, layer, defaults):
                script_values[key] = value
            else:
                similar_keys = difflib.get_close_matches(key, defaults, n=1)
                hint = f" Did you mean {similar_keys[0]}?" if similar_keys else ""
                problems.append(f"Unknown config key {key} in {layer.path or 'the command line'}.{hint}")
    if problems:
        problems.append(IMPORT_HINT)
    for key, layer in main_layers.items():
        if str(value := layer.values[key]).lower() != str(_MAIN_DEFAULTS[key]).lower():
            message = f"{key} {value!r} in {layer.path or 'the command line'} needs Detectron2's git main"
            if key in _MAIN_MODEL_KEYS or not is_dump(layer):
                problems.append(f"{message}. Install that version, or set the key to {_MAIN_DEFAULTS[key]!r}.")
            else:
                _warn_once(f"{message}, and has no effect here. It does not change the model.")
    if problems:
        raise DGODError("\n".join(problems))
    if script_values:
        _warn_once(f"Neither Detectron2 nor dgod_d2 reads these config keys: {', '.join(script_values)}.")
    return script_values


def _is_script_key(key: str, layer: ConfigLayer, known_keys: Collection[str]) -> bool:
    """Only a dump can hold a script's keys: in any other file, Detectron2 itself refuses an unknown key."""
    if key.startswith("DGOD.") or not is_dump(layer):
        return False
    if any(known.startswith(f"{key}.") or key.startswith(f"{known}.") for known in known_keys):
        return False  # a value instead of a section, or the reverse
    if difflib.get_close_matches(key, get_stock_keys() - layer.values.keys() - _MAIN_DEFAULTS.keys(), cutoff=0.9):
        return False  # it replaced a key that every dump has
    return not any(_is_within_one_edit(key.upper(), known) for known in known_keys)


def _is_within_one_edit(first: str, second: str) -> bool:
    """Whether one insertion, deletion, substitution or transposition of characters makes the strings equal."""
    if abs(len(first) - len(second)) > 1:
        return False
    matched_count = sum(block.size for block in difflib.SequenceMatcher(None, first, second).get_matching_blocks())
    return matched_count >= max(len(first), len(second)) - 1


@cache
def _warn_once(message: str) -> None:
    """One command loads its config several times."""
    logger.warning("%s", message)
