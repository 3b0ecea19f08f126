"""The error of a long reduction or scan does not grow with its length.

Equal terms all round in one direction, so they are the worst case: a sequential float32 sum of a
million of them errs by 1%.
"""

import math
from random import Random

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.nn import functional

import tilery

LENGTH = 1 << 20
TOLERANCE = 1e-5


def make_terms(*shape, dtype="float32"):
    return np.full(shape, 0.1, dtype)


def parse_kernel(parameters, body):
    lines = "\n    ".join(body.strip("\n").splitlines())
    return tilery.parse(f"@T.prim_func\ndef main({parameters}):\n    {lines}")


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def export_function(function, x, is_dynamic):
    shapes = [[torch.export.Dim.AUTO] * x.ndim] if is_dynamic else None
    return torch.export.export(Function(function), (x,), dynamic_shapes=shapes)


def scatter_add_rows(x):
    index = (x[:, 0] < 0).long()
    return x.new_zeros(3, x.shape[1]).index_add(0, index, x)


OPERATORS = {
    "sum": (lambda x: x.sum(), (LENGTH,)),
    "row sums": (lambda x: x.sum(1), (3, LENGTH)),
    "channel means": (lambda x: x.mean((0, 1)), (1024, 1024, 3)),
    "wide column sums": (lambda x: x.sum(0), (1 << 15, 300)),
    "short nested axes": (lambda x: x[:, :99, :99].sum((0, 1, 2)), (100, 100, 100, 2)),
    "outer and inner axes": (lambda x: x.sum((0, 2)), (1 << 17, 3, 5)),
    "column norms": (lambda x: torch.linalg.vector_norm(x, dim=0), (1 << 17, 16)),
    "weighted column sums": (lambda x: (x * x[:, :1]).sum(0), (1 << 17, 16)),
    "softmax": (
        lambda x: (x - torch.arange(x.shape[0])[:, None].eq(0) * -1).softmax(0),
        (LENGTH, 2),
    ),
    "global average pool": (lambda x: functional.adaptive_avg_pool2d(x, 1), (1, 2, 1024, 1024)),
    "channels-last pool": (
        lambda x: functional.avg_pool2d(x.permute(0, 3, 1, 2), 300, 100),
        (1, 500, 500, 8),
    ),
    "cumsum": (lambda x: x.cumsum(0), (LENGTH,)),
    "column cumsum": (lambda x: x.cumsum(0), (1 << 17, 11)),
    "product": (lambda x: (1 + x * 2**-20).prod(0), (LENGTH, 2)),
    "index_add": (scatter_add_rows, (1 << 17, 9)),
}


@pytest.mark.parametrize("is_dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("name", OPERATORS)
def test_operator_is_accurate(name, is_dynamic):
    function, shape = OPERATORS[name]
    x = torch.from_numpy(make_terms(*shape))
    actual = tilery.compile(export_function(function, x, is_dynamic))(x)
    expected = (1 + x * 2**-20).double().prod(0) if name == "product" else function(x.double())
    torch.testing.assert_close(actual.double(), expected, rtol=TOLERANCE, atol=0)


@pytest.mark.parametrize("run", [tilery.compile, tilery.interpret])
def test_channel_deviation_of_a_4k_image_is_accurate(run):
    image = torch.randint(200, 216, (2160, 3840, 3), generator=torch.manual_seed(0)).float()
    tensor = 'R.Tensor((2160, 3840, 3), "float32")'
    program = tilery.parse(f"@R.function\ndef main(x: {tensor}):\n    return R.std(x, axis=[0, 1])")
    actual = run(program)(image.numpy())
    np.testing.assert_allclose(actual, image.double().std((0, 1)), rtol=TOLERANCE)


@pytest.mark.parametrize("function", [lambda x: x.sum(0), lambda x: x.cumsum(0)[-1]])
def test_float64_is_accurate(function):
    x = torch.from_numpy(make_terms(LENGTH, 3, dtype="float64"))
    actual = tilery.compile(export_function(function, x, False))(x)
    np.testing.assert_allclose(actual, math.fsum([0.1] * LENGTH), rtol=3e-14)


@pytest.mark.parametrize("special", [math.inf, -math.inf, math.nan, 3e38])
@pytest.mark.parametrize("function", [lambda x: x.sum(0), lambda x: x.cumsum(0)])
def test_non_finite_terms_propagate(function, special):
    x = torch.ones(2000, 3)
    x[700, 0] = x[900:902, 1] = special
    actual = tilery.compile(export_function(function, x, False))(x)
    torch.testing.assert_close(actual, function(x), equal_nan=True)


#: Kernels from `A`, of shape (n, 8), to `B`, of the same shape and zeroed; and NumPy's result for
#: the leading elements of `B`.
KERNELS = {
    "full reduction": ("for i, j in T.grid(n, 8):\n    B[0, 0] += A[i, j]", np.sum),
    "columns": ("for i, j in T.grid(n, 8):\n    B[0, j] += A[i, j]", lambda a: a.sum(0)),
    "strided": ("for i in range(n):\n    B[0, 0] -= A[i, 3]", lambda a: -a[:, 3].sum()),
    "conditional": (
        "for i, j in T.grid(n, 8):\n    if A[i, j] > 0:\n        B[0, j] += A[i, j]",
        lambda a: a.sum(0),
    ),
    "with a maximum": (
        "for i in range(n):\n    B[0, 0] += A[i, 0]\n    B[0, 1] = T.max(B[0, 1], A[i, 0])",
        lambda a: [a[:, 0].sum(), a.max()],
    ),
    "break": (
        "for i in range(n):\n    if A[i, 0] < 0:\n        break\n    B[0, 0] += A[i, 0]",
        lambda a: a[:, 0].sum(),
    ),
    "while": (
        "i = T.int64(0)\nwhile i < n:\n    B[0, 0] += A[i, 0] * A[i, 1]\n    i += 1",
        lambda a: a[:, 0] @ a[:, 1],
    ),
    "running sum": (
        "s = T.float32(0)\nfor i, j in T.grid(n, 8):\n    s += A[i, j]\n    B[i, j] = s",
        np.cumsum,
    ),
    "sum in a variable": (
        "s = T.float32(0)\nfor i, j in T.grid(n, 8):\n    t = s + A[i, j]\n    B[i, j] = t\n"
        "    s = t",
        np.cumsum,
    ),
    "previous element in a variable": (
        "for j in range(8):\n    B[0, j] = A[0, j]\n    for i in range(1, n):\n"
        "        previous = B[i - 1, j]\n        B[i, j] = previous + A[i, j]",
        lambda a: a.cumsum(0),
    ),
    "recurrence": (
        "for j in range(8):\n    B[0, j] = A[0, j]\n"
        "for i in range(1, n):\n    for j in range(8):\n        B[i, j] = B[i - 1, j] + A[i, j]",
        lambda a: a.cumsum(0),
    ),
    "guarded recurrence": (
        "for j, i in T.grid(8, n):\n    B[i, j] = A[i, j] + T.if_then_else(i > 0, B[i - 1, j], 0)",
        lambda a: a.cumsum(0),
    ),
    "in place": (
        "for i, j in T.grid(n, 8):\n    B[i, j] = A[i, j]\n"
        "for j in range(8):\n    for i in range(1, n):\n        B[i, j] += B[i - 1, j]",
        lambda a: a.cumsum(0),
    ),
    "segments": (
        "s = T.float32(0)\nfor i, j in T.grid(n, 8):\n    if i == n // 2 and j == 0:\n"
        "        s = T.float32(0)\n    s += A[i, j]\n    B[i, j] = s",
        lambda a: a.reshape(2, -1).cumsum(1),
    ),
    "histogram": (
        "H = T.alloc_buffer((300,))\nfor j in range(300):\n    H[j] = 0\n"
        "for i, j in T.grid(n, 8):\n    H[T.int64(A[i, j] * 25)] += A[i, j]\nB[0, 0] = H[2]",
        np.sum,
    ),
    "view": (
        "V = T.decl_buffer((8,), data=B.data)\nfor i, j in T.grid(n, 8):\n    V[j] += A[i, j]",
        lambda a: a.sum(0),
    ),
    "tile": ("Tx.sum(B[0, :], A[:, :], axes=0)", lambda a: a.sum(0)),
    "tiles in a loop": (
        "for i in range(n):\n    Tx.sum(B[0, 0:1], A[i : i + 1, :], accum=True)",
        np.sum,
    ),
    "user Kahan sum": (
        "s = T.float32(0)\nc = T.float32(0)\nfor i, j in T.grid(n, 8):\n    y = A[i, j] - c\n"
        "    old = s + 0\n    s += y\n    c = (s - old) - y\nB[0, 0] = s",
        np.sum,
    ),
}


def check_kernel(name, row_count, run, dtype="float32", tolerance=TOLERANCE):
    body, reference = KERNELS[name]
    buffer = f'T.Buffer(("n", 8), "{dtype}")'
    kernel = parse_kernel(f"A: {buffer}, B: {buffer}", f"n = A.shape[0]\n{body}")
    a = make_terms(row_count, 8, dtype=dtype)
    run(kernel)(a, b := np.zeros_like(a))
    expected = np.ravel(reference(np.float64(a)))
    np.testing.assert_allclose(np.float64(b).ravel()[: expected.size], expected, rtol=tolerance)


@pytest.mark.parametrize("name", KERNELS)
def test_plain_loops_are_accurate(name):
    for row_count in (2, 258, 1 << 18):
        check_kernel(name, row_count, tilery.compile)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", ["full reduction", "columns", "strided", "recurrence"])
def test_16_bit_accumulators_do_not_stagnate(name, dtype):
    check_kernel(name, 1 << 14, tilery.compile, dtype, 8 * float(ml_dtypes.finfo(dtype).eps))


def test_scheduled_reduction_is_accurate():
    kernel = parse_kernel(
        f"A: T.Buffer(({LENGTH // 8}, 16)), B: T.Buffer((16,))",
        f"""
for k, j in T.grid({LENGTH // 8}, 16):
    with T.sblock("sum"):
        vk, vj = T.axis.remap("RS", [k, j])
        with T.init():
            B[vj] = 0
        B[vj] += A[vk, vj]""",
    )
    schedule = tilery.Schedule(kernel)
    k, j = schedule.get_loops(schedule.get_sblock("sum"))
    schedule.split(k, [None, 100])
    schedule.vectorize(j)
    a, b = make_terms(LENGTH // 8, 16), make_terms(16)
    tilery.compile(schedule)(a, b)
    np.testing.assert_allclose(b, np.float64(a).sum(0), rtol=TOLERANCE)


def generate_statements(random, variables, depth):
    """Return random lines that accumulate into, read and reset the buffers `B` and `S`."""

    def choose_element():
        indices = ["0", "1", *(f"{v} % 4" for v in variables), *variables[1:]]
        indices += [f"K[{variables[0]}]", f"({variables[0]} + 3) % 4"]
        return f"{random.choice('BS')}[{random.choice(indices)}]"

    def choose_condition():
        variable = random.choice(variables)
        return random.choice([f"{variable} == 0", f"{variable} % 3 == 1", "A[i] > 0", "m > 2"])

    lines = []
    for _ in range(random.randint(1, 3)):
        kind, element = random.random(), choose_element()
        term = random.choice(["A[i]", f"A[{variables[-1]}]", "A[i] * A[0]", "1"])
        if kind < 0.2 and depth < 2:
            header = f"for j{depth} in range({random.choice(['3', 'm', 'i % 3'])}):"
            body = generate_statements(random, [*variables, f"j{depth}"], depth + 1)
        elif kind < 0.35 and depth < 2:
            header, body = (
                f"if {choose_condition()}:",
                generate_statements(random, variables, depth + 1),
            )
        elif kind < 0.45:
            header, body = f"if {choose_condition()}:", [f"{element} = {term}"]
        elif kind < 0.48:
            header, body = "if i == 500:", [random.choice(["break", "continue"])]
        else:
            forms = [f"{element} += {term}"] * 4 + [f"{element} = {element} - {term}"]
            forms += [f"C[i] = {element}", f"C[i + 1] = C[i] + {term}"]
            name = f"v{random.getrandbits(32)}"
            forms += [f"{name} = {element} + {term}; C[i] = {name}; {element} = {name}"]
            forms += [f"{name} = {element}; C[i] = {name}; {element} = {name} + {term}"]
            header, body = random.choice(forms), []
        lines += [header, *(f"    {line}" for line in body)]
    return lines


@pytest.mark.parametrize("seed", range(40))
def test_random_loops_match_python(seed):
    """Use small integers, so that any order of summation has exactly Python's result."""
    lines = ["for t in range(4):", "    S[t] = t", "for i in range(n):"]
    lines += [f"    {line}" for line in generate_statements(Random(seed), ["i"], 0)]
    body = "\n".join([*lines, "for t in range(4):", "    C[t] += S[t]"])
    parameters = 'A: T.Buffer((900,)), K: T.Buffer((900,), "int64"), B: T.Buffer((4,)), '
    parameters += "C: T.Buffer((901,)), n: T.int64, m: T.int64"
    kernel = tilery.compile(parse_kernel(parameters, f"S = T.alloc_buffer((4,))\n{body}"))
    random = np.random.default_rng(seed)
    a, k = np.float32(random.integers(-2, 4, 900)), random.integers(0, 4, 900)
    for n, m in [(0, 2), (100, 4), (257, 0), (900, 3)]:
        expected = {"B": np.ones(4), "C": np.ones(901), "S": np.zeros(4)}
        exec(body, expected | {"A": a, "K": k, "n": n, "m": m})
        kernel(a, k, b := np.ones(4, "float32"), c := np.ones(901, "float32"), n, m)
        np.testing.assert_array_equal(b, expected["B"], body)
        np.testing.assert_array_equal(c, expected["C"], body)
