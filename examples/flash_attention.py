"""Flash attention: each block of queries iterates over blocks of keys, with an online softmax.

The tiles hold one query in each column, so every step runs along whole vectors of queries.
"""

from typing import TypeVar

import torch

import tilery
from tilery.script import tirx as T
from tilery.script.tirx import tile as Tx

heads, queries, keys, head_dim = map(TypeVar, ["heads", "queries", "keys", "head_dim"])
Queries = T.Buffer((heads, queries, head_dim), "float32")
Keys = T.Buffer((heads, keys, head_dim), "float32")
QUERY_BLOCK, KEY_BLOCK = 32, 192


@T.prim_func
def kernel(q: Queries, k: Keys, v: Keys, out: Queries):
    for h, block in T.grid(heads, T.ceildiv(queries, QUERY_BLOCK)):
        query_start = block * QUERY_BLOCK
        count = T.min(QUERY_BLOCK, queries - query_start)
        scaled, output = [T.alloc_buffer((head_dim, QUERY_BLOCK), "float32") for _ in range(2)]
        scores = T.alloc_buffer((KEY_BLOCK, QUERY_BLOCK), "float32")
        row_max, rescale, row_sum = [T.alloc_buffer((QUERY_BLOCK,), "float32") for _ in range(3)]
        Tx.zero(scaled)
        for d, i in T.grid(head_dim, count):
            scaled[d, i] = q[h, query_start + i, d] * (1 / T.sqrt(T.float32(head_dim)))
        Tx.zero(output)
        Tx.zero(row_sum)
        Tx.fill(row_max, T.min_value("float32"))
        for key_block in range(T.ceildiv(keys, KEY_BLOCK)):
            key_start = key_block * KEY_BLOCK
            size = T.min(KEY_BLOCK, keys - key_start)
            Tx.gemm(scores[:size, :], k[h, key_start : key_start + size, :], scaled)
            Tx.copy(rescale, row_max)
            Tx.max(row_max, scores[:size, :], axes=0, accum=True)
            Tx.sub(rescale, rescale, row_max)
            Tx.exp(rescale)
            Tx.mul(row_sum, row_sum, rescale)
            Tx.mul(output, output, rescale)
            Tx.sub(scores[:size, :], scores[:size, :], row_max)
            Tx.exp(scores[:size, :])
            Tx.sum(row_sum, scores[:size, :], axes=0, accum=True)
            Tx.gemm(
                output,
                v[h, key_start : key_start + size, :],
                scores[:size, :],
                transpose_A=True,
                beta=1,
            )
        for i, d in T.grid(count, head_dim):
            out[h, query_start + i, d] = output[d, i] * (1 / row_sum[i])


def compute_reference(q, k, v):
    return torch.nn.functional.scaled_dot_product_attention(q[None], k[None], v[None])[0]


if __name__ == "__main__":
    q, k, v, out = torch.randn(4, 3, 200, 64)
    tilery.compile(kernel)(q, k, v, out)
    torch.testing.assert_close(out, compute_reference(q, k, v))
    print(out)
