"""Storing keys and values in a paged KV cache. They may be slices of one wider tensor.

The compiler cannot prove that the slots differ, so `T.parallel` asserts it.
"""

from typing import TypeVar

import torch

import tilery
from tilery.script import tirx as T
from tilery.script.tirx import tile as Tx

tokens, capacity, width, stride = map(TypeVar, ["tokens", "capacity", "width", "stride"])
New = T.Buffer((tokens, width), "float32", strides=(stride, 1))
Cache = T.Buffer((capacity, width), "float32")


@T.prim_func
def kernel(k: New, v: New, slots: T.Buffer((tokens,), "int64"), k_cache: Cache, v_cache: Cache):
    for t in T.parallel(tokens):
        Tx.copy(k_cache[slots[t], :], k[t, :])
        Tx.copy(v_cache[slots[t], :], v[t, :])


def compute_reference(k, v, slots, k_cache, v_cache):
    return k_cache.index_copy_(0, slots, k), v_cache.index_copy_(0, slots, v)


if __name__ == "__main__":
    _, k, v = torch.randn(100, 3 * 256).chunk(3, -1)
    slots, caches = torch.randperm(400)[:100], torch.zeros(2, 400, 256)
    tilery.compile(kernel)(k, v, slots, *caches)
    torch.testing.assert_close(
        tuple(caches), compute_reference(k, v, slots, *torch.zeros(2, 400, 256))
    )
    print(caches[0, slots])
