"""Time Tilery beside ONNX Runtime and OpenVINO on models that ONNX Runtime quantized.

The timing method is that of suite.py. Each engine's error is the relative norm of the difference
from the float32 model in ONNX Runtime, over the evaluation samples, for the worst output.
On x86 CPUs without VNNI, the peers' kernels saturate on full-range int8 weights. The error
includes that.
"""

import signal
import sys

import numpy as np
from cases import Case
from engines import load_onnxruntime
from quantized_cases import SCHEMES, SETS, QuantizedCase
from suite import (
    compute_relative_error,
    create_parser,
    print_table,
    select_engines,
    start_workers,
    time_engines,
)


def stack_outputs(outputs_by_sample):
    return [np.stack(outputs) for outputs in zip(*outputs_by_sample, strict=True)]


def compute_float_outputs(model, samples, options):
    run = load_onnxruntime(Case(model).ensure_onnx_file(options.models), options.threads)
    return stack_outputs(map(run, samples))


def measure_quantized_cases(cases, engines, options):
    """Yield each engine's milliseconds and error for each of `cases`."""
    expected = {}
    for case in cases:
        _, samples = case.load_samples(options.models)
        if case.model not in expected:
            expected[case.model] = compute_float_outputs(case.model, samples, options)
        path, scheme = case.get_onnx_path(options.models), SCHEMES[case.scheme]
        names = [name for name in engines if name not in scheme.unsupported_engines]
        settings = (path, options.threads, scheme.precision, options.target)
        with start_workers(names, *settings) as workers:
            outputs = {
                name: stack_outputs(worker.time_calls(sample, 0)[1] for sample in samples)
                for name, worker in workers.items()
            }
            result, _ = time_engines(workers, samples[0], options)
        for name in names:
            result[name]["error"] = compute_relative_error(outputs[name], expected[case.model])
        yield case, result


def main():
    cases_help = f"sets ({', '.join(SETS)}), or MODEL-SCHEME with one of {', '.join(SCHEMES)}"
    parser = create_parser(__doc__, cases_help)
    parser.set_defaults(rounds=7)
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # Leave no stopped worker behind.
    engines = select_engines(options)
    cases = [QuantizedCase.parse(text) for name in options.cases for text in SETS.get(name, [name])]
    for case in cases:
        case.ensure_onnx_file(options.models)
    measurements = measure_quantized_cases(cases, engines, options)
    print_table(measurements, engines, options, "errors against the float32 model")


if __name__ == "__main__":
    main()
