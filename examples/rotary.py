"""Rotary position embedding. `half` is solved from the shapes, and each position is checked."""

from typing import TypeVar

import torch

import tilery
from tilery.script import tirx as T

tokens, heads, half, context = map(TypeVar, ["tokens", "heads", "half", "context"])
Heads = T.Buffer((tokens, heads, "2 * half"), "float32")
Table = T.Buffer((context, half), "float32")


@T.prim_func
def kernel(x: Heads, positions: T.Buffer((tokens,), "int64"), cos: Table, sin: Table, out: Heads):
    for t in range(tokens):
        p = positions[t]
        for h, j in T.grid(heads, half):
            low, high = x[t, h, j], x[t, h, half + j]
            out[t, h, j] = low * cos[p, j] - high * sin[p, j]
            out[t, h, half + j] = high * cos[p, j] + low * sin[p, j]


def compute_reference(x, positions, cos, sin):
    low, high = x.chunk(2, -1)
    cos, sin = cos[positions, None], sin[positions, None]
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


if __name__ == "__main__":
    x, out = torch.randn(2, 100, 8, 64)
    angles = torch.outer(torch.arange(512), 10000 ** -(torch.arange(32) / 32))
    inputs = x, torch.arange(7, 107), angles.cos(), angles.sin()
    tilery.compile(kernel)(*inputs, out)
    torch.testing.assert_close(out, compute_reference(*inputs))
    print(out)
