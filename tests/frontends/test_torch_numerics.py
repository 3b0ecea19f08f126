"""Type promotion, rounding, special values and Python numbers, against eager PyTorch."""

import functools
import itertools
import math
import operator

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim
from torch.testing import assert_close

import tilery

aten = torch.ops.aten
HALF_DTYPES = [torch.bfloat16, torch.float16]
DIVISIONS = [
    operator.floordiv,
    operator.mod,
    torch.fmod,
    functools.partial(torch.div, rounding_mode="trunc"),
    functools.partial(torch.div, rounding_mode="floor"),
]
assert_equal = functools.partial(assert_close, rtol=0, atol=0, equal_nan=True)


@pytest.fixture(autouse=True)
def seed_generator():
    torch.manual_seed(0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, *HALF_DTYPES])
def test_power_of_one_half_at_special_values(dtype, export_function):
    def function(x):
        return x**0.5, x**-0.5, 1 / x**0.5, (x * 1).pow_(0.5), x ** torch.full_like(x, 0.5)

    x = torch.tensor([-math.inf, -0.0, 0.0, 4.0, -4.0, math.inf, math.nan], dtype=dtype)
    assert_equal(tilery.compile(export_function(function, x))(x), function(x))


@pytest.mark.parametrize("divide", [*DIVISIONS, lambda x, y: (x + 0).remainder_(y)])
def test_integer_division_by_zero_raises(divide, export_function):
    def function(x, y):
        return divide(x, y)[:1]  # It raises for an element that is not read, too.

    x, y = torch.tensor([7, -7, 5]), torch.tensor([-2, 3, 1])
    model = tilery.compile(export_function(function, x, y))
    assert_equal(model(x, y), function(x, y))
    with pytest.raises(tilery.TileryError, match=r"division by zero in aten\..*\.py:\d+"):
        model(x, torch.tensor([-2, 3, 0]))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: x // 0,
        lambda x, y: x.byte() % 256,
        lambda x, y: x // y.item(),
        lambda x, y: x * (7 // y.item()),
        lambda x, y: x * (1 / y.float().item()),
    ],
)
def test_division_by_a_scalar_zero_raises(function, interpret_function):
    x, y = torch.tensor([7, -7]), torch.tensor(0)
    with pytest.raises(tilery.TileryError, match="ivision by zero"):
        interpret_function(function, x, y)(x, y)


def test_empty_integer_division_by_zero_does_not_raise(interpret_function):
    def function(x, y):
        return x[:0] // y, x + y

    x, y = torch.tensor([7, -7]), torch.tensor(0)
    assert_equal(interpret_function(function, x, y)(x, y), function(x, y))


def test_inplace_operators_compute_in_the_promoted_dtype(interpret_function):
    def function(single, double, narrow, wide):
        return (
            (single + 0).add_(double),
            (single + 0).sub_(-double),
            (single + 0).remainder_(double),
            (narrow + 0).floor_divide_(wide),
            (narrow + 0).remainder_(wide),
            (narrow + 0).clamp_(max=wide),
            (narrow + 0).bitwise_right_shift_(wide.abs()),
        )

    floats = torch.tensor([1e8]), torch.tensor([-1e8 + 1], dtype=torch.float64)
    inputs = *floats, torch.tensor([100, -100], dtype=torch.int8), torch.tensor([256, 259])
    assert_equal(interpret_function(function, *inputs)(*inputs), function(*inputs))


@pytest.mark.parametrize("dtype", HALF_DTYPES)
def test_operands_are_rounded_to_a_16_bit_result_dtype(dtype, interpret_function):
    def function(x, y, integers):
        operators = operator.add, operator.sub, operator.mul, *DIVISIONS[1:4]
        pairs = (x, y), (x, 0.1), (x, integers)
        return tuple(op(*pair) for op in operators for pair in pairs)

    x, y = (torch.randn(2, 200) * torch.tensor([[100], [1]])).to(dtype)
    inputs = x, y, torch.randint(1, 5000, [200])
    assert_equal(interpret_function(function, *inputs)(*inputs), function(*inputs))


def test_narrow_integers_wrap_in_casts_but_not_in_bounds(interpret_function):
    def function(x):
        pixels = x.to(torch.uint8)
        return pixels, x.to(torch.int8), pixels.clamp_min(-3), pixels.clamp_max(300)

    x = torch.tensor([-2.5, -1, 0.5, 200, 255.9, 256, 300])
    assert_equal(interpret_function(function, x)(x), function(x))


def test_results_of_mixed_dtype_operands_have_the_dtypes_of_eager_mode(interpret_function):
    """Exporting records other dtypes for all of these."""

    def function(x, weight):
        loss = F.binary_cross_entropy(x, x.round(), weight)
        return (
            *(
                loss,
                loss * 2,
                loss.sum().float(),
                F.huber_loss(x, weight),
                F.soft_margin_loss(x, weight),
            ),
            torch.addr(weight, x, x, beta=0),
            *aten.native_layer_norm(x, [7], weight, weight, 1e-3),
        )

    inputs = torch.rand(7).bfloat16(), torch.rand(7)
    actual = interpret_function(function, *inputs)(*inputs)
    assert_close(actual, function(*inputs), rtol=2e-2, atol=1e-3)


def test_arithmetic_on_a_float_item(export_function):
    def function(x):
        s = x[0].item()
        numbers = (
            *(s * 2, 1 / s + s / 3, s // 0.3, s % 0.3, s**2, -s, abs(s), s / x.shape[0]),
            *(torch.sym_max(s, 0.5), torch.sym_sqrt(abs(s)), torch.sym_ite(s > 1, s, s * 2)),
            *(math.floor(s * 5) + 1, math.ceil(s), math.trunc(s), round(s * 2), s > 1),
        )
        tensors = (
            *(x * (s * 2), x.clamp(max=s / 2), F.leaky_relu(x, s), F.softplus(x, abs(s))),
            *(x.new_full([2], s + 1), torch.zeros(math.trunc(abs(s) * 4))),
        )
        return numbers, tensors

    model = tilery.compile(export_function(function, torch.ones(3)))
    for value in (1.25, -2.7, 0.1):
        x = torch.tensor([value, -1, 3])
        (numbers, tensors), (expected_numbers, expected_tensors) = model(x), function(x)
        assert numbers == pytest.approx(expected_numbers, rel=1e-15)
        assert_close(tensors, expected_tensors)
    with pytest.raises(tilery.TileryError, match="range of int64"):
        tilery.compile(export_function(lambda x: math.floor(x.item()), x[0]))(x[0] * math.inf)


def test_integer_item_is_exact_over_the_range_of_int64(export_function):
    def function(x, index):
        n = index.item()
        return n, n // 2, n % 7, n & 5, n > 0, x[:n], x[n:]

    x = torch.arange(6.0)
    model = tilery.compile(export_function(function, x, torch.tensor(2)))
    for index in map(torch.tensor, (-(2**63), -(2**32), -5, 0, 3, 2**32 + 1, 2**63 - 1)):
        assert_equal(model(x, index), function(x, index))


def test_views_at_an_index_that_depends_on_data(export_function):
    def function(x, index):
        return x[index.item()], x.narrow(0, index.item(), 2)

    x = torch.arange(6.0)
    model = tilery.compile(export_function(function, x, torch.tensor(2)))
    for index in map(torch.tensor, (0, 4, -3)):
        assert_equal(model(x, index), function(x, index))
    for index in map(torch.tensor, (5, -7)):
        with pytest.raises(tilery.TileryError):
            model(x, index)


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32, torch.bfloat16])
def test_linspace_converts_its_bounds_to_the_dtype_first(dtype, interpret_function):
    def function(start, end):
        bounds = (start, end), (4.3, end), (start, -7.9), (3, 2**40 + 1)
        return tuple(torch.linspace(*pair, n, dtype=dtype) for pair in bounds for n in (0, 1, 50))

    inputs = torch.tensor(4.3), torch.tensor(-3)
    actual, tolerance = interpret_function(function, *inputs)(*inputs), {}
    if dtype is torch.bfloat16:  # PyTorch rounds the step and each multiplication to bfloat16.
        tolerance = {"rtol": 2e-2, "atol": 5e-2}
    assert_close(actual, function(*inputs), **tolerance)


def test_flash_attention_returns_the_log_sum_exp(interpret_function):
    def function(query, key, mask):
        return aten._scaled_dot_product_flash_attention_for_cpu(query, key, key, attn_mask=mask)

    mask = torch.zeros(3, 5).index_fill(0, torch.tensor(1), -math.inf)
    inputs = torch.randn(2, 2, 3, 8), torch.randn(2, 2, 5, 8), mask
    assert_close(interpret_function(function, *inputs)(*inputs), function(*inputs))


@pytest.mark.parametrize(
    ("dtype", "rank", "mode"),
    [
        (torch.bfloat16, 2, "bilinear"),
        (torch.float16, 3, "nearest"),
        pytest.param(torch.float16, 2, "bicubic", marks=pytest.mark.slow),
        pytest.param(torch.bfloat16, 3, "bilinear", marks=pytest.mark.slow),
    ],
)
def test_16_bit_grid_sample_rounds_as_pytorch_does(dtype, rank, mode, interpret_function):
    def function(image, grid):
        options = itertools.product(("zeros", "border", "reflection"), (False, True))
        return tuple(F.grid_sample(image, grid, mode, *pair) for pair in options)

    image, grid = torch.randn(2, 3, *(4, 5, 20)[-rank:]), torch.rand(2, *[6] * rank, rank) * 4 - 2
    inputs = image.to(dtype), grid.to(dtype)
    assert_close(interpret_function(function, *inputs)(*inputs), function(*inputs))


@pytest.mark.parametrize(
    ("dtype", "largest", "is_sorted"), [(torch.int64, True, True), (torch.bfloat16, False, False)]
)
def test_topk_orders_ties_as_pytorch_does(dtype, largest, is_sorted, export_function):
    def function(x, counter):
        return tuple(x.topk(counter.shape[0], 1, largest, is_sorted))

    examples = torch.zeros(8, 30, dtype=dtype), torch.zeros(4)
    shapes = {1: Dim.DYNAMIC}, {0: Dim.DYNAMIC}
    model = tilery.compile(export_function(function, *examples, dynamic_shapes=shapes))
    for length, value_count in itertools.product((1, 3, 4, 10, 17, 64, 200, 1000), (2, 9, 1000)):
        x, ramp = torch.randint(value_count, (8, length)), torch.arange(length)
        x[0] = torch.minimum(ramp, length - ramp) // 2  # Its pivots exhaust the depth limit.
        for k in {0, 1, min(3, length), length // 2, length}:
            inputs = x.to(dtype), torch.zeros(k)
            assert_equal(model(*inputs), function(*inputs))
