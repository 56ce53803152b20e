"""Finding a model's weights in any training script's checkpoint: under any key and prefix, among several copies."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from torch import Tensor, nn

from dgod_d2.errors import DGODError

StateDict = dict[str, Tensor]

# In a checkpoint that was read: the key of the weights that "model" repeats, if they have no usual key.
MAIN_KEY_FIELD = "dgod_main_key"

_MAX_DEPTH = 3
_USUAL_KEYS = ("model", "state_dict", "model_state_dict", "model_state")
_AVERAGED_NAME = re.compile(r"(?!.*(student|online)).*(ema|teacher|swa|averag)", re.IGNORECASE)
_COMPILED_INFIX = "_orig_mod."


def find_state_dicts(content: Mapping[Any, Any], prefix: str = "", depth: int = 0) -> Iterator[tuple[str, StateDict]]:
    """Yield the tensors of each nested mapping that has any, with its dotted key as a prefix, such as "model."."""
    if tensors := {
        name: torch.as_tensor(value)
        for name, value in content.items()
        if isinstance(name, str)
        and (isinstance(value, Tensor) or (isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf"))
        and not (isinstance(value, np.generic) and depth == 0)  # a score or a counter beside the weights
    }:
        yield prefix, tensors
    for key, value in content.items() if depth < _MAX_DEPTH else ():
        if isinstance(key, str) and isinstance(value, Mapping):
            yield from find_state_dicts(value, f"{prefix}{key}.", depth + 1)


def get_main_prefix(state_dicts: Mapping[str, StateDict]) -> str:
    """The prefix of the state dict that has a usual key, or else of the largest. An averaged one loses a tie."""

    def compute_rank(prefix: str) -> tuple[bool, int, bool]:
        return is_usual_key(prefix), len(state_dicts[prefix]), not _is_averaged_copy(prefix)

    return max(state_dicts, key=compute_rank)


def is_usual_key(prefix: str) -> bool:
    """Whether `prefix` is a key under which training scripts save the model itself."""
    return prefix.removesuffix(".") in _USUAL_KEYS


def _is_averaged_copy(prefix: str) -> bool:
    """Whether the keys in `prefix` name an EMA or a teacher."""
    return bool(_AVERAGED_NAME.match(prefix))


def select_copy(cfg: CfgNode, model: nn.Module, checkpoint: Mapping[str, Any], path: Any) -> tuple[str, StateDict]:
    """
    Select one copy of `model`'s weights from `checkpoint`, which was read from `path`. An EMA or teacher is preferred.

    Returns:
        The keys and prefixes that lead to the copy, such as "model.modelTeacher", and its tensors by `model`'s names.
    """
    copies = _find_copies(model, checkpoint)
    if not copies:
        return "model", checkpoint["model"]  # strict loading reports the differences
    averaged_names = [name for name in copies if _is_averaged_copy(name)]
    trained_names = [name for name in copies if name not in averaged_names]
    trained_names = [name for name in trained_names if name.partition(".")[0] == "model"] or trained_names
    # Unbiased Teacher and its descendants save the teacher's initial weights until the burn-in ends.
    burn_in, iteration = cfg.get("SEMISUPNET", {}).get("BURN_UP_STEP", 0), checkpoint.get("iteration")
    is_burn_in = isinstance(iteration, int) and iteration < burn_in
    name, *other_names = (trained_names if is_burn_in else averaged_names) or trained_names or averaged_names
    if not all(_have_equal_tensors(copies[name], copies[other_name]) for other_name in other_names):
        raise DGODError(
            f"{path} holds several different copies of the weights: {', '.join([name, *other_names])}. "
            "Save the one to load in a file of its own."
        )
    # An EMA may omit buffers and frozen parameters.
    return name, (copies[trained_names[0]] if trained_names else {}) | copies[name]


def _find_copies(model: nn.Module, checkpoint: Mapping[str, Any]) -> dict[str, StateDict]:
    """The tensors after each prefix under which many of `model`'s names occur, by that prefix."""
    model_names = set(model.state_dict())
    if MAIN_KEY_FIELD in checkpoint:  # "model" then repeats another entry
        checkpoint = {key: value for key, value in checkpoint.items() if key != "model"}
    tensors = {
        (prefix, name if name in model_names else name.replace(_COMPILED_INFIX, "")): value
        for prefix, state_dict in find_state_dicts(checkpoint)
        for name, value in state_dict.items()
    }
    counts = Counter(
        (prefix, wrapper) for prefix, name in tensors if (wrapper := _find_wrapper(name, model_names)) is not None
    )
    trainable_count = sum(parameter.requires_grad for parameter in model.parameters())
    min_count = min(max(counts.values(), default=0), trainable_count) / 2
    copies: dict[tuple[str, str], StateDict] = {key: {} for key, count in counts.items() if count >= min_count}
    for (prefix, name), value in tensors.items():
        if wrappers := [wrapper for other, wrapper in copies if other == prefix and name.startswith(wrapper)]:
            wrapper = max(wrappers, key=len)
            copies[prefix, wrapper][name.removeprefix(wrapper)] = value
    return {f"{prefix}{wrapper}".removesuffix("."): weights for (prefix, wrapper), weights in copies.items()}


def _find_wrapper(name: str, model_names: Collection[str]) -> str | None:
    """The shortest prefix of `name` that leaves one of `model_names`, or None."""
    offsets = (0, *(match.end() for match in re.finditer(r"\.", name)))
    return next((name[:offset] for offset in offsets if name[offset:] in model_names), None)


def _have_equal_tensors(first: StateDict, second: StateDict) -> bool:
    return first.keys() == second.keys() and all(torch.equal(value, second[name]) for name, value in first.items())
