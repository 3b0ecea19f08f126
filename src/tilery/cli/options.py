"""The arguments and options that commands share."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from tilery.base.errors import ArgumentError

SOURCE_HELP = "An ONNX file, a .pt2 from torch.export, or a .py script."
_RUNNABLE_HELP = "An ONNX file, a .pt2 from torch.export, a .py script, or an exported .so."
_INPUT_HELP = "FILE.npz; FILE.npy, in the order of the inputs; NAME=FILE.npy; or NAME=JSON."
_PIN_HELP = "Specialize a dynamic dimension (batch=1), or an input's shape (x=1x128)."
_SIZE_HELP = "A dynamic dimension (1 by default), or an input's shape, for generated inputs."
_CompileOption = partial(Option, rich_help_panel="Compilation")

SourcePath = Annotated[Path, Argument(metavar="MODEL", help=SOURCE_HELP)]
RunnablePath = Annotated[Path, Argument(metavar="MODEL", help=_RUNNABLE_HELP)]
Inputs = Annotated[list[str] | None, Argument(metavar="INPUT", help=_INPUT_HELP)]
Sizes = Annotated[list[str] | None, Option("--size", metavar="NAME=N", help=_SIZE_HELP)]
TargetName = Annotated[str, _CompileOption(help="cpu (the host), cpu:x86-64-v3, cuda, ...")]
Precision = Annotated[str, _CompileOption(help="float32, fast, int8 or int4.")]
StaticSizes = Annotated[list[str] | None, _CompileOption("--pin", metavar="NAME=N", help=_PIN_HELP)]
DatabasePath = Annotated[Path | None, _CompileOption(help="A tuning database written by `tune`.")]
Threads = Annotated[int | None, Option(help="The thread count. Default: one per available CPU.")]
FunctionName = Annotated[str | None, Option(help="Default: main, or the module's only function.")]
AsJson = Annotated[bool, Option("--json", help="Print the result as one JSON object.")]


def parse_sizes(items: list[str] | None) -> dict[str, Any]:
    """Parse each `n=3` to an integer, and each `x=1x128` or `x=5x` to a shape."""
    sizes: dict[str, Any] = {}
    for item in items or ():
        name, _, value = item.rpartition("=")
        extents = value.removesuffix("x").split("x")
        if not name or not all(extent.isdecimal() for extent in extents):
            raise ArgumentError(f"Expected NAME=8 or NAME=1x128, but got {item!r}.")
        sizes[name] = tuple(map(int, extents)) if "x" in value else int(value)
    return sizes
