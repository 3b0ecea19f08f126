"""SwiGLU as two tile calls on whole tensors. They fuse, so `activated` never exists in memory."""

from typing import TypeVar

import torch

import tilery
from tilery.script import tirx as T
from tilery.script.tirx import tile as Tx

rows, width = map(TypeVar, ["rows", "width"])
Matrix = T.Buffer((rows, width), "float32")


@T.prim_func
def kernel(gate: Matrix, up: Matrix, out: Matrix):
    activated = T.alloc_buffer((rows, width), "float32")
    Tx.silu(activated, gate)
    Tx.mul(out, activated, up)


def compute_reference(gate, up):
    return torch.nn.functional.silu(gate) * up


if __name__ == "__main__":
    gate, up, out = torch.randn(3, 100, 1000)
    tilery.compile(kernel)(gate, up, out)
    torch.testing.assert_close(out, compute_reference(gate, up))
    print(out)
