"""Code uses only the features of its target, and an exported library checks the CPU for them."""

import ctypes
import platform
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from llvmlite import binding as llvm

import tilery
from tilery.base import cpu_features
from tilery.base.target import _NAMED_CPUS
from tilery.driver.exporting.cpu_check import emit_cpu_probes
from tilery.runtime import abi, library

IS_X86 = platform.machine() == "x86_64"
requires_x86 = pytest.mark.skipif(not IS_X86, reason="The host is not x86-64.")
requires_qemu = pytest.mark.skipif(
    not (
        IS_X86 and all(map(shutil.which, ["qemu-x86_64", "qemu-aarch64", "aarch64-linux-gnu-gcc"]))
    ),
    reason="It needs qemu-user and a cross linker.",
)
HOST = tilery.Target.create("cpu")
#: Every x86-64 CPU has the first few. LLVM uses the others only for an explicit intrinsic.
UNCHECKED_X86_FEATURES = """
    64bit cmov cx8 fxsr mmx sse sse2
    adx aes amx-avx512 amx-complex amx-fp16 amx-fp8 amx-movrs amx-tf32 avx512vp2intersect cldemote
    clflushopt clwb clzero cmpccxadd enqcmd fsgsbase hreset invpcid kl lwp movdir64b movdiri movrs
    mwaitx pclmul pconfig pku prefetchi ptwrite rdpid rdpru rdrnd rdseed rtm serialize sgx sha
    sha512 shstk sm3 sm4 tsxldtrk uintr usermsr vaes vpclmulqdq waitpkg wbnoinvd widekl xsave xsavec
    xsaveopt xsaves
"""
PROGRAM = r"""
#include <stdio.h>
#include "model.h"

int main(void) {
  uint8_t x[256];
  for (int i = 0; i < 256; i++) x[i] = i;
  int64_t shape[] = {256};
  model_main_call call = {0};
  int status = model_main(&call, x, shape);
  if (status) printf("%s", call.options.error);
  else printf("%d", call.out_output0.data[1]);
  return !status != !model_unsupported();
}
"""


def parse_flip():
    return tilery.parse("""
        @R.function
        def main(x: R.Tensor((256,), "uint8")):
            return R.flip(x, axis=0)
    """)


def run_from_c(directory, target, cpu_models):
    """Export for `target`, and return what a C program prints on each of QEMU's `cpu_models`."""
    tilery.compile(parse_flip(), target).export(directory / "model.so", directory / "model.h")
    compiler, emulator = "cc", ["qemu-x86_64"]
    if not tilery.Target.create(target).is_x86:
        compiler = "aarch64-linux-gnu-gcc"
        emulator = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]
    (directory / "main.c").write_text(PROGRAM)
    subprocess.run([compiler, "main.c", "./model.so"], cwd=directory, check=True)
    options = {"cwd": directory, "check": True, "capture_output": True, "text": True}
    return {
        model: subprocess.run([*emulator, "-cpu", model, "./a.out"], **options).stdout
        for model in cpu_models
    }


@requires_qemu
@pytest.mark.parametrize(
    ("target", "missing_by_cpu"),
    [
        ("cpu:x86-64-v2", {"core2duo": "sse4.1", "Nehalem": None}),
        (
            "cpu:znver3",
            {"Nehalem": "avx", "IvyBridge": "fma", "Haswell,-xsave": "avx", "Haswell": None},
        ),
        ("cpu:icelake-server", {"qemu64": "ssse3", "Haswell": "avx512f"}),
        ("cpu:neoverse-v1", {"cortex-a53": "lse", "neoverse-n1": "sve", "max": None}),
    ],
)
def test_library_reports_a_missing_feature_to_c(tmp_path, target, missing_by_cpu):
    assert run_from_c(tmp_path, target, missing_by_cpu) == {
        model: f"This CPU lacks {feature}." if feature else "254"
        for model, feature in missing_by_cpu.items()
    }


@requires_x86
def test_library_reports_a_missing_feature_to_python_and_tvm_ffi(tmp_path):
    """No CPU has both TBM and APX, and Linux reports neither to `load`."""
    import tvm_ffi

    target = tilery.Target("cpu", "x86-64", HOST.triple, frozenset({"tbm", "egpr"}))
    tilery.compile(parse_flip(), target).export(path := tmp_path / "model.so")
    with pytest.raises(tilery.TileryError, match=r"this CPU lacks (tbm|egpr)\. Export"):
        tilery.load(path)
    with pytest.raises(ValueError, match=r"This CPU lacks (tbm|egpr)"):
        tvm_ffi.load_module(path).main(*np.zeros((2, 256), np.uint8))


@pytest.mark.parametrize("model", _NAMED_CPUS)
def test_every_feature_of_a_named_target_has_a_probe(model):
    target = tilery.Target.create(f"cpu:{model}")
    assert all(f"lacks {feature}." in emit_cpu_probes(target) for feature in target.features)


@requires_x86
def test_every_x86_feature_that_llvm_detects_is_classified():
    classified = {*cpu_features.X86_PROBES, *UNCHECKED_X86_FEATURES.split()}
    assert llvm.get_host_cpu_features().keys() == classified


@requires_x86
def test_x86_probes_agree_with_llvm(tmp_path):
    assembly = emit_cpu_probes(HOST).replace(".hidden", ".globl")
    (tmp_path / "read.s").write_text(assembly + '\n.section .note.GNU-stack,""\n')
    subprocess.run(["cc", "-shared", "-o", "read.so", "read.s"], cwd=tmp_path, check=True)
    prototype = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)
    read_word = prototype((abi.READ_CPU_WORD_SYMBOL, ctypes.CDLL(tmp_path / "read.so")))
    for feature, probes in cpu_features.X86_PROBES.items():
        is_present = all(read_word(*p[:3]) & p.mask >= p.minimum for p in probes)
        assert is_present == (feature in HOST.features), feature


@pytest.mark.skipif(sys.platform != "linux", reason="Named targets are for Linux.")
@pytest.mark.parametrize(
    ("name", "feature", "pattern"),
    [("cpu:neoverse-v1", "sve", r"ptrue|\bz\d+\."), ("cpu:icelake-server", "avx512vbmi", "vpermb")],
)
def test_model_name_enables_no_feature(name, feature, pattern):
    module = tilery.parse("""
        @R.function
        def main(x: R.Tensor((256,), "uint8"), y: R.Tensor(("n", "m"), "float32")):
            return (R.flip(x, axis=0), R.nn.softmax(y))
    """)
    named = tilery.Target.create(name)
    reduced = tilery.Target("cpu", named.model, named.triple, named.features - {feature})
    assert re.search(pattern, tilery.compile(module, named).source("asm"))
    assert not re.search(pattern, tilery.compile(module, reduced).source("asm"))


def test_library_without_a_check_needs_the_features_that_its_target_implies():
    about = {"target": "cpu:neoverse-v1", "features": ["dotprod", "neon"]}
    assert "sve" in library._get_reported_features(about)
    assert "sve" not in library._get_reported_features(about | {"checks_cpu": True})
    assert "sve" not in library._get_reported_features(about | {"target": "cpu:cortex-a76"})
