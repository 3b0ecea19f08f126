"""A third target kind, registered from outside the package: one core that runs scalar loops."""

import numpy as np

import tilery
from tilery.dispatch import (
    defining_loops,
    list_registered_schedules,
    register_dispatch,
    variant_function,
)
from tilery.script import relax as R
from tilery.script import tirx as T
from tilery.script.tirx import tile as Tx
from tilery.targets import (
    Backend,
    check_bounds,
    emit_plain_loops,
    get_backend,
    register_backend,
    unregister_backend,
)


def build_defining_loops(call, context):
    return variant_function(call, defining_loops)


class ScalarBackend(Backend):
    kind = "scalar"

    def register_variants(self):
        for op in ("exp", "gemm"):
            register_dispatch(op, self.kind, variant="loops")(build_defining_loops)

    def lower_kernel(self, kernel, context, choices):
        return emit_plain_loops(kernel)

    def auto_schedule(self, function, functions, context, choices):
        return check_bounds(function, functions)

    def build_artifact(self, lowered, target):
        return get_backend("cpu").build_artifact(lowered, target)


triple = tilery.Target.create("cpu").triple
register_backend(ScalarBackend(), [tilery.Target("scalar", "v1", triple, frozenset())])

random = np.random.default_rng(0)
weights = random.standard_normal((16, 16), np.float32) / 4


@R.function
def block(x: R.Tensor(("n", 16), "float32")):
    hidden = R.nn.softmax(R.matmul(x, R.const(weights)))
    scores = R.nn.softmax(R.matmul(hidden, R.permute_dims(x)))
    return R.matmul(scores, x)


@T.prim_func
def exponentiate(A: T.Buffer((4, 16), "float32")):
    Tx.exp(A)


x = random.standard_normal((4, 16), np.float32)
model = tilery.compile(block, "scalar")
print(model.explain())
assert str(model.target) == "scalar:v1"
assert "tilery_parallel" not in model.source("llvm")
np.testing.assert_allclose(model(x), tilery.interpret(block)(x), atol=1e-5)

tilery.compile(exponentiate, "scalar:v1")(y := x.copy())
np.testing.assert_allclose(y, np.exp(x), rtol=1e-6)
assert list_registered_schedules()["exp"]["scalar"] == ["loops"]

unregister_backend("scalar")
assert "scalar" not in list_registered_schedules()["exp"]
