"""The script language at full size.

    script.py speed [CASE]      parsing and printing beside Apache TVM, on the text that it prints
    script.py stages [CASE...]  whether a model round-trips after every pass, and how fast
    script.py chain [LENGTH...] the CPU time to parse, print and compile a chain of operators

TVM runs in its own process, under $TVM_PYTHON.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from cases import MODEL_DIRECTORY, SETS, Case


def measure_min_seconds(action, repeats):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return min(times)


def write_static(case, model, static):
    """Write `model` with its shape arithmetic folded, as TVM's importer needs."""
    import onnx
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(static)
    options.add_free_dimension_override_by_name("batch", case.batch)
    options.add_free_dimension_override_by_name("length", case.length)
    whole = onnx.load(model).SerializeToString()
    onnxruntime.InferenceSession(whole, options, providers=["CPUExecutionProvider"])


def write_fused(model, script):
    import onnx
    from tvm import ir, relax
    from tvm.relax.frontend.onnx import from_onnx

    imported = from_onnx(onnx.load(model), keep_params_in_input=True)
    module, _ = relax.frontend.detach_params(imported)
    names = "DecomposeOpsForInference LegalizeOps AnnotateTIROpPattern FoldConstant FuseOps FuseTIR"
    passes = [getattr(relax.transform, name)() for name in names.split()]
    Path(script).write_text(ir.transform.Sequential(passes)(module).script(show_meta=True))


def time_engine(engine, script, repeats):
    text = Path(script).read_text()
    if engine == "tvm":
        import tvm
        from tvm.script import from_source as parse

        # Its parser takes the constants as a value, so reading them is left out of its time.
        head, _, text = text.rpartition('""")')
        names = {"metadata": tvm.ir.load_json(eval(head.partition("(")[2] + '"""'))} if head else {}
        names |= {"I": tvm.script.ir, "R": tvm.script.relax, "T": tvm.script.tirx}
        read = lambda: parse(text, names)  # noqa: E731
    else:
        from tilery import parse

        read = lambda: parse(text)  # noqa: E731
    module = read()
    print(
        json.dumps(
            [
                measure_min_seconds(read, int(repeats)),
                measure_min_seconds(module.script, int(repeats)),
            ]
        )
    )


def report_stages(options):
    import tilery
    from tilery.driver.compilation.pipeline import lower_module
    from tilery.driver.compilation.sources import import_module

    def check_round_trip(_stage, module):
        constants, start = [], time.process_time()
        text = module.script(metadata=constants)
        tilery.assert_structural_equal(module, tilery.parse(text, metadata=constants))
        times.append(time.process_time() - start)

    for name in options.names or SETS["suite"]:
        module, times = import_module(Case.parse(name).ensure_onnx_file(options.models)), []
        check_round_trip("source", module)
        lower_module(module, tilery.Target.create("cpu"), "float32", check_round_trip)
        print(f"{name}: equal at {len(times)} stages, each in at most {max(times):.1f} s")


def report_chain(options):
    import tilery

    steps = "R.add(y, x)", "R.tanh(y)", "R.multiply(y, x)", "R.nn.softmax(y)"
    for length in map(int, options.names or (2500, 20000)):
        lines = ["@R.function", 'def main(x: R.Tensor(("n", 8), "float32")):', "    y = x"]
        lines += [f"    y = {steps[i % len(steps)]}" for i in range(length)]
        timestamps = [time.process_time()]
        function = tilery.parse("\n".join([*lines, "    return y"]))
        timestamps.append(time.process_time())
        for action in (type(function).script, tilery.compile):
            action(function)
            timestamps.append(time.process_time())
        parts = zip(("parse", "print", "compile"), timestamps, timestamps[1:])
        print(f"{length:6} operators", *(f"  {n} {b - a:.2f} s" for n, a, b in parts), flush=True)


def report_speed(options):
    (name,) = options.names or ["bert:1x128"]
    pythons = {"tvm": os.environ.get("TVM_PYTHON", sys.executable), "tilery": sys.executable}

    def run_child(engine, *args):
        return subprocess.check_output([pythons[engine], __file__, "--child", *map(str, args)])

    with tempfile.TemporaryDirectory() as directory:
        script = options.script or Path(directory) / "fused.py"
        if not script.exists():
            case, static = Case.parse(name), Path(directory) / "static.onnx"
            write_static(case, case.ensure_onnx_file(options.models), static)
            run_child("tvm", "write_fused", static, script)
        print(f"{name}: {len(script.read_text().splitlines())} lines")
        for engine in pythons:
            output = run_child(engine, "time_engine", engine, script, options.repeats)
            parsing, printing = json.loads(output.splitlines()[-1])
            print(f"{engine:8} parse {1e3 * parsing:7.1f} ms   print {1e3 * printing:7.1f} ms")


def main():
    commands = {"speed": report_speed, "stages": report_stages, "chain": report_chain}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=commands)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--models", type=Path, default=MODEL_DIRECTORY)
    parser.add_argument("--script", type=Path, help="Where TVM's text is kept between runs.")
    parser.add_argument("--repeats", default="7")
    options = parser.parse_args()
    commands[options.what](options)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        globals()[sys.argv[2]](*sys.argv[3:])
    else:
        main()
