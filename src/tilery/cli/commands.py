"""The commands on model files. Each defers its slow imports, so that `--help` starts quickly."""

from __future__ import annotations

import copy
import dataclasses
import functools
import inspect
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Option

import tilery
from tilery.base.errors import ArgumentError
from tilery.cli import options
from tilery.cli.generate import generate_text
from tilery.cli.options import AsJson, Inputs, RunnablePath, Sizes, SourcePath, parse_sizes
from tilery.cli.output import print_result, show_progress
from tilery.cli.sources import LIBRARY_SUFFIX, ModelSpec
from tilery.cli.tune import tune_model

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
_TOLERANCES = {"float32": 1e-4, "fast": 2e-2, "int8": 1e-1, "int4": 5e-1}
#: The annotation and the default of the option for each field of `ModelSpec`.
_SPEC_OPTIONS: dict[str, tuple[Any, Any]] = {
    "function": (options.FunctionName, None),
    "threads": (options.Threads, None),
    "target": (options.TargetName, "cpu"),
    "precision": (options.Precision, "float32"),
    "static_sizes": (options.StaticSizes, None),
    "database": (options.DatabasePath, None),
}


def _register_command(name: str, path_type: Any, omit: tuple[str, ...] = ()) -> Callable[..., Any]:
    """Return a decorator that registers a function of a `ModelSpec` as the command `name`.

    That first parameter becomes an argument of `path_type`, and the `_SPEC_OPTIONS` not in `omit`.
    """
    create_parameter = functools.partial(inspect.Parameter, kind=inspect.Parameter.KEYWORD_ONLY)
    spec_parameters = [create_parameter("path", annotation=path_type)] + [
        create_parameter(field, annotation=annotation, default=default)
        for field, (annotation, default) in _SPEC_OPTIONS.items()
        if field not in omit
    ]

    def register_function(function: Callable[..., None]) -> Callable[..., None]:
        def invoke_command(**kwargs: Any) -> None:
            function(ModelSpec(**{p.name: kwargs.pop(p.name) for p in spec_parameters}), **kwargs)

        _, *parameters = inspect.signature(function, eval_str=True).parameters.values()
        parameters = spec_parameters + [p.replace(kind=p.KEYWORD_ONLY) for p in parameters]
        vars(invoke_command)["__signature__"] = inspect.Signature(parameters)
        app.command(name, help=function.__doc__)(invoke_command)
        return function

    return register_function


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"tilery {tilery.__version__}")
        raise typer.Exit


_VERSION_OPTION = Option("--version", callback=_print_version, help="Print the version and exit.")


@app.callback()
def _handle_global_options(version: Annotated[bool, _VERSION_OPTION] = False) -> None:
    """Compile neural networks and tensor kernels to native code."""


def _prepare_inputs(model: tilery.Model, inputs: Inputs, sizes: Sizes) -> tuple[Any, str]:
    """Return a value for each input of `model` by name, and a description of those values."""
    from tilery.cli.tensors import describe_values, generate_missing_inputs, read_inputs

    values = generate_missing_inputs(model, read_inputs(model, inputs), parse_sizes(sizes))
    return values, describe_values(values)


@_register_command("run", RunnablePath)
def run_model(
    spec: ModelSpec,
    inputs: Inputs = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="The .npz to write, or a .npy for one output.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Run a model once, and print or save its outputs."""
    from tilery.cli.tensors import collect_results, describe_values, read_inputs, write_results

    model = spec.load_model()
    values = read_inputs(model, inputs)
    results = collect_results(model, values, model(**values))
    data = {name: {"dtype": str(x.dtype), "shape": x.shape} for name, x in results.items()}
    if output:
        write_results(output, results)
        text = f"Wrote {output}: {describe_values(results)}"
    else:
        text = "\n".join(f"{describe_values({name: x})}\n{x}" for name, x in results.items())
        for name, x in results.items() if as_json else ():
            data[name]["data"] = x.tolist()
    print_result(as_json, {"outputs": data}, text)


@_register_command("compile", SourcePath, omit=("function", "threads"))
def compile_model(
    spec: ModelSpec,
    output: Annotated[
        Path | None, Option("--output", "-o", help="The .so to write. Default: only cache.")
    ] = None,
    header: Annotated[Path | None, Option(help="The C header to write for the library.")] = None,
    as_json: AsJson = False,
) -> None:
    """Compile a model, and export it as a self-contained shared library."""
    if header and not output:
        raise ArgumentError(f"--header {header} requires a library path in --output.")
    if output and output.suffix != LIBRARY_SUFFIX:
        raise ArgumentError(f"--output must be a path that ends in .so, not {output}.")
    start = time.perf_counter()
    model = spec.compile_model()
    if output:
        with show_progress(f"Writing {output.name}"):
            model.export(output, header)
    seconds = time.perf_counter() - start
    signatures = [model[name].signature for name in model.functions]
    data = {"target": str(model.target), "seconds": seconds, "library": output and str(output)}
    destination = f" to {output}" if output else ""
    summary = f"Compiled {spec.path}{destination} for {model.target} in {seconds:.1f} s."
    functions = {"functions": list(map(dataclasses.asdict, signatures))}
    print_result(as_json, data | functions, "\n".join([*map(str, signatures), summary]))


@_register_command("bench", RunnablePath)
def benchmark_model(
    spec: ModelSpec,
    inputs: Inputs = None,
    seconds: Annotated[float, Option(min=0, help="The duration of the measurement.")] = 2.0,
    sizes: Sizes = None,
    as_json: AsJson = False,
) -> None:
    """Measure a model's latency. Missing inputs are generated."""
    import numpy as np

    from tilery.driver.inspection.timing import measure_calls

    model = spec.load_model()
    values, description = _prepare_inputs(model, inputs, sizes)
    args = list(values.values())
    with show_progress("Timing"):
        measure_calls(lambda: model(*args), seconds / 10)
        times = measure_calls(lambda: model(*args), seconds)
    minimum, median, p90 = map(float, np.percentile(times, (0, 50, 90)) * 1e3)
    data = {"median_ms": median, "least_ms": minimum, "p90_ms": p90, "calls": len(times)}
    setup = {"threads": model.threads, "shapes": {k: np.shape(v) for k, v in values.items()}}
    text = (
        f"{description}\n{median:.4g} ms median, {minimum:.4g} minimum, {p90:.4g} at the 90th "
        f"percentile, over {len(times)} calls on {model.threads} threads"
    )
    print_result(as_json, data | setup, text)


@_register_command("check", SourcePath)
def check_model(
    spec: ModelSpec,
    inputs: Inputs = None,
    against: Annotated[
        Literal["interpreter", "onnxruntime"], Option(help="The reference implementation.")
    ] = "interpreter",
    tolerance: Annotated[
        float | None, Option(min=0, help="The maximum relative error. Default: set by --precision.")
    ] = None,
    sizes: Sizes = None,
    as_json: AsJson = False,
) -> None:
    """Compare a compiled model's outputs with a reference. Exit with 1 if they differ.

    A quantized ONNX model passes if the difference is due to rounding flips.
    """
    from tilery.cli.reference import compute_relative_error, find_first_difference, run_reference
    from tilery.cli.tensors import collect_results

    model = spec.compile_model()
    values, description = _prepare_inputs(model, inputs, sizes)
    copies = copy.deepcopy(values)
    actual = collect_results(model, values, model(**values))
    with show_progress(f"Running the {against}"):
        returned = run_reference(against, spec, model.signature.name, copies)
    expected = collect_results(model, copies, returned)
    errors = {name: compute_relative_error(actual[name], expected[name]) for name in actual}
    tolerance = _TOLERANCES[spec.precision] if tolerance is None else tolerance
    passed = all(error <= tolerance for error in errors.values())
    lines = [f"{name}: relative error {error:.2g}" for name, error in errors.items()]
    data: dict[str, Any] = {"tolerance": tolerance, "errors": errors}
    report = None
    if not passed and spec.is_onnx:
        from tilery.cli.quantized.check import check_quantized_model

        with show_progress("Comparing the quantized tensors"):
            report = check_quantized_model(against, spec, values, actual, tolerance)
    if report:
        passed = not report.failures
        data["quantization"] = dataclasses.asdict(report)
        lines += report.format_lines()
    condition = ", apart from rounding flips" if passed and report and report.tensor_count else ""
    lines.append(
        f"{'Within' if passed else 'NOT within'} {tolerance:g} of the {against}{condition}."
    )
    if not passed and spec.is_onnx:
        if report and report.tensor_count:  # A bisection would find the first rounding flip.
            node = report.first_difference
        else:
            with show_progress("Searching for the first node that differs"):
                node = find_first_difference(against, spec, values, tolerance)
        data["first_difference"] = node
        lines += [f"The first to differ is the {node}."] if node else []
    print_result(as_json, {"passed": passed} | data, "\n".join([description, *lines]))
    raise typer.Exit(0 if passed else 1)


@_register_command("show", SourcePath, omit=("function", "threads"))
def show_model(
    spec: ModelSpec,
    stage: Annotated[
        str, Option(help="source, the name of a pass, llvm or asm. `list` prints all stages.")
    ] = "source",
    function: Annotated[str | None, Option(help="Print only this function of the module.")] = None,
    as_json: AsJson = False,
) -> None:
    """Print a model as script after any pass, or as LLVM IR or assembly."""
    from tilery.driver.compilation.stages import STAGES

    stages = [*STAGES, "llvm", "asm"]
    if stage == "list":
        print_result(as_json, {"stages": stages}, "\n".join(stages))
        return
    if stage not in stages:
        raise ArgumentError(f"--stage: there is no stage {stage!r}. Stages: {', '.join(stages)}.")
    if stage in STAGES:
        with show_progress(f"Compiling {spec.path.name}"):
            module = spec.lower_to_stage(stage)
            text = (module[function] if function else module).script()
    elif function:
        raise ArgumentError(f"--stage {stage} prints the whole module: omit --function {function}.")
    else:
        text = spec.compile_model().source(stage)
    print_result(as_json, {"stage": stage, "text": text}, text)


@_register_command("explain", SourcePath, omit=("threads",))
def explain_model(spec: ModelSpec, as_json: AsJson = False) -> None:
    """List the kernels, their fused operators, and why each variant was or was not chosen."""
    explanation = spec.compile_model().explain()
    print_result(as_json, {"kernels": explanation.kernels}, explanation)


@_register_command("profile", SourcePath)
def profile_model(
    spec: ModelSpec,
    inputs: Inputs = None,
    html: Annotated[Path | None, Option(help="Also write a self-contained HTML report.")] = None,
    sizes: Sizes = None,
    as_json: AsJson = False,
) -> None:
    """Report each kernel's time, GFLOP/s and GB/s, against the machine's measured roofline."""
    model = spec.compile_model()
    values, description = _prepare_inputs(model, inputs, sizes)
    with show_progress("Profiling"):
        profile = model.profile(*values.values())
    if html:
        from tilery.base.files import replace_atomically
        from tilery.cli.html_report import render_report
        from tilery.driver.compilation.stages import KERNELS_STAGE

        with show_progress(f"Writing {html.name}"), replace_atomically(html) as temporary_path:
            kernels = spec.lower_to_stage(KERNELS_STAGE)
            page = render_report(spec.path.name, description, profile, model.explain(), kernels)
            temporary_path.write_text(page, encoding="utf-8", errors="replace")
    print_result(as_json, profile.to_json(), f"{description}\n{profile}")


app.command("tune")(tune_model)
app.command("generate")(generate_text)
