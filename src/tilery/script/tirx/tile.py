"""`Tx`, the tile primitives. `Tx.warp`, `Tx.wg` and `Tx.cta` hold them for wider scopes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tilery.base import IRError
from tilery.ir import Const
from tilery.script.parser.untrusted import Namespace
from tilery.tensor import Body, TileCall
from tilery.tensor.primitives import PRIMITIVES
from tilery.tensor.tiles import build_tile_statements


def _build_gemm_async(op: str, *args: Any, **config: Any) -> TileCall | Body:
    """Accept TVM's (C, A, B, SFA, SFB, transA, transB, accum), with or without SFA and SFB."""
    scale_factors = [config.pop("SFA", None), config.pop("SFB", None)]
    if not any(isinstance(arg, int | Const) for arg in args[3:5]):
        scale_factors += args[3:5]
        args = args[:3] + args[5:]
    if any(factor is not None for factor in scale_factors):
        raise IRError(f"Tx.{op}: SFA and SFB must be None, as block scaling is not supported.")
    return build_tile_statements(op, *args, **config)


@dataclass(frozen=True)
class Scope(Namespace):
    """The tile primitives, executed cooperatively by the threads of one execution scope."""

    _name: str

    def __getattr__(self, op: str) -> Callable[..., TileCall | Body]:
        if op == "__name__":
            return f"Tx.{self._name}"  # type: ignore[return-value]
        if op not in PRIMITIVES:
            raise AttributeError(f"There is no tile primitive {op!r}.")
        build = _build_gemm_async if op == "gemm_async" else build_tile_statements
        return functools.partial(build, op, scope=self._name)

    def __dir__(self) -> list[str]:
        return list(PRIMITIVES)


thread, warp, wg, cta = Scope("thread"), Scope("warp"), Scope("wg"), Scope("cta")


def __getattr__(op: str) -> Callable[..., TileCall | Body]:
    return thread.__getattr__(op)


def __dir__() -> list[str]:
    return [*dir(thread), "thread", "warp", "wg", "cta"]
