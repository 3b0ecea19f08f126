"""Tilery compiles neural networks and tensor kernels to native code.

Each name is imported on first use, so that a deployed model pays for none of the compiler.
"""

import importlib
from typing import TYPE_CHECKING, Any

from tilery.base.plugins import PLUGIN_MODULES

if TYPE_CHECKING:
    from tilery.base import Target as Target
    from tilery.base import TileryError as TileryError
    from tilery.driver.compiler import compile as compile
    from tilery.driver.interpret import interpret as interpret
    from tilery.driver.models.model import CompiledModel as CompiledModel
    from tilery.ir import structural_equal as structural_equal
    from tilery.runtime.library import load as load
    from tilery.runtime.model import Model as Model
    from tilery.schedule import Schedule as Schedule
    from tilery.script import assert_structural_equal as assert_structural_equal
    from tilery.script import parse as parse
    from tilery.tuning import tune as tune

__version__ = "0.1.0.dev0"

_DEFINING_MODULES = {
    "CompiledModel": "driver.models.model",
    "Model": "runtime.model",
    "Schedule": "schedule",
    "Target": "base",
    "TileryError": "base",
    "assert_structural_equal": "script",
    "compile": "driver.compiler",
    "interpret": "driver.interpret",
    "load": "runtime.library",
    "parse": "script",
    "structural_equal": "ir",
    "tune": "tuning",
}
_SUBMODULES = ("dispatch", "llm", "match", "schedule", "script", "tuning")

PLUGIN_MODULES.update(
    printer="tilery.script.printer",
    operators="tilery.ops",
    cpu="tilery.targets.cpu.backend",
    cpu_objects="tilery.targets.cpu.objects",
    cuda="tilery.targets.cuda.backend",
    cuda_driver="tilery.runtime.cuda.driver",
)


def __dir__() -> list[str]:
    return [*_DEFINING_MODULES, *_SUBMODULES, "__version__"]


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"tilery.{name}")
    if name not in _DEFINING_MODULES:
        raise AttributeError(f"module 'tilery' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"tilery.{_DEFINING_MODULES[name]}"), name)
    return globals()[name]
