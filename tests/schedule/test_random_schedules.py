"""Random steps, legal or not, on varied programs: those accepted must preserve the result.

The data are small integers, so sums are exact in any order.
"""

import collections
import json
import random

import numpy as np
import pytest

import tilery
from tilery.ir import find
from tilery.schedule import Schedule, ScheduleError, Trace
from tilery.tensor import Block
from tilery.tensor.verify import verify

# Each has inputs A (M, K) and B (K, N), and outputs C (M, N) and D (M,).
PROGRAMS = {
    "matmul and epilogue": """
    P = T.alloc_buffer((M, N))
    for i, j, k in T.grid(M, N, K):
        with T.sblock("P"):
            vi, vj, vk = T.axis.remap("SSR", [i, j, k])
            with T.init():
                P[vi, vj] = 0.0
            P[vi, vj] += A[vi, vk] * B[vk, vj]
    for i, j in T.grid(M, N):
        C[i, j] = T.if_then_else(K > 0, T.max(P[i, j], 0.0), 0.0)
    """,
    "matmul into the output": """
    for i, j, k in T.grid(M, N, K):
        with T.sblock("C"):
            vi, vj, vk = T.axis.remap("SSR", [i, j, k])
            with T.init():
                C[vi, vj] = 1.0
            C[vi, vj] += A[vi, vk] * B[vk, vj]
    """,
    "plain matmul and row sums": """
    for i, j in T.grid(M, N):
        C[i, j] = 0.0
        for k in range(K):
            C[i, j] += A[i, k] * B[k, j]
    for i, j in T.grid(M, N):
        D[i] += C[i, j]
    """,
    "chain": """
    X = T.alloc_buffer((K, M))
    Y = T.alloc_buffer((M, K))
    for i, k in T.grid(M, K):
        X[k, i] = A[i, k] * 2.0
    for i, k in T.grid(M, K):
        y = X[k, i] + A[i, k]
        Y[i, k] = y * y
    for i in range(M):
        D[i] = -100.0
        for k in range(K):
            D[i] = T.max(D[i], Y[i, k])
    """,
    "padded stencil": """
    X = T.alloc_buffer((M + 2, N + 2))
    Y = T.alloc_buffer((M + 2, N))
    for i, j in T.grid(M + 2, N + 2):
        X[i, j] = T.if_then_else(1 <= i and i <= M and 1 <= j and j <= N, C[i - 1, j - 1], 0.0)
    for i, j in T.grid(M + 2, N):
        Y[i, j] = 0.0
        for r in range(3):
            Y[i, j] += X[i, j + r]
    for i, j in T.grid(M, N):
        D[i] += Y[i, j] + Y[i + 2, N - 1 - j]
    """,
    "stencil in place": """
    X = T.alloc_buffer((M, N))
    for t in range(2):
        for i, j in T.grid(M, N):
            X[i, j] = C[i, j] + C[T.max(i - 1, 0), j]
        for i, j in T.grid(M, N):
            C[i, j] = X[i, j] - 1.0
    """,
    "two consumers": """
    X = T.alloc_buffer((M, N))
    S = T.alloc_buffer((M,))
    for i, j in T.grid(M, N):
        X[i, j] = C[i, j] + 1.0
    for i in range(M):
        S[i] = 0.0
        for j in range(N):
            S[i] += X[i, j]
    for i, j in T.grid(M, N):
        C[i, j] = X[i, j] - S[i]
    for i in range(M):
        D[i] = S[i]
    """,
    "recurrences marked spatial": """
    for i, j in T.grid(M - 1, N - 1):
        with T.sblock("C"):
            vi, vj = T.axis.remap("SS", [i, j])
            C[vi + 1, vj] = C[vi, vj + 1] + 1.0
    for i, k in T.grid(M, K):
        with T.sblock("D"):
            vi, vk = T.axis.remap("SR", [i, k])
            with T.init():
                D[vi] = 0.0
            D[vi] = A[vi, vk] - D[vi]
    """,
    "triangles and offsets": """
    X = T.alloc_buffer((M, N))
    for i, j in T.grid(M, N):
        X[i, j] = T.Cast("float32", i - j)
    for i in range(1, M):
        for j in range(T.min(i, N)):
            C[i, j] = X[i - 1, j]
    for i, k in T.grid(M, K):
        with T.sblock("D"):
            vi, vk = T.axis.remap("SR", [i, k])
            T.where(k <= i)
            with T.init():
                D[vi] = 0.0
            D[vi] += A[vi, vk]
    """,
    "gather and scatter": """
    X = T.alloc_buffer((M, N))
    for i, j in T.grid(M, N):
        X[i, j] = C[i, j] * 3.0
    for i, j in T.grid(M, N):
        D[T.Cast("int64", C[i, j]) % M] = X[i, T.Cast("int64", C[i, j]) % N]
    """,
    "a reduction over everything, repeated": """
    for t, i, j, k in T.grid(2, M, N, K):
        with T.sblock("D"):
            vi, vj, vk = T.axis.remap("SRR", [i, j, k])
            with T.init():
                D[vi] = 0.0
            D[vi] += A[vi, vk] + B[vk, vj]
    """,
    "rows with a scalar": """
    for i in T.serial(T.Cast("int32", M)):
        total = T.float32(0)
        for k in range(K):
            total += A[i, k]
        for j in range(N):
            C[i, j] = C[i, j] - total
    """,
}
MAPS = {
    1: [lambda i: [i // 2, i % 2], lambda i: [i // 2]],
    2: [lambda i, j: [j, i], lambda i, j: [j // 4, i, j % 4], lambda i, j: [i + j]],
}
STEPS = {
    **{"split": 6, "fuse": 2, "reorder": 4, "parallel": 1, "vectorize": 1, "unroll": 0.3},
    **{"bind": 0.3, "cache_read": 1, "cache_write": 1.5, "compute_at": 6, "reverse_compute_at": 6},
    **{"compute_inline": 0.5, "reverse_compute_inline": 1, "decompose_reduction": 1.5},
    **{"rfactor": 1.5, "transform_layout": 0.5, "set_scope": 0.2, "annotate": 0.2, "tensorize": 3},
}


def parse_program(body, sizes):
    """Parse `body`. `sizes` has an integer for M, N and K, or the letter if it is dynamic."""
    known = [f"TypeVar({size!r})" if isinstance(size, str) else size for size in sizes]
    header = """
M = {}
N = {}
K = {}
@T.prim_func
def main(A: T.Buffer((M, K)), B: T.Buffer((K, N)), C: T.Buffer((M, N)), D: T.Buffer((M,))):"""
    return tilery.parse(header.format(*known) + body)


def apply_random_step(sch, rng):
    names = [block.name for block in find(sch.mod, Block)] or ["C", "D", "X"]
    name = rng.choices(list(STEPS), list(STEPS.values()))[0]
    block, other = rng.choice(names), rng.choice(names)
    loops = sch.get_loops(other if name.endswith("_at") else block)
    if not loops:
        return None
    index = rng.randrange(len(loops))
    loop, method = loops[index], getattr(sch, name)
    if name == "split":
        factors = rng.choice([[None, 2], [None, 3], [None, 4], [2, None], [None, 2, 2], [1, None]])
        method(loop, factors if rng.random() < 0.8 else sch.sample_perfect_tile(loop, 2, 4))
    elif name == "fuse":
        method(*loops[index : index + rng.randint(2, 3)])
    elif name == "reorder":
        method(*rng.sample(loops, rng.randint(min(2, len(loops)), len(loops))))
    elif name == "bind":
        method(loop, "threadIdx.x")
    elif name in ("cache_read", "cache_write", "set_scope"):
        method(block, rng.randrange(2) if name == "cache_read" else 0, "local")
    elif name.endswith("_at"):
        method(block, loop, rng.random() < 0.3)
    elif name.endswith("_inline"):
        method(block)
    elif name == "decompose_reduction":
        method(block, loop)
    elif name == "rfactor":
        method(loop, rng.choice([0, -1]))
    elif name == "transform_layout":
        store = sch.get(sch.get_block(block)).body[-1]
        maps = MAPS.get(len(getattr(store, "indices", ())))
        if not maps:
            return None
        method(block, ("write", 0), rng.choice(maps))
    elif name == "annotate":
        method(loop, "note", sch.sample_categorical([1, 2, 3]))
    elif name == "tensorize":
        method(
            loop, rng.choice(["gemm", "gemm", "copy", "sum", "max", "fill", "add", "mul", "sub"])
        )
    else:
        method(loop)
    return name


def create_random_schedule(func, rng, attempts):
    sch, applied = Schedule(func, seed=rng.random()), []
    sch.annotate(sch.get_loops("D" if "D[" in func.script() else "C")[0], "first", 1)
    for _ in range(attempts):
        try:
            applied.append(apply_random_step(sch, rng))
        except ScheduleError:
            continue
    return sch, applied


def compute_outputs(function, sizes):
    m, n, k = sizes
    rng = np.random.default_rng(0)
    shapes = [(m, k), (k, n), (m, n), (m,)]
    arrays = [rng.integers(-3, 4, shape).astype(np.float32) for shape in shapes]
    function(*arrays)
    return np.concatenate([array.ravel() for array in arrays])


def check_random_schedule(name, seed, build=tilery.interpret):
    rng = random.Random(f"{name} {seed}")
    sizes = [rng.choice([letter, 4, 5, 6, 7, 8, 1]) for letter in "MNK"]
    sizes = list("MNK") if seed % 4 == 0 else sizes
    func = parse_program(PROGRAMS[name], sizes)
    sch, applied = create_random_schedule(func, rng, attempts=rng.randint(5, 24))
    verify(sch.mod["main"])
    scheduled = build(sch.mod)
    for trial in [(5, 7, 6), (4, 1, 3), (3, 4, 0), (0, 2, 2)][
        : 1 if set(sizes).isdisjoint("MNK") else 4
    ]:
        actual = [
            size if isinstance(size, int) else trial_size for size, trial_size in zip(sizes, trial)
        ]
        np.testing.assert_array_equal(
            compute_outputs(scheduled, actual),
            compute_outputs(tilery.interpret(func), actual),
            err_msg=f"{actual}\n{sch.trace}\n{sch.mod.script()}",
        )
    return func, sch, applied


def test_random_schedules_preserve_the_result_and_replay():
    counts = collections.Counter()
    for name in PROGRAMS:
        for seed in range(10):
            func, sch, applied = check_random_schedule(name, seed)
            counts.update(applied)
            replayed = Schedule(func)
            Trace.from_json(json.loads(json.dumps(sch.trace.as_json()))).apply_to_schedule(replayed)
            tilery.assert_structural_equal(replayed.mod, sch.mod)
            tilery.assert_structural_equal(tilery.parse(sch.mod.script()), sch.mod)
    assert set(STEPS) <= set(counts)


@pytest.mark.parametrize("name", PROGRAMS)
def test_random_schedules_compile(name):
    for seed in range(100, 103):
        check_random_schedule(name, seed, tilery.compile)


@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
def test_many_random_schedules(name):
    for seed in range(10, 60):
        check_random_schedule(name, seed, tilery.compile if seed % 3 == 0 else tilery.interpret)
