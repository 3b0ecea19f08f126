"""Write one file of each stored format with the Tilery that `PYTHONPATH` selects.

    PYTHONPATH=RELEASE/src python write_fixtures.py OUTPUT_DIRECTORY

Run it once per release, on x86-64. The files of an earlier release are never rewritten.
"""

import filecmp
import json
import shutil
import sys
from pathlib import Path

import ml_dtypes
import numpy as np

import tilery
from tilery.tuning import BuilderInput, LocalBuilder, LocalRunner, RunnerResult, Search

LIBRARY_TARGET, TUNING_TARGET = "cpu:x86-64-v2", "cpu:x86-64-v3"

MODULE = """
n = TypeVar("n")

@I.ir_module
class Module:
    @T.prim_func
    def scale(A: T.Buffer(("m",), "float32", strides=("stride",)), factor: T.float32):
        for i in range(A.shape[0]):
            A[i] = A[i] * factor

    @R.function
    def main(x: R.Tensor((n, 8), "float32")):
        hidden = R.nn.relu(R.matmul(x, metadata["ir.GenericConst"][0]) + R.const(0.25, "float32"))
        return (hidden, R.nn.softmax(hidden, axis=-1))

    @R.function
    def embed(ids: R.Tensor((n,), "int64")):
        rows = R.astype(R.take(metadata["ir.GenericConst"][1], ids, axis=0), "float32")
        offsets = R.astype(R.take(metadata["ir.GenericConst"][2], ids, axis=0), "float32")
        return rows * R.const([1.5, -2.0, 0.1], "float32") + offsets
"""

DENSE = """
@T.prim_func
def dense(A: T.Buffer((50, 32)), B: T.Buffer((32, 48)), D: T.Buffer((50, 48))):
    C = T.alloc_buffer((50, 48))
    for i, j in T.grid(50, 48):
        C[i, j] = 0.0
        for k in range(32):
            C[i, j] += A[i, k] * B[k, j]
    for i, j in T.grid(50, 48):
        D[i, j] = T.max(C[i, j], 0.0)
"""

#: For each tuned program: its script, and the shapes of its constants and of its arguments.
TUNED_PROGRAMS = {
    "matmul": (
        """
@R.function
def main(x: R.Tensor(("n", 128), "float32")):
    return R.nn.relu(R.matmul(x, metadata["ir.GenericConst"][0]))
""",
        [(128, 256)],
        [(100, 128)],
    ),
    "convolution": (
        """
@R.function
def main(x: R.Tensor((1, 32, 24, 24), "float32")):
    return R.nn.conv2d(x, metadata["ir.GenericConst"][0], padding=(1, 1))
""",
        [(32, 32, 3, 3)],
        [(1, 32, 24, 24)],
    ),
    "attention": (
        """
@R.function
def main(q: R.Tensor((2, "n", 32), "float32"), k: R.Tensor((2, 32, "n"), "float32"),
         v: R.Tensor((2, "n", 32), "float32")):
    return R.matmul(R.nn.softmax(R.matmul(q, k), axis=-1), v)
""",
        [],
        [(2, 100, 32), (2, 32, 100), (2, 100, 32)],
    ),
    "dynamic_sum": (
        """
@R.function
def main(x: R.Tensor((64, "n"), "float32")):
    return R.sum(x * x, axis=1)
""",
        [],
        [(64, 100)],
    ),
    "long_mean": (
        """
@R.function
def main(x: R.Tensor((6000, 40), "float32")):
    return R.mean(x, axis=0)
""",
        [],
        [(6000, 40)],
    ),
    "dense_loops": (DENSE, [], [(50, 32), (32, 48), (50, 48)]),
    "sum_loops": (
        """
@T.prim_func
def row_sums(A: T.Buffer((16, 20000)), B: T.Buffer((16,))):
    for i in range(16):
        B[i] = 0.0
        for k in range(20000):
            B[i] += A[i, k]
""",
        [],
        [(16, 20000), (16,)],
    ),
    "tile_call": (
        """
@T.prim_func
def multiply(A: T.Buffer((48, 64)), B: T.Buffer((64, 64)), C: T.Buffer((48, 64))):
    Tx.gemm(C[:, :], A[:, :], B[:, :])
""",
        [],
        [(48, 64), (64, 64), (48, 64)],
    ),
}


def make_array(shape):
    """Return float32 values in [-1, 1) that depend on no random number generator."""
    indices = np.arange(np.prod(shape)).reshape(shape)
    return np.float32((indices * indices * 31 + indices * 17) % 251 / 125.5 - 1)


class BiasedRunner(LocalRunner):
    """Validate each candidate, and report it as faster than the default if its code differs.

    Every valid candidate thus becomes a best record, whatever the load on the machine.
    """

    def run(self, inputs):
        results = []
        for item, result in zip(inputs, super().run(inputs)):
            if result.run_secs:
                default_path = item.workload.reference_path
                is_default = filecmp.cmp(item.artifact_path, default_path, shallow=False)
                result = RunnerResult((2e-4 if is_default else 1e-4,) * len(result.run_secs))
            results.append(result)
        return results


def make_search(knob_index):
    """Return a search that changes only the knob `knob_index`, or draws one schedule."""

    class SingleKnobSearch(Search):
        def suggest(self, count):
            return []

        def propose(self, count):
            if knob_index >= len(self.knobs):
                return []
            point, knob = list(self.default), self.knobs[knob_index]
            if knob.name.startswith("draw"):
                point = self.draw() if knob_index == 0 else None
            else:
                point[knob_index] = (knob.default - 1) % len(knob.values)
            is_new = point is not None and not getattr(self, "has_proposed", False)
            self.has_proposed = True
            return [tuple(point)] if is_new else []

    return SingleKnobSearch


def write_module(output_directory, builder):
    table = make_array((10, 3))
    constants = [make_array((8, 12)), table.astype(ml_dtypes.bfloat16), np.int8(table * 100)]
    module = tilery.parse(MODULE, metadata=constants)
    tilery.script.save(module, output_directory / "module.zip")
    (output_directory / "module.txt").write_text(module.script(show_meta=True))
    tilery.compile(module, LIBRARY_TARGET).export(output_directory / "library.so")
    (result,) = builder.build([BuilderInput(module, LIBRARY_TARGET)])
    shutil.copyfile(result.artifact_path, output_directory / "artifact.tilery")

    model = tilery.load(output_directory / "library.so", threads=1)
    x, ids = make_array((5, 8)), np.array([9, 0, 4, 4])
    hidden, probabilities = model(x)
    results = {"hidden": hidden, "probabilities": probabilities, "embedded": model["embed"](ids)}
    np.savez(output_directory / "results.npz", x=x, ids=ids, **results)


def write_trace(output_directory):
    schedule = tilery.Schedule(tilery.parse(DENSE), seed=0)
    i, j, k = schedule.get_loops("C")
    i0, i1 = schedule.split(i, schedule.sample_perfect_tile(i, 2, decision=[10, 5]))
    j0, j1 = schedule.split(j, [None, schedule.sample_categorical([8, 16], decision=1)])
    schedule.reorder(i0, j0, k, i1, j1)
    copy = schedule.cache_read("C", "B", "local")
    schedule.transform_layout(copy, ("write", 0), lambda k, j: [j // 16, k, j % 16])
    schedule.reverse_compute_at("D", j0)
    schedule.annotate(k, "note", [1, "text"])
    schedule.parallel(schedule.fuse(i0, j0))
    schedule.unroll(i1)
    schedule.vectorize(j1)
    schedule.decompose_reduction("C", k)
    schedule.trace.save(output_directory / "trace.json")
    (output_directory / "trace_input.txt").write_text(DENSE)
    (output_directory / "trace_output.txt").write_text(schedule.mod.script())


def write_database(output_directory, builder):
    """Write the database, and a manifest of the programs and the kernel keys of each."""
    from tilery.driver.database import Database

    database, manifest = Database(output_directory / "tuning.db"), {}
    target, known_keys = tilery.Target.create(TUNING_TARGET), set()
    with BiasedRunner(120) as runner:
        for name, (script, constant_shapes, argument_shapes) in TUNED_PROGRAMS.items():
            program = tilery.parse(script, metadata=list(map(make_array, constant_shapes)))
            options = {"sizes": {"n": 100} if '"n"' in script else None, "target": target}
            options |= {"builder": builder, "runner": runner, "threads": 1, "progress": False}
            for knob_index in range(5):
                tilery.tune(program, 600, database, search=make_search(knob_index), **options)
            keys = database.winners(target, "float32").keys() - known_keys
            known_keys |= keys
            manifest[name] = {
                "script": script,
                "constant_shapes": constant_shapes,
                "argument_shapes": argument_shapes,
                "kernel_keys": sorted(keys),
            }
    lines = [f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in manifest.items()]
    (output_directory / "tuned_programs.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    directory = Path(sys.argv[1])
    directory.mkdir(exist_ok=True)
    with LocalBuilder(max_workers=1, timeout_sec=120) as local_builder:
        write_module(directory, local_builder)
        write_trace(directory)
        write_database(directory, local_builder)
