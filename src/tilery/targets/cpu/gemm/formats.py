"""Reading the `GemmFormat` of a layout."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from tilery.base import Target
from tilery.lower.dispatch import fail, list_variants
from tilery.tensor import Layout, Packed
from tilery.tensor.gemm_format import GemmFormat


def _list_formats(base: GemmFormat) -> Iterator[GemmFormat]:
    """Yield each format that the compiler or the tuner can derive from `base`."""
    options = base.list_tuning_options()
    for values in itertools.product(*options.values()):
        format = base.apply_tuning_options(**dict(zip(options, values)))
        yield from (format, *format.list_specializations())


def get_gemm_format(layout: Layout | None, target: Target) -> GemmFormat | None:
    """Return the format of `layout`, or None if that is not packed.

    A layout that was parsed or unpickled has only a name, which the registered variants resolve.
    """
    if not isinstance(layout, Packed):
        return None
    if isinstance(layout.format, GemmFormat):
        return layout.format
    for variant in list_variants("gemm", target.kind):
        if callable(variant.formats) and isinstance(base := variant.formats(target), GemmFormat):
            for format in _list_formats(base):
                if layout.format in (str(format), variant.name):
                    return format
    fail(f"no gemm variant for {target} has the packed format {layout.format!r}")
