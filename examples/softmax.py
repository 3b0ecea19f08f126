"""Softmax on tiles, a row at a time. The subtraction and the exponential become one loop."""

from typing import TypeVar

import torch

import tilery
from tilery.script import tirx as T
from tilery.script.tirx import tile as Tx

rows, width = map(TypeVar, ["rows", "width"])
Matrix = T.Buffer((rows, width), "float32")


@T.prim_func
def kernel(x: Matrix, out: Matrix):
    for i in range(rows):
        row_max = T.alloc_buffer((1,), "float32")
        row_sum = T.alloc_buffer((1,), "float32")
        Tx.max(row_max, x[i, :])
        Tx.sub(out[i, :], x[i, :], row_max)
        Tx.exp(out[i, :])
        Tx.sum(row_sum, out[i, :])
        Tx.mul(out[i, :], out[i, :], 1 / row_sum[0])


def compute_reference(x):
    return torch.softmax(x, -1)


if __name__ == "__main__":
    x, out = torch.randn(2, 100, 1000)
    tilery.compile(kernel)(x, out)
    torch.testing.assert_close(out, compute_reference(x))
    print(out)
