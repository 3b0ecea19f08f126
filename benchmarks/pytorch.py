"""Time the same models through each of Tilery's frontends, beside PyTorch.

The engines alternate in one process, and the best round's median is reported. The error is the
relative norm of the difference from eager PyTorch, for the worst output.
"""

import argparse
import statistics
import sys

import torch
import transformers
from cases import MODEL_DIRECTORY, SETS, Case
from suite import MAX_ERROR, compute_relative_error

import tilery
from tilery.driver.inspection.timing import measure_calls
from tilery.runtime.host import get_thread_count

ENGINES = ("onnx", "export", "backend", "frozen", "eager", "inductor")


def create_tensors(case):
    return {name: torch.from_numpy(data) for name, data in case.create_inputs().items()}


def load_module(case):
    if case.recipe.loader:
        return case.load_torch_model()
    # The weights that the ONNX file was made from. That has no pooler.
    name = case.recipe.repository.replace("Xenova", "sentence-transformers")
    return transformers.AutoModel.from_pretrained(name, add_pooling_layer=False).eval()


def prepare_engine(name, case, module, options):
    """Return a function of no arguments that runs `case` on the engine `name`."""
    if name == "onnx":
        model, arrays = (
            tilery.compile(case.ensure_onnx_file(options.models), threads=options.threads),
            case.create_inputs(),
        )
        return lambda: model(**arrays)
    if name == "export":
        example, sizes = case, None
        if not case.recipe.sample:
            axes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length", max=512)}
            example, sizes = Case(case.model, 2, 16), dict.fromkeys(case.recipe.inputs, axes)
        program = torch.export.export(module, (), create_tensors(example), dynamic_shapes=sizes)
        module = tilery.compile(program, threads=options.threads)
    elif name == "inductor":
        module = torch.compile(module)
    elif name != "eager":
        module = torch.compile(
            module, backend="tilery", options={"frozen_weights": name == "frozen"}
        )
    inputs = create_tensors(case)
    return lambda: module(**inputs)


def measure_engines(case, engines, options):
    """Return each engine's milliseconds and error."""

    def collect_outputs(run):
        return [torch.as_tensor(x).numpy() for x in torch.utils._pytree.tree_leaves(run())]

    def measure_milliseconds(run):
        measure_calls(run, options.seconds / 5)  # Until the last engine's threads have stopped.
        return statistics.median(measure_calls(run, options.seconds)) * 1e3

    torch.compiler.reset()
    module = load_module(case)
    expected = collect_outputs(prepare_engine("eager", case, module, options))
    runs = [prepare_engine(name, case, module, options) for name in engines]
    errors = [compute_relative_error(collect_outputs(run), expected) for run in runs]
    rounds = [list(map(measure_milliseconds, runs)) for _ in range(options.rounds)]
    return dict(zip(engines, zip(map(min, zip(*rounds)), errors)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["suite"], help="as for suite.py")
    known = ", ".join(ENGINES)
    parser.add_argument("--engines", default="onnx,export,backend,eager", help=f"of {known}")
    parser.add_argument("--threads", type=int, default=get_thread_count(None))
    parser.add_argument("--models", default=MODEL_DIRECTORY, help="where the ONNX files are kept")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1.0, help="for each engine in each round")
    options = parser.parse_args()
    engines = options.engines.split(",")
    if unknown := set(engines) - set(ENGINES):
        sys.exit(f"Unknown engines: {', '.join(unknown)}. Known: {known}.")
    torch.set_num_threads(options.threads)
    torch.set_grad_enabled(False)
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()

    print(f"| case | {' | '.join(f'{name} ms (error)' for name in engines)} |")
    print("|---" * (len(engines) + 1) + "|")
    failures = []
    for text in (text for name in options.cases for text in SETS.get(name, [name])):
        result = measure_engines(case := Case.parse(text), engines, options)
        cells = [f"{ms:8.2f} ({error:.0e})" for ms, error in result.values()]
        print(f"| {case!s:13} | {' | '.join(cells)} |", flush=True)
        failures += [
            f"{case} ({n})" for n, (_, e) in result.items() if not e < MAX_ERROR["float32"]
        ]
    if failures:
        sys.exit(f"The error is too large on {', '.join(failures)}.")


if __name__ == "__main__":
    main()
