"""Imports the modules that register config keys, components, models and datasets, for layers that cannot name them."""

import importlib
import os
import sys
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from dgod_d2.errors import DGODError

ENTRY_POINT_GROUP = "dgod.plugins"
IMPORT_HINT = "If your own code defines it, add --import MODULE to the command, or import that module in your script."
# Filled by the package's `__init__`. These load without distribution metadata, which a checkout may lack.
BUILTIN_PLUGINS: list[str] = []
_USER_MODULES: dict[str, None] = {}  # an ordered set


@cache
def load_plugins() -> None:
    """Import the built-in plugins, then each module that an installed package lists in `ENTRY_POINT_GROUP`."""
    from importlib.metadata import entry_points  # too slow to import for `dgod --help`

    for module_name in BUILTIN_PLUGINS:
        importlib.import_module(module_name)
    for entry_point in sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda entry_point: entry_point.value):
        try:
            importlib.import_module(entry_point.value)
        except Exception as error:
            raise DGODError(
                f"Cannot import the plugin module {entry_point.value} (entry point {entry_point.name!r} in the group "
                f"{ENTRY_POINT_GROUP}): {error!r}. Fix or uninstall the package that declares it."
            ) from error
        _USER_MODULES[entry_point.value] = None


def import_user_modules(sources: Iterable[str]) -> None:
    """
    Import each of `sources`: a module name, which is also searched in the working directory, or a `.py` file.

    A file is imported under its stem, with its directory in `sys.path`. It can therefore import its siblings, and
    child processes, which inherit `sys.path`, can unpickle its classes.
    """
    for source in sources:
        path = Path(source).expanduser().absolute() if source.endswith(".py") else None
        if path and not path.is_file():
            raise DGODError(f"Cannot import {source}: the file does not exist.")
        name, directory = (path.stem, str(path.parent)) if path else (source, os.getcwd())
        if directory not in sys.path:
            sys.path.insert(0 if path else len(sys.path), directory)
        try:
            module = importlib.import_module(name)
        except Exception as error:
            raise DGODError(f"Cannot import {source}: {error!r}.") from error
        if path and Path(getattr(module, "__file__", None) or "").resolve() != path.resolve():
            raise DGODError(f"Cannot import {source}: another module has the name {name}. Rename the file.")
        _USER_MODULES[name] = None


def get_user_modules() -> tuple[str, ...]:
    """Return the names of the imported entry points and user modules, which a child process must import again."""
    return tuple(name for name in _USER_MODULES if name in sys.modules)
