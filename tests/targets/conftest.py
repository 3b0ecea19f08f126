"""Running code for CPUs whose instructions this machine lacks."""

import dataclasses
import functools
import operator
import re
import shutil
import subprocess

import numpy as np
import pytest

import tilery
from tilery.base import Target
from tilery.script import tirx as T
from tilery.targets.cpu.gemm import dot_product

ARM_PROGRAM = """
#include <stdio.h>
#include <stdlib.h>
#include "model.h"
int main(int argc, char **argv) {
  int64_t shape[] = {atoi(argv[1]), atoi(argv[2])};
  void *x = malloc(4 * shape[0] * shape[1]);
  model_main_call call = {0};
  if (!fread(x, 1, 4 * shape[0] * shape[1], stdin) || model_main(&call, x, shape)) return 1;
  fwrite(call.OUTPUT.data, 4 * shape[0], call.OUTPUT.shape[1], stdout);
  return 0;
}
"""


@pytest.fixture
def compile_for_qemu(tmp_path):
    """Return a `tilery.compile` for Arm, for functions from a matrix to a 32-bit matrix."""
    if not all(map(shutil.which, ["qemu-aarch64", "aarch64-linux-gnu-gcc"])):
        pytest.skip("needs qemu-user and a cross linker")

    def compile_model(function, target="cpu:neoverse-n1", **options):
        model = tilery.compile(function, target, **options)
        model.export(tmp_path / "model.so", header=tmp_path / "model.h")
        output = re.search(r"\bout_\w+", (tmp_path / "model.h").read_text())[0]
        (tmp_path / "main.c").write_text(ARM_PROGRAM.replace("OUTPUT", output))
        subprocess.run(["aarch64-linux-gnu-gcc", "main.c", "./model.so"], cwd=tmp_path, check=True)

        def run_model(x):
            cpu = "neoverse-n1" if target == "cpu:neoverse-n1" else "max"
            command = ["qemu-aarch64", "-cpu", cpu, "-L", "/usr/aarch64-linux-gnu"]
            command += ["./a.out", *map(str, x.shape)]
            process = subprocess.run(command, cwd=tmp_path, input=x.tobytes(), capture_output=True)
            assert process.returncode == 0, process.stderr
            return np.frombuffer(process.stdout, str(model.outputs[0].dtype)).reshape(len(x), -1)

        run_model.weight_bytes, run_model.source = model.weight_bytes, model.source
        return run_model

    return compile_model


def emulate_dot_product(dtype, *args, saturates):
    """Return the defining expression of an x86 dot product, as Intel's manual describes it."""
    *sums, a, b = args
    count = a.dtype.lanes // tilery.base.DType(dtype).lanes
    products = a.astype("int32") * b.astype("int32")
    terms = [T.shuffle(products, products, range(i, a.dtype.lanes, count)) for i in range(count)]
    total = functools.reduce(operator.add, sums + terms)
    return T.min(T.max(total, -32768), 32767).astype("int16") if saturates else total


@pytest.fixture
def emulate_x86(monkeypatch):
    """Return a function from feature names to an AVX2 target that emulates them."""
    base, call_intrinsic = Target.create("cpu:x86-64-v3"), T.call_llvm_intrin
    if not base.features <= Target.create("cpu").features:
        pytest.skip("this machine has no AVX2")

    def emulate_intrinsic(dtype, name, *args):
        if "avx512" not in name:
            return call_intrinsic(dtype, name, *args)
        return emulate_dot_product(dtype, *args, saturates="pmaddubs" in name)

    def create_target(*extra):
        class Features(frozenset):
            """The compiler tests for membership, and passes the iterated names to LLVM."""

            def __contains__(self, name):
                return name in extra or super().__contains__(name)

        # The size of the L2 cache keeps these kernels apart from all others in every cache.
        l2_bytes = (700 << 10) + len("".join(extra))
        return dataclasses.replace(base, features=Features(base.features), l2_bytes=l2_bytes)

    monkeypatch.setattr(T, "call_llvm_intrin", emulate_intrinsic)
    monkeypatch.setattr(dot_product, "has_assembler", lambda _: False)
    return create_target
