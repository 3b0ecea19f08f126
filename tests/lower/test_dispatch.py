import numpy as np
import pytest

import tilery
from tilery.base import ArgumentError, Target, TileryError
from tilery.dispatch import (
    DispatchContext,
    DispatchError,
    DispatchFail,
    choose_variant,
    defining_loops,
    fail,
    list_registered_schedules,
    predicate,
    register_dispatch,
    run_dispatch,
    tile_call,
    unregister_dispatch,
    variant_function,
)
from tilery.ir import IRModule, Var, const
from tilery.lower.dispatch import _VARIANTS, dispatch_with_report, is_customized
from tilery.lower.tiles import lower_tiles
from tilery.script import tirx as T
from tilery.targets import Backend, register_backend, unregister_backend
from tilery.tensor import Buffer, For, If, PrimFunc, loop

X = Buffer.create("x", (64,), "float32")
CALL = tile_call("exp", X)
CPU, GPU = DispatchContext("cpu"), DispatchContext(Target("cuda", "sm_90a", "", frozenset()))


def build_loops(call, context):
    return variant_function(call, defining_loops)


def create_raiser(error):
    def raise_error(call, context):
        raise error

    return raise_error


@pytest.fixture(autouse=True)
def no_cuda_variants(monkeypatch):
    """Remove the variants of "cuda", so that tests can register their own."""
    list_registered_schedules()
    cpu_variants = {key: list(variants) for key, variants in _VARIANTS.items() if key[1] == "cpu"}
    monkeypatch.setattr("tilery.lower.dispatch._VARIANTS", cpu_variants)


@pytest.fixture
def add_variant():
    added = []

    def register_variant(name, build=build_loops, kind="cuda", **options):
        register_dispatch("exp", kind, variant=name, **options)(build)
        added.append((kind, name))

    yield register_variant
    for kind, name in added:
        unregister_dispatch("exp", kind, name)
    assert not is_customized()


def test_higher_priority_goes_first_and_ties_by_name(add_variant):
    for name, priority in (("b", 1), ("c", 2), ("a", 1)):
        add_variant(name, priority=priority, formats=name.upper())
    assert list_registered_schedules()["exp"]["cuda"] == ["c", "a", "b"] and is_customized()
    variant, report = choose_variant(CALL, GPU)
    assert variant.formats == "C"
    assert [attempt.outcome for attempt in report.attempts] == ["chosen", "not tried", "not tried"]


def test_report_has_every_reason(add_variant):
    predicates = [
        predicate("plain", lambda call, context: False),
        predicate("holds", lambda call, context: (True, "unseen")),
        predicate("width", lambda call, context, expected: (False, f"not {expected}"), expected=8),
        predicate("fails", create_raiser(DispatchFail("no memory"))),
        predicate("breaks", create_raiser(KeyError("lost"))),
    ]
    last = ZeroDivisionError("oops")
    add_variant("strict", priority=4, when=predicates)
    add_variant("declining", lambda call, context: fail("unsupported shape"), priority=3)
    add_variant("broken", create_raiser(last), priority=2)
    add_variant("silent", lambda call, context: None, priority=1)
    with pytest.raises(DispatchError) as caught:
        run_dispatch(CALL, GPU)
    error, text = caught.value, str(caught.value)
    assert isinstance(error, RuntimeError | TileryError) and error.__cause__ is last
    assert issubclass(DispatchError, RuntimeError) and issubclass(DispatchFail, RuntimeError)
    fragments = [
        "Tx.exp(x",
        "plain: does not hold",
        "width: not 8",
        "fails: no memory",
        "unsupported shape",
    ]
    for fragment in [*fragments, "breaks: raised KeyError: 'lost'", "Traceback", "returned None"]:
        assert fragment in text
    assert "unseen" not in text
    add_variant("last")
    func, report = dispatch_with_report(CALL, GPU)
    assert isinstance(func, PrimFunc) and report.chosen.name == "last"
    assert all(fragment in str(report) for fragment in fragments)


def test_a_forced_variant_is_the_only_one_and_its_predicates_apply(add_variant):
    add_variant("good", priority=1)
    add_variant("strict", when=[predicate("never", lambda call, context: False)])
    with pytest.raises(DispatchError, match="forced variant 'strict'") as caught:
        run_dispatch(CALL.replace(dispatch="strict"), GPU)
    assert "good" not in str(caught.value)
    with pytest.raises(DispatchError, match=r"Did you mean 'good'\? Its variants: good, strict"):
        run_dispatch(CALL.replace(dispatch="goood"), GPU)


def test_a_target_without_variants_lists_what_exists():
    with pytest.raises(DispatchError, match=r"no variants for cuda.*cpu: vectorized, loops"):
        run_dispatch(CALL, GPU)


def test_invalid_registrations_are_rejected(add_variant):
    with pytest.raises(TileryError, match="Unknown tile primitive"):
        register_dispatch("expo", "cpu", variant="a")
    with pytest.raises(ArgumentError, match="target kind 'gpu'"):
        register_dispatch("exp", "gpu", variant="a")
    with pytest.raises(ArgumentError, match="already has a cpu variant 'loops'"):
        register_dispatch("exp", "cpu", variant="loops")(build_loops)
    add_variant("again")
    register_dispatch("exp", "cuda", variant="again", priority=3)(build_loops)
    assert choose_variant(CALL, GPU)[0].priority == 3


def test_unregister_backend_removes_its_variants():
    class StubBackend(Backend):
        kind = "stub"

        def register_variants(self):
            register_dispatch("exp", "stub", variant="loops")(build_loops)

    backend = StubBackend()
    for _ in range(2):
        register_backend(backend, [Target("stub", "v1", "", frozenset())])
        try:
            assert list_registered_schedules()["exp"]["stub"] == ["loops"]
            register_dispatch("exp", "stub", variant="extra")(build_loops)
        finally:
            unregister_backend("stub")
        assert "stub" not in list_registered_schedules()["exp"] and not is_customized()


def test_builtin_variant_that_raises_emits_a_warning(monkeypatch):
    monkeypatch.setattr("tilery.lower.dispatch._MODIFIED_KINDS", set())
    broken = create_raiser(KeyError())
    broken.__module__ = "tilery.targets.cuda"
    register_dispatch("exp", "cuda", variant="builtin")(broken)
    with pytest.raises(RuntimeWarning, match="own variant 'builtin'"):
        run_dispatch(CALL, GPU)
    unregister_dispatch("exp", "cuda", "builtin")
    assert is_customized()


def test_context_describes_the_call_site(add_variant):
    seen = {}

    def record_context(call, context):
        (extent,) = call.operands[0].shape
        seen.update(
            bounds=context.analyzer.bounds(extent), long=context.analyzer.can_prove(extent > 4)
        )
        seen.update(scope=context.scope, threads=context.launch["threadIdx.x"].value)
        return build_loops(call, context)

    add_variant("spy", record_context, "cpu", priority=1)
    i, thread = Var("i"), Var("thread")
    body = (loop(i, 32, (If(i > 4, (tile_call("exp", X[:i], scope="warp"),)),)),)
    func = PrimFunc(
        (X,), (For(thread, const(0), const(32), body, "thread_binding", "threadIdx.x"),)
    )
    _, (report,) = lower_tiles(IRModule({"f": func}), "cpu")
    assert seen == {"bounds": (0, 31), "long": True, "scope": "warp", "threads": 32}
    assert (report.function, report.chosen.name) == ("f", "spy")
    with pytest.raises(DispatchError, match="cannot share a call"):
        call = tile_call("zero", X, scope="warp")
        run_dispatch(call, DispatchContext("cpu", "warp", {"threadIdx.x": const(32)}))


@pytest.mark.parametrize("noinline", [False, True])
def test_variant_without_parameters_captures_the_regions_of_its_call(add_variant, noinline):
    def build_variant(call, context):
        destination, source = (region.buffer for region in call.operands)
        destination_row, source_row = (region.ranges[0].start for region in call.operands)

        @T.prim_func(check_well_formed=False)
        def implementation():
            T.func_attr({"noinline": noinline})
            for i in T.serial(4):
                destination[destination_row, i] = T.exp(source[source_row, i])

        return implementation

    add_variant("captured", build_variant, kind="cpu", when=None)
    kernel = tilery.parse("""
@T.prim_func
def f(A: T.Buffer((3, 4)), B: T.Buffer((3, 4))):
    for row in range(3):
        Tx.exp(B[2 - row, :], A[row, :], dispatch="captured")
""")
    x, y = np.arange(12, dtype=np.float32).reshape(3, 4), np.zeros((3, 4), np.float32)
    tilery.compile(kernel)(x, y)
    np.testing.assert_allclose(y, np.exp(x[::-1]), rtol=1e-6)


@pytest.mark.parametrize(
    ("test", "expected"),
    [
        (lambda *_: True, (True, None)),
        (lambda *_: (1, "unused"), (True, None)),
        (lambda *_: False, (False, None)),
        (lambda *_: (False, "too small"), (False, "too small")),
        (lambda *_: fail("declined"), (False, "declined")),
        (create_raiser(KeyError(3)), (False, "raised KeyError: 3")),
    ],
)
def test_predicate_evaluates_to_result_and_reason(test, expected):
    assert predicate("test", test).evaluate(CALL, CPU) == expected
