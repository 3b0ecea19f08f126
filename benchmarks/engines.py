"""The engines under test. Each loads an ONNX file, and returns a function that runs it."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def load_tilery(path, threads, precision="float32", target="cpu"):
    import tilery

    if str(path).endswith(".so"):
        model = tilery.load(path, threads)
    else:
        model = tilery.compile(path, target, precision, threads)
    if len(model.outputs) == 1:
        return lambda inputs: [model(**inputs)]
    return lambda inputs: model(**inputs)


def load_onnxruntime(path, threads, precision="float32", target="cpu"):
    """Create a session. ONNX Runtime has only float32, and no option to disable AVX-512."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda inputs: session.run(None, inputs)


def load_openvino(path, threads, precision="float32", target="cpu"):
    if target in AVX2_TARGETS:
        os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX2"
    import openvino

    core = openvino.Core()
    has_bfloat16 = "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    config = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_HYPER_THREADING": True,
        # By default it selects bfloat16 wherever the CPU has it.
        "INFERENCE_PRECISION_HINT": "bf16" if precision != "float32" and has_bfloat16 else "f32",
    }
    request = core.compile_model(str(path), "CPU", config).create_infer_request()
    return lambda inputs: request.infer(inputs, share_inputs=True, share_outputs=True).to_tuple()


AVX2_TARGETS = ("cpu:x86-64-v3", "cpu:haswell", "cpu:znver3")
ENGINES = {"tilery": load_tilery, "onnxruntime": load_onnxruntime, "openvino": load_openvino}
