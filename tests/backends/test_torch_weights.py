"""`torch.compile` sees every write to a weight, and leaves the weight's storage as it is."""

import contextlib
import ctypes
import gc
import mmap
import multiprocessing
import os
import random
import threading
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tilery import TileryError
from tilery.backends.torch import page_tracking, segment, weights

ELEMENT_COUNT = 1 << 16
#: An element that is neither in the first page of such a weight nor in the last.
MIDDLE = ELEMENT_COUNT // 2

allows_fork_with_threads = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


@pytest.fixture(autouse=True)
def shorten_tracking_delay(monkeypatch):
    monkeypatch.setattr(page_tracking, "MIN_UNMODIFIED_SECONDS", 0)


@pytest.fixture(params=["page tracking", "checksums only"])
def detection_mechanism(request, monkeypatch):
    if request.param == "checksums only":
        monkeypatch.setattr(weights, "track_pages", lambda *_: None)


@pytest.fixture
def checksummed_sizes(monkeypatch):
    """Return a list of the sizes of the checksummed blocks that exceed a page."""
    if page_tracking._open_descriptors() is None:
        pytest.skip("This system has no asynchronous userfaultfd write protection.")
    sizes, compute_checksum = [], weights._compute_checksum

    def record_size(memory):
        if len(memory) > mmap.PAGESIZE:
            sizes.append(len(memory))
        return compute_checksum(memory)

    monkeypatch.setattr(weights, "_compute_checksum", record_size)
    return sizes


def create_detector(*tensors):
    """Return a function that returns the indices of the changed `tensors`, past its warm-up."""
    detector = weights.WeightChangeDetector(tensors, list(map(weights.copy_weight, tensors)), 2)
    for _ in range(3):
        assert not detector.find_changed_indices(tensors)
    return lambda: detector.find_changed_indices(tensors)


def map_tensor(*args, **options):
    mapping = mmap.mmap(*args, **options)
    return mapping, torch.frombuffer(mapping, dtype=torch.float32)


def run_in_child(function):
    process = multiprocessing.get_context("fork").Process(target=function, daemon=True)
    process.start()
    process.join(timeout=120)
    process.kill()
    assert process.exitcode == 0


def read_from_pipe(weight, array):
    reader, writer = os.pipe()
    os.write(writer, b"\1\2\3\4")
    assert os.readv(reader, [array[MIDDLE:]]) == 4
    os.close(reader)
    os.close(writer)


def write_from_thread(weight, array):
    thread = threading.Thread(target=array.fill, args=(2,))
    thread.start()
    thread.join()


def reallocate_storage(weight, array):
    size = weight.untyped_storage().nbytes()
    weight.untyped_storage().resize_(0).resize_(size)
    weight.data.fill_(2)


WRITES = {
    "data": lambda weight, array: weight.data[MIDDLE].add_(1),
    "earlier DLPack view": lambda weight, array: array.put(MIDDLE, 2),
    "first element": lambda weight, array: array.put(0, 2),
    "last element": lambda weight, array: array.put(-1, 2),
    "raw address": lambda weight, array: ctypes.memset(array.ctypes.data + 4 * MIDDLE, 7, 1),
    "system call": read_from_pipe,
    "thread": write_from_thread,
    "reallocation": reallocate_storage,
}


@pytest.mark.parametrize("name", WRITES)
def test_write_is_detected(name, detection_mechanism):
    unchanged, weight = torch.ones(ELEMENT_COUNT), torch.ones(ELEMENT_COUNT)
    array = np.from_dlpack(weight)
    find_changed = create_detector(unchanged, weight)
    WRITES[name](weight, array)
    assert [find_changed() for _ in range(3)] == [{1}] * 3


def test_random_writes_to_overlapping_weights_are_detected_exactly(detection_mechanism):
    """Detectors share pages with each other and with other data, and are created and freed."""
    generator, array = random.Random(0), np.zeros(ELEMENT_COUNT, np.float32)

    def create_entry():
        start = generator.randrange(MIDDLE)
        view = array[start : start + generator.choice([1, 300, 11_000, MIDDLE])]
        return view, create_detector(torch.from_numpy(view))

    entries = [create_entry() for _ in range(6)]
    for _ in range(100):
        index = generator.randrange(ELEMENT_COUNT)
        array[index] = 1
        if generator.random() < 0.3:
            array.fill(0)
        for view, find_changed in generator.choices(entries, k=12):
            assert bool(find_changed()) == view.any()
        array[index] = 0
        entries[generator.randrange(6)] = create_entry()


def test_write_among_adjacent_weights_is_attributed_to_its_weight(detection_mechanism, monkeypatch):
    monkeypatch.setattr(weights, "_MAX_MERGED_BYTES", 100_000)
    generator = random.Random(0)
    sizes = generator.choices([1, 700, 3000, 20_000], k=20)
    tensors = torch.zeros(sum(sizes)).split(sizes)
    find_changed = create_detector(*tensors)
    for index, tensor in enumerate(tensors):
        for position in (0, len(tensor) // 2, -1):
            tensor[position] = 1
            assert find_changed() == {index}
            tensor[position] = 0
            assert not (find_changed() or find_changed())


def test_large_weights_are_checksummed_in_parallel(monkeypatch):
    monkeypatch.setattr(weights, "track_pages", lambda *_: None)
    tensors = [torch.zeros(1 << 20) for _ in range(4)]
    find_changed = create_detector(*tensors)
    tensors[0][MIDDLE] = tensors[3][MIDDLE] = 1
    assert find_changed() == {0, 3}


def test_unmodified_weight_is_skipped_while_its_neighbors_change(checksummed_sizes):
    array = np.zeros(ELEMENT_COUNT, np.float32)
    find_changed = create_detector(torch.from_numpy(array[5:-5]))
    checksummed_sizes.clear()
    array[4] = array[-5] = 1
    assert not find_changed()
    assert not checksummed_sizes


def test_pages_are_checksummed_until_the_tracking_delay_ends(checksummed_sizes, monkeypatch):
    monkeypatch.setattr(page_tracking, "MIN_UNMODIFIED_SECONDS", 3600)
    find_changed = create_detector(torch.ones(ELEMENT_COUNT))
    checksummed_sizes.clear()
    assert not find_changed()
    assert checksummed_sizes


@pytest.mark.parametrize("size", [4 * ELEMENT_COUNT, 8 << 20])
def test_discarded_pages_are_detected(size):
    mapping, weight = map_tensor(-1, size, flags=mmap.MAP_PRIVATE)
    find_changed = create_detector(weight.fill_(1))
    length = 2 << 20 if size > 2 << 20 else mmap.PAGESIZE
    mapping.madvise(mmap.MADV_DONTNEED, length + -weight.data_ptr() % length, length)
    assert find_changed()


@allows_fork_with_threads
def test_write_by_another_process_to_shared_memory_is_detected():
    weight = torch.ones(ELEMENT_COUNT).share_memory_()
    find_changed = create_detector(weight)
    run_in_child(lambda: weight.numpy().put(MIDDLE, 2))
    assert find_changed()


@allows_fork_with_threads
def test_parent_and_child_detect_only_their_own_writes():
    tensors = [torch.ones(ELEMENT_COUNT) for _ in range(3)]
    find_changed = create_detector(*tensors)
    tensors[0][MIDDLE] = 2

    def write_in_child():
        assert [find_changed() for _ in range(3)] == [{0}] * 3
        tensors[1][MIDDLE] = 2
        assert find_changed() == {0, 1}

    run_in_child(write_in_child)
    tensors[2][MIDDLE] = 2
    assert find_changed() == {0, 2}


@pytest.fixture
def checkpoint(tmp_path):
    """Return an open file of float32 ones."""
    with open(tmp_path / "weights", "w+b", buffering=0) as file:
        file.write(np.ones(ELEMENT_COUNT, np.float32).tobytes())
        yield file


@pytest.mark.parametrize("access", [mmap.ACCESS_COPY, mmap.ACCESS_WRITE], ids=["private", "shared"])
@pytest.mark.parametrize("write", ["tensor", "pwrite", "other mapping", "rewrite", "unlinked"])
def test_write_to_a_mapped_file_is_detected(checkpoint, access, write, monkeypatch):
    # Before Linux 6.13, a file's change time advances only with the timer tick.
    monkeypatch.setattr(page_tracking, "MIN_UNMODIFIED_SECONDS", 0.02)
    _, weight = map_tensor(checkpoint.fileno(), 0, access=access)
    _, other = map_tensor(checkpoint.fileno(), 0)
    other[MIDDLE] = 1  # The page is now dirty and writable, so another write would not fault.
    find_changed = create_detector(weight)
    threading.Event().wait(0.03)
    assert not find_changed()
    if write == "unlinked":
        os.unlink(checkpoint.name)
        assert not find_changed()
    if write == "rewrite":
        checkpoint.truncate(0)
        os.pwrite(checkpoint.fileno(), bytes(4 * ELEMENT_COUNT), 0)
    elif write in ("pwrite", "unlinked"):
        os.pwrite(checkpoint.fileno(), bytes(4), 4 * MIDDLE)
    else:
        (weight if write == "tensor" else other)[MIDDLE] = 0
    assert weight[MIDDLE] == 0
    assert find_changed()


def test_reverting_a_private_copy_of_a_file_page_is_detected(checkpoint):
    mapping, weight = map_tensor(checkpoint.fileno(), 0, access=mmap.ACCESS_COPY)
    weight[MIDDLE] = 2
    find_changed = create_detector(weight)
    mapping.madvise(mmap.MADV_DONTNEED)
    assert find_changed()


def test_unmodified_mapped_file_is_skipped(checkpoint, checksummed_sizes):
    if os.stat(checkpoint.name).st_dev not in page_tracking._ProcessSnapshot()._reliable_devices:
        pytest.skip("The temporary directory is on neither ext4 nor XFS.")
    checkpoint.write(bytes(8 << 20))  # Enough for huge pages, which protecting unmaps.
    find_changed = create_detector(map_tensor(checkpoint.fileno(), 0, access=mmap.ACCESS_COPY)[1])
    checksummed_sizes.clear()
    assert not find_changed()
    assert not checksummed_sizes


def test_pinned_pages_are_always_checksummed(checksummed_sizes):
    io_uring_setup, io_uring_register, register_buffers, unregister_buffers = 425, 427, 0, 1
    syscall, weight = ctypes.CDLL(None).syscall, torch.ones(ELEMENT_COUNT)
    if (descriptor := syscall(io_uring_setup, 1, ctypes.create_string_buffer(120))) < 0:
        pytest.skip("io_uring is unavailable.")
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(os.close, descriptor)
        iovec = (ctypes.c_uint64 * 2)(weight.data_ptr(), weight.nbytes)
        assert syscall(io_uring_register, descriptor, register_buffers, iovec, 1) == 0
        cleanup.callback(syscall, io_uring_register, descriptor, unregister_buffers, None, 0)
        find_changed = create_detector(weight)
        checksummed_sizes.clear()
        assert not find_changed()
        assert checksummed_sizes


def test_weight_with_freed_storage_is_an_error():
    weight = torch.ones(ELEMENT_COUNT)
    find_changed = create_detector(weight)
    weight.untyped_storage().resize_(0)
    with pytest.raises(TileryError, match="storage of only 0 bytes"):
        find_changed()


def compile_module(module, **options):
    return torch.compile(module, backend="tilery", options=options)


def create_network():
    return nn.Sequential(nn.Linear(8, 6), nn.BatchNorm1d(6), nn.GELU(), nn.Linear(6, 3)).eval()


def replace_data(module):
    module[0].weight.data = torch.randn(6, 8)


def step_optimizer(module):
    module[3].bias.grad = torch.ones(3)
    torch.optim.SGD(module.parameters(), lr=1).step()


def load_by_swapping(module):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.__future__, "_swap_module_params_on_conversion", True)
        module.load_state_dict(create_network().state_dict())


CHANGES = {
    "in place": lambda module: module[0].weight.mul_(2),
    "through data": lambda module: module[0].weight.data[3, 3].add_(1),
    "through NumPy": lambda module: module[3].weight.detach().numpy().fill(0.5),
    "new storage": replace_data,
    "new parameter": lambda module: setattr(module[3], "bias", nn.Parameter(torch.randn(3))),
    "buffer": lambda module: module[1].running_mean.data.add_(1),
    "optimizer": step_optimizer,
    "state dict": lambda module: module.load_state_dict(create_network().state_dict()),
    "state dict by swapping": load_by_swapping,
}


def test_changing_weights_are_never_stale(compiled_models):
    module, x = create_network(), torch.randn(4, 8)
    optimized = compile_module(module)
    for name, change in [*CHANGES.items(), *CHANGES.items()]:
        assert_close(optimized(x), module(x))
        change(module)
        assert_close(optimized(x), module(x), msg=name)
    assert len(compiled_models) <= len(CHANGES) + 1


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if "swapping" in name else pytest.mark.slow) for name in CHANGES],
)
def test_first_change_is_detected(name):
    module, x = create_network(), torch.randn(4, 8)
    optimized = compile_module(module)
    before = optimized(x)
    CHANGES[name](module)
    assert_close(optimized(x), module(x))
    assert not torch.allclose(optimized(x), before)


def test_repeated_storage_replacement_stops_recompiling(compiled_models):
    module, x = nn.Sequential(nn.Linear(8, 6)), torch.randn(4, 8)
    optimized = compile_module(module)
    for _ in range(10):
        assert_close([optimized(x), optimized(x)], [module(x)] * 2)
        replace_data(module)
    assert len(compiled_models) == 4


@pytest.mark.parametrize("storage_kind", ["heap", "mapped checkpoint"])
def test_storage_is_untouched_and_earlier_view_is_seen(storage_kind, tmp_path, compiled_models):
    layer, x = nn.Linear(256, 256), torch.ones(2, 256)
    if storage_kind == "mapped checkpoint":
        torch.save(layer.state_dict(), tmp_path / "weights")
        layer.load_state_dict(torch.load(tmp_path / "weights", mmap=True), assign=True)

    def describe_storage():
        weight, storage = layer.weight, layer.weight.untyped_storage()
        is_copy_on_write = torch._C._is_cow_tensor(weight)
        return weight.const_data_ptr(), storage.resizable(), weight._version, is_copy_on_write

    view, before = np.from_dlpack(layer.weight.detach()), describe_storage()
    optimized = compile_module(layer)
    for _ in range(3):
        assert_close(optimized(x), layer(x))
    assert len(compiled_models) == 1
    view[128] *= 2
    assert_close(optimized(x), layer(x))
    assert describe_storage() == before


def test_strided_and_negated_weights_keep_their_values():
    layer, x = nn.Linear(8, 3), torch.randn(4, 8)
    layer.weight = nn.Parameter(torch.randn(20, 7)[3:19:2, 2:5].t())
    layer.bias = nn.Parameter(torch.randn(3, dtype=torch.complex64).conj().imag)
    optimized = compile_module(layer)
    for _ in range(2):
        assert_close(optimized(x), layer(x))
        layer.weight.data[-1, -1] += 1


def test_write_that_is_undone_during_compilation_leaves_no_trace(monkeypatch):
    layer, x, compile_graph = nn.Linear(8, 3), torch.randn(4, 8), segment.compile

    def compile_with_negated_weight(*args, **options):
        layer.weight.data.neg_()
        model = compile_graph(*args, **options)
        layer.weight.data.neg_()
        return model

    monkeypatch.setattr(segment, "compile", compile_with_negated_weight)
    optimized = compile_module(layer)
    assert_close([optimized(x), optimized(x)], [layer(x)] * 2)


def test_writes_are_seen_while_other_threads_call():
    layer, x = nn.Linear(256, 256), torch.ones(2, 256)
    optimized, stop, errors = compile_module(layer), threading.Event(), []
    optimized(x)

    @torch.no_grad()
    def call_until_stopped():
        try:
            while not stop.wait(0.001):
                optimized(x)
        except Exception as error:
            errors.append(error)

    threads = [threading.Thread(target=call_until_stopped) for _ in range(2)]
    with contextlib.ExitStack() as cleanup:
        for thread in threads:
            thread.start()
            cleanup.callback(thread.join)
        cleanup.callback(stop.set)
        for row in range(100, 106):
            layer.weight.data[row] += 1
            assert_close(optimized(x), layer(x), rtol=1e-5, atol=1e-4)
    assert not errors


@allows_fork_with_threads
def test_child_forked_during_recompilation_sees_its_own_writes(monkeypatch):
    layer, x, compile_graph = nn.Linear(8, 3), torch.randn(4, 8), segment.compile
    optimized, started, resume = (
        compile_module(layer, threads=1),
        threading.Event(),
        threading.Event(),
    )
    optimized(x)

    def compile_after_pause(*args, **options):
        if not started.is_set():
            started.set()
            resume.wait()
        return compile_graph(*args, **options)

    def check_in_child():
        layer.bias.data.add_(1)
        assert_close(optimized(x), layer(x))

    monkeypatch.setattr(segment, "compile", compile_after_pause)
    layer.bias.data.add_(1)
    thread = threading.Thread(target=torch.no_grad()(lambda: optimized(x)))
    thread.start()
    try:
        assert started.wait(120)
        run_in_child(check_in_child)
    finally:
        resume.set()
        thread.join()
    assert_close(optimized(x), layer(x))


def test_two_graphs_share_a_weight():
    layer, x = nn.Linear(256, 256), torch.randn(4, 256)
    first, second = compile_module(lambda x: layer(x)), compile_module(lambda x: -layer(x))
    for _ in range(2):
        for _ in range(3):
            assert_close([first(x), -second(x)], [layer(x)] * 2)
        layer.weight.data[128].mul_(2)


def test_modules_of_the_same_structure_keep_their_own_weights(compiled_models):
    modules, x = [create_network(), create_network()], torch.randn(4, 8)
    for module in modules * 4:
        assert_close(compile_module(module)(x), module(x))
    assert len(compiled_models) == 2


def test_freeing_a_module_frees_its_compiled_weights(compiled_models):
    modules, x = [nn.Sequential(nn.Linear(8, 6)) for _ in range(2)], torch.randn(4, 8)
    optimized = compile_module(lambda module: module(x))
    for index in range(2):
        optimized(modules[index])
    reference = weakref.ref(compiled_models.pop())
    modules.pop()
    gc.collect()
    assert reference() is None


def test_frozen_modules_that_share_some_weights_keep_the_rest():
    first, second, x = create_network(), create_network(), torch.randn(4, 8)
    second[0] = first[0]
    for module in [first, second] * 2:
        assert_close(compile_module(module, frozen_weights=True)(x), module(x))


def test_frozen_weights_are_not_checked(monkeypatch, compiled_models):
    monkeypatch.delattr(segment, "WeightChangeDetector")
    layer, x = nn.Linear(8, 3), torch.randn(4, 8)
    assert_close(compile_module(layer, frozen_weights=True)(x), layer(x))
    assert len(compiled_models) == 1
