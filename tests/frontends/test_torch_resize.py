"""`F.interpolate` against eager PyTorch, with scales that are not exact in binary."""

import random

import pytest
import torch
import torch.nn.functional as F

import tilery
from tilery.frontends.torch import import_program

SCALES = [1 / 3, 0.1, 0.3, 0.6, 0.7, 1.0, 1.01, 1.1, 1.2, 4 / 3, 1.7, 2.0, 2.01, 2.1, 7 / 3, 3.0]
LINEAR_MODES = {1: "linear", 2: "bilinear", 3: "trilinear"}


class Interpolate(torch.nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.options = options

    def forward(self, x):
        return F.interpolate(x, **self.options)


def make_image(shape, dtype, seed=0):
    generator = torch.Generator().manual_seed(seed)
    if dtype == torch.uint8:
        return torch.randint(0, 256, shape, dtype=dtype, generator=generator)
    return torch.randn(shape, generator=generator).to(dtype)


def make_random_case(seed):
    """Return a module that interpolates, and its input."""
    rng = random.Random(seed)
    rank = rng.choice([1, 2, 2, 2, 2, 3])
    modes = ["nearest", "nearest-exact", LINEAR_MODES[rank]]
    mode = rng.choice(modes + ["bilinear", "bicubic", "bicubic", "lanczos", "area"] * (rank == 2))
    options = {"mode": mode}
    dtypes = [torch.float32, torch.float32, torch.float64]
    if mode in ("bilinear", "bicubic", "lanczos"):
        options["antialias"] = mode == "lanczos" or rng.random() < 0.4
    if mode not in ("linear", "trilinear", "area"):
        dtypes += [torch.uint8] * 2
    if "linear" in mode or mode == "bicubic":
        options["align_corners"] = rng.random() < 0.3
    scales, long_axis = [rng.choice(SCALES) for _ in range(rank)], rng.randrange(rank)
    limits = [rng.choice([8, 90, 900]) if axis == long_axis else 8 for axis in range(rank)]
    sizes = [max(rng.randint(1, n), int(1 / scale) + 1) for n, scale in zip(limits, scales)]
    if rng.random() < 0.3:
        options["size"] = [int(size * scale) for size, scale in zip(sizes, scales)]
    else:
        options |= {"scale_factor": scales, "recompute_scale_factor": rng.random() < 0.15}
    x = make_image([rng.choice([1, 2]), rng.choice([1, 2, 5]), *sizes], rng.choice(dtypes), seed)
    if rank > 1 and rng.random() < 0.3:
        x = x.to(memory_format=torch.channels_last if rank == 2 else torch.channels_last_3d)
    return Interpolate(**options), x


def interpret_program(program, x):
    return torch.as_tensor(tilery.interpret(import_program(program, None))(x.numpy()))


def run_program(program, x):
    return tilery.compile(program)(x)


@pytest.mark.parametrize(
    ("run", "seeds"),
    [
        (interpret_program, range(50)),
        (run_program, range(50, 54)),
        pytest.param(run_program, range(54, 300), marks=pytest.mark.slow),
    ],
)
def test_random_interpolations_match_pytorch(run, seeds):
    for seed in seeds:
        module, x = make_random_case(seed)
        actual = run(torch.export.export(module, (x,)), x)
        context = f"seed {seed}, {module.options}, {x.dtype} {tuple(x.shape)}"
        torch.testing.assert_close(actual, module(x), msg=lambda text: f"{context}: {text}")  # noqa: B023


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {"mode": "nearest", "scale_factor": (1.2, 2.1)}),
        (torch.float32, {"mode": "bilinear", "scale_factor": (1.2, 1 / 3)}),
        (torch.uint8, {"mode": "bicubic", "size": (7, 9), "antialias": True}),
    ],
)
def test_dynamic_sizes_follow_pytorch_where_the_size_stays_or_doubles(dtype, options):
    module, dynamic = Interpolate(**options), torch.export.Dim.AUTO
    example = make_image((1, 2, 11, 13), dtype)
    program = torch.export.export(module, (example,), dynamic_shapes=[{2: dynamic, 3: dynamic}])
    model = tilery.compile(program)
    for size in [(4, 6), (7, 9), (4, 70), (130, 9), (11, 13)]:
        x = make_image((1, 2, *size), dtype)
        torch.testing.assert_close(model(x), module(x))


def test_onnx_export_of_nearest_downsampling_by_three_matches_pytorch():
    module, x = Interpolate(scale_factor=1 / 3).eval(), torch.arange(900.0).view(1, 1, 30, 30)
    model = torch.onnx.export(module, (x,), verbose=False).model_proto
    assert torch.equal(tilery.compile(model)(x), module(x))


@pytest.mark.parametrize("align_corners", [False, True])
def test_reflected_grid_sample_breaks_ties_as_pytorch(align_corners):
    class GridSample(torch.nn.Module):
        def forward(self, x, grid):
            return F.grid_sample(x, grid, "nearest", "reflection", align_corners)

    size = 37
    pixels = torch.arange(-3 * size, 4 * size, 0.5, dtype=torch.float64)
    columns = 2 * pixels / (size - 1) - 1 if align_corners else (2 * pixels + 1) / size - 1
    grid = torch.stack([columns, columns.flip(0)], -1).float()[None, None]
    inputs = make_image((1, 1, size, size), torch.float32), grid
    model = tilery.compile(torch.export.export(GridSample(), inputs))
    assert torch.equal(model(*inputs), GridSample()(*inputs))
