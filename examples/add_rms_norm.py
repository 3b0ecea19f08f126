"""A residual addition and an RMS norm, as plain loops. The rows are parallelized and vectorized."""

from typing import TypeVar

import torch

import tilery
from tilery.script import tirx as T

rows, width = map(TypeVar, ["rows", "width"])
Matrix = T.Buffer((rows, width), "float32")


@T.prim_func
def kernel(x: Matrix, residual: Matrix, weight: T.Buffer((width,), "float32"), out: Matrix):
    for i in range(rows):
        squares: T.float32 = 0
        for j in range(width):
            hidden = x[i, j] + residual[i, j]
            squares += hidden * hidden
        scale = 1 / T.sqrt(squares / width + 1e-6)
        for j in range(width):
            out[i, j] = (x[i, j] + residual[i, j]) * scale * weight[j]


def compute_reference(x, residual, weight):
    return torch.nn.functional.rms_norm(x + residual, weight.shape, weight, eps=1e-6)


if __name__ == "__main__":
    x, residual, out = torch.randn(3, 100, 1000)
    weight = torch.randn(1000)
    tilery.compile(kernel)(x, residual, weight, out)
    torch.testing.assert_close(out, compute_reference(x, residual, weight))
    print(out)
