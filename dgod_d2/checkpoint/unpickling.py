"""Unpickling checkpoint files without importing or calling the code that they name."""

import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np
import torch

_NUMPY_GLOBALS: dict[str, Any] = {
    "numpy.ndarray": np.ndarray,
    "numpy.dtype": np.dtype,
    "numpy._core.multiarray._reconstruct": np.empty(0).__reduce__()[0],
    "numpy._core.multiarray.scalar": np.float64().__reduce__()[0],
    "numpy._core.numeric._frombuffer": np.empty(1).__reduce_ex__(5)[0],
}


def load_torch_file(path: Path, mmap: bool = False) -> Any:
    """Load a `torch.save` file on the CPU. Objects other than tensors, arrays and plain data become dicts."""
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    except pickle.UnpicklingError:
        if not zipfile.is_zipfile(path):
            raise
    substitutes: list[Any] = [
        (_ListPlaceholder if name == "collections.deque" else _get_numpy_global(name) or _Placeholder, name)
        for name in torch.serialization.get_unsafe_globals_in_checkpoint(path)
    ]
    substitutes += [(type(np.dtype(code)), f"dgod_d2.dtype.{code}") for code in np.typecodes["All"]]
    with torch.serialization.safe_globals(substitutes):
        return torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)


def load_zoo_pickle(path: Path) -> dict[str, Any]:
    """Load a `.pkl` file of NumPy arrays, in Detectron2's format or Caffe2's."""
    with path.open("rb") as stream:
        content = _ArrayUnpickler(stream, encoding="latin1").load()
    if "model" in content:
        return content
    blobs = content.get("blobs", content)
    arrays = {k: v for k, v in blobs.items() if isinstance(v, np.ndarray) and not k.endswith("_momentum")}
    return {"model": arrays, "__author__": "Caffe2", "matching_heuristics": True}


def _get_numpy_global(name: str) -> Any:
    return _NUMPY_GLOBALS.get(name.replace("numpy.core.", "numpy._core."))


class _Placeholder:
    """Replaces a class or function. torch's safe unpickler sets both items and attributes only on an `OrderedDict`."""

    def __new__(cls, *_arguments: Any) -> Any:
        return OrderedDict()


class _ListPlaceholder:
    """Replaces a class that is filled by appending, which torch's safe unpickler allows only for a `list`."""

    def __new__(cls, *_arguments: Any) -> Any:
        return []


class _ArrayUnpickler(pickle.Unpickler):
    """Builds NumPy arrays and dicts, and nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in (("collections", "OrderedDict"), ("_codecs", "encode")):
            return super().find_class(module, name)
        if numpy_global := _get_numpy_global(f"{module}.{name}"):
            return numpy_global
        raise pickle.UnpicklingError(f"{module}.{name} is not allowed")
