"""The one hook through which a package reaches a module of a higher layer.

`tilery/__init__.py` names each module. It is imported on first use, so a deployed model loads none.
"""

import importlib
import sys
from typing import Any

PLUGIN_MODULES: dict[str, str] = {}


def load_plugin(name: str) -> Any:
    """Import and return the module that `PLUGIN_MODULES` lists under `name`."""
    return importlib.import_module(PLUGIN_MODULES[name])


def is_instance_of(value: object, module_name: str, class_name: str) -> bool:
    """Return `isinstance` without an import: a class that is not loaded has no instances."""
    return isinstance(value, getattr(sys.modules.get(module_name), class_name, ()))
