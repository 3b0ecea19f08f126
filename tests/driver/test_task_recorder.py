"""Recording the tasks of a model's parallel loops."""

import pytest

import tilery
from tilery.driver.inspection import tasks


@pytest.mark.parametrize("isolates_chunks", [False, True])
def test_recording_times_every_kernel_and_computes_the_outputs(
    network, monkeypatch, isolates_chunks
):
    monkeypatch.setattr(tasks, "_INITIAL_CAPACITY", 2)
    model, (ids, scale) = tilery.compile(network.path), network.inputs(40, 100)
    recorder = tasks.TaskRecorder(model, 8)
    outputs, kernels = recorder.record_call({"ids": ids, "scale": scale}, isolates_chunks)
    network.check(outputs, ids, scale)
    assert {x.name for x in kernels} == {x["name"] for x in model.explain().kernels}
    loops = [ranges for kernel in kernels for ranges in kernel.loops]
    assert max(map(len, loops)) == 8
    assert all(sum(chunks) > 0 for ranges in loops for chunks in ranges)


def test_recording_rejects_a_tensor_function():
    kernel = tilery.parse("""
        @T.prim_func
        def clear(x: T.Buffer((1,), "float32")):
            x[0] = 0.0""")
    with pytest.raises(tilery.TileryError, match="not a graph of CPU kernel calls"):
        tasks.TaskRecorder(tilery.compile(kernel), 8)
