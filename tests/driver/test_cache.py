import os
import resource
import shutil
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import tilery
from tilery.dispatch import predicate, register_dispatch, unregister_dispatch
from tilery.driver.compilation import build
from tilery.runtime import cache, keys


@pytest.fixture
def builds(tmp_path, monkeypatch):
    """An empty cache, and a list that grows whenever the compiler runs."""
    monkeypatch.setenv("TILERY_CACHE_DIR", str(tmp_path / "cache"))
    modules, build_artifact = [], build.build_artifact

    def build_and_count(module, *options):
        if "pack" not in module.functions:  # The compiler's weight-packing module.
            modules.append(module)
        return build_artifact(module, *options)

    monkeypatch.setattr(build, "build_artifact", build_and_count)
    return modules


@pytest.fixture
def check_compile(network):
    def compile_and_check(**options):
        inputs = network.inputs()
        network.check(tilery.compile(network.path, **options)(*inputs), *inputs)

    return compile_and_check


def list_entries():
    return sorted(cache.get_directory().glob("*.entry"), key=lambda path: path.stat().st_size)


def test_the_key_is_the_content_and_the_options(builds, check_compile, network, tmp_path):
    check_compile()
    check_compile(threads=1)
    tilery.compile(shutil.copy(network.path, tmp_path / "copy.onnx"))
    assert len(builds) == 1
    check_compile(shapes={"batch": 2})
    check_compile(shapes={"batch": np.int64(2)})
    tilery.compile(network.path, precision="fast")
    tilery.compile(network.path, "cpu:x86-64-v2")
    assert len(builds) == 4


@pytest.mark.parametrize("package", ["onnx", "ml_dtypes", "numpy", "llvmlite"])
def test_package_versions_are_part_of_the_key(builds, check_compile, monkeypatch, package):
    check_compile()
    monkeypatch.setattr(f"{package}.__version__", "99.0.0")
    check_compile()
    assert len(builds) == 2


def test_version_of_a_package_is_found_without_importing_it(tmp_path, monkeypatch):
    (tmp_path / "unimportable.py").write_text("raise ImportError")
    for name in ("unimportable-1.2rc1.dist-info", "unimportable_extras-3.0.dist-info"):
        (tmp_path / name).mkdir()
    (tmp_path / "uninstalled.py").write_text("__version__ = '4.5'")
    monkeypatch.syspath_prepend(tmp_path)
    assert keys.get_package_version("unimportable") == "1.2rc1"
    assert keys.get_package_version("uninstalled") == "4.5"


def test_external_data_is_part_of_the_key(builds, save_network, network, tmp_path):
    path, inputs = tmp_path / "model.onnx", network.inputs()
    for seed in (1, 2, 1, 2):
        expected = save_network(path, seed, external=True)
        os.utime(path.with_suffix(".data"), (0, 0))
        np.testing.assert_allclose(
            tilery.compile(path)(*inputs)[0], expected(*inputs)[0], atol=1e-5
        )
    assert len(builds) == 2
    path.with_suffix(".data").unlink()
    with pytest.raises(tilery.TileryError, match=r"model\.data"):
        tilery.compile(path)


def test_file_modified_during_compilation_is_not_cached(
    builds, save_network, network, tmp_path, monkeypatch
):
    path, build_and_count = tmp_path / "model.onnx", build.build_artifact
    save_network(path, 1)

    def modify_and_build(*args):
        time.sleep(0.02)
        save_network(path, 2)
        return build_and_count(*args)

    monkeypatch.setattr(build, "build_artifact", modify_and_build)
    tilery.compile(path)
    save_network(path, 1)
    tilery.compile(path)
    assert len(builds) == 2


def test_captured_values_and_names_are_part_of_the_key(builds):
    def run_fill_kernel(name, value):
        kernel = tilery.parse(f"""
@T.prim_func
def fill({name}: T.Buffer((1,), "float32")):
    {name}[0] = T.float32({value})
""")
        tilery.compile(kernel)(**{name: (out := np.ones(1, np.float32))})
        return str(out[0])

    cases = [("A", 0.0), ("A", -0.0), ("B", 0.0), ("A", 0.0)]
    assert [run_fill_kernel(*case) for case in cases] == ["0.0", "-0.0", "0.0", "0.0"]
    assert len(builds) == 3


def test_registered_variant_bypasses_the_cache(builds, check_compile, network):
    check_compile()
    never = predicate("never", lambda *_: False)
    register_dispatch("gemm", "cpu", variant="mine", priority=1000, when=[never])(lambda *_: None)
    try:
        assert "mine" in tilery.compile(network.path).explain()
    finally:
        unregister_dispatch("gemm", "cpu", "mine")
    assert "mine" not in tilery.compile(network.path).explain()
    assert len(builds) == 2


def test_a_warm_start_imports_no_compiler(builds, check_compile, network, run_python):
    check_compile()
    code = """
        import sys, tilery
        tilery.compile(sys.argv[1])([[1]], [[[1.0]]])
        print(*sys.modules)
    """
    loaded = set(run_python(code, network.path).split())
    assert not loaded & {"onnx", "ml_dtypes", "tvm_ffi", "torch", "tilery.ir", "tilery.codegen"}


def flip_bit(position):
    def corrupt(data):
        index = int(position * len(data)) if isinstance(position, float) else position % len(data)
        data[index] ^= 1
        return data

    return corrupt


@pytest.mark.parametrize(
    "corrupt", [lambda d: b"", lambda d: d[:-1], lambda d: d + b"\0", *map(flip_bit, (24, 0.3, -1))]
)
def test_corrupt_entry_costs_one_recompile(builds, check_compile, corrupt):
    check_compile()
    for path in list_entries():
        path.write_bytes(corrupt(bytearray(path.read_bytes())))
    check_compile()
    check_compile()
    assert len(builds) == 2


def test_full_or_unusable_cache_directory_costs_only_a_recompile(
    builds, check_compile, tmp_path, monkeypatch
):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))  # Writes past it fail.
    try:
        check_compile()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert all(
        p.suffix == ".entry" and p.stat().st_size < 4096 for p in cache.get_directory().iterdir()
    )
    (tmp_path / "file").touch()
    for directory in (tmp_path / "file", "/proc/tilery", "~a-user-with-no-home/cache"):
        monkeypatch.setenv("TILERY_CACHE_DIR", str(directory))
        check_compile()
    assert len(builds) == 4


def test_a_process_killed_in_mid_write_leaves_no_entry(builds, check_compile, network):
    code = """if True:
        import os, sys, tilery
        from tilery.runtime.artifact import Artifact

        def write(self, file):
            file.write(b"half")
            file.flush()
            os.kill(os.getpid(), 9)

        Artifact.write = write
        tilery.compile(sys.argv[1])
    """
    assert subprocess.run([sys.executable, "-c", code, network.path]).returncode == -9
    (partial,) = cache.get_directory().iterdir()
    os.utime(partial, (0, 0))
    check_compile()
    assert not partial.exists()


def test_large_entry_is_written_in_the_background_and_awaited_by_loads(builds, monkeypatch):
    def write_when_resumed(file):
        assert resumed.wait(60)
        file.write(b"entry")

    resumed = threading.Event()
    monkeypatch.setattr(cache, "_MIN_BACKGROUND_BYTES", 5)
    cache.store_entry("large", write_when_resumed, 5)
    assert not list_entries()
    threading.Timer(0.05, resumed.set).start()
    assert cache.load_entry("large", lambda file: file.read()) == b"entry"


def test_exit_waits_for_an_entry_that_a_daemon_thread_stored(builds, run_python):
    code = """
        import threading, time
        from tilery.runtime import cache

        def write_slowly(file):
            time.sleep(0.2)
            file.write(b"entry")

        arguments = "large", write_slowly, 1 << 30
        thread = threading.Thread(target=cache.store_entry, args=arguments, daemon=True)
        thread.start()
        thread.join()
    """
    run_python(code)
    assert cache.load_entry("large", lambda file: file.read()) == b"entry"


def test_processes_share_the_cache_at_once(builds, check_compile, network):
    code = "import sys, tilery; tilery.compile(sys.argv[1])([[1]], [[[1.0]]])"
    running = [subprocess.Popen([sys.executable, "-c", code, network.path]) for _ in range(3)]
    assert [process.wait() for process in running] == [0, 0, 0]
    check_compile()
    assert not builds


def test_entries_writable_by_other_users_are_ignored(builds, check_compile):
    check_compile()
    assert not any(path.stat().st_mode & 0o077 for path in [cache.get_directory(), *list_entries()])
    list_entries()[-1].chmod(0o666)
    check_compile()
    cache.get_directory().chmod(0o777)
    check_compile()
    assert len(builds) == 3


def test_least_recently_used_entries_are_evicted(builds, monkeypatch):
    def store_entry(key, size=400_000):
        time.sleep(0.02)
        cache.store_entry(key, lambda file: file.write(bytes(size)), size)

    monkeypatch.setenv("TILERY_CACHE_MB", "1")
    store_entry("a")
    store_entry("b")
    time.sleep(0.02)
    assert cache.load_entry("a", lambda file: len(file.read())) == 400_000
    store_entry("c")
    store_entry("too-large", 2_000_000)
    assert {path.stem for path in list_entries()} == {"a", "c"}
