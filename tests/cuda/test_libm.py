"""The GPU's libm, run on the CPU and compared with NumPy."""

import math

import numpy as np
import pytest

import tilery
from tilery.ir import IRModule
from tilery.script import tirx as T
from tilery.targets.cuda import libm

NAMES = sorted(name for name in libm.NAMES if name + "f" in libm.NAMES)
SPECIAL = [0, 5e-324, 1e-300, 1e-9, 0.5, 1, 2, 3, 709.7, 710.4, 745, 1e22, 1.7e308, np.inf, np.nan]
HOST = tilery.Target.create("cpu")
n = T.int64()


@pytest.mark.slow
@pytest.mark.skipif(HOST.is_x86 and "fma" not in HOST.features, reason="a GPU has FMA")
@pytest.mark.parametrize("name", NAMES)
def test_function_is_accurate_to_a_few_ulp(name):
    function = libm.build_function(name)
    count = len(function.params)
    callee = function.replace(attrs=function.attrs | {"private": True, "trusted": True})

    @T.prim_func
    def main(x: T.Buffer((2, n), "float64"), y: T.Buffer((n,), "float64")):
        T.func_attr({"trusted": True})
        if n < 0:  # A private function is compiled only if it is invoked.
            T.invoke("callee", *[x[k, 0] for k in range(count)])
        for i in range(n):
            y[i] = T.call_extern("float64", "callee", *[x[k, i] for k in range(count)])

    random, special = np.random.default_rng(0), np.r_[SPECIAL, -np.array(SPECIAL, float)]
    samples = random.standard_normal((2, 4000)) * 10.0 ** random.choice(
        [-8, -1, 0, 0, 1, 2, 30], 4000
    )
    x = np.c_[samples, np.reshape(np.meshgrid(special, special), (2, -1))].copy()
    tilery.compile(IRModule({"main": main, "callee": callee}))(x, actual := np.empty(x.shape[1]))
    references = {"pow": np.power, "erf": np.vectorize(math.erf)}
    with np.errstate(all="ignore"):
        expected = (references.get(name) or getattr(np, name))(*x[:count])
    np.testing.assert_allclose(actual, expected, rtol=0 if name == "fmod" else 4e-15, atol=1e-322)
    zeros = expected == 0
    np.testing.assert_array_equal(np.signbit(actual[zeros]), np.signbit(expected[zeros]))
