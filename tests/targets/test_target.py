"""The device data of a target, and the registry of backends."""

import pytest

import tilery
from tilery.base.target import read_cache_bytes
from tilery.targets import Backend, register_backend, unregister_backend


@pytest.mark.parametrize(
    ("shared_map", "sibling_map", "expected_kib"),
    [("01", "01", 2048), ("00000001,00000001", "00000001,00000001", 2048), ("0f", "01", 512)],
    ids=["private", "hyperthreads", "cluster of four cores"],
)
def test_cache_size_is_the_share_of_one_core(shared_map, sibling_map, expected_kib, tmp_path):
    files = {f"cache/index{n}/level": level for n, level in enumerate("1123")}
    files |= {"cache/index2/size": "2048K", "cache/index2/shared_cpu_map": shared_map}
    files |= {"cache/index0/type": "Instruction", "cache/index1/type": "Data"}
    files |= {"cache/index1/size": "48K", "cache/index1/shared_cpu_map": sibling_map}
    for name, text in (files | {"topology/thread_siblings": sibling_map}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert read_cache_bytes(2, str(tmp_path)) == expected_kib << 10
    assert read_cache_bytes(1, str(tmp_path)) == 48 << 10


def test_cache_size_has_a_default_without_sysfs(tmp_path):
    assert [read_cache_bytes(level, str(tmp_path)) >> 10 for level in (1, 2)] == [32, 512]


def test_registration_errors_name_their_cause():
    def create_backend(kind):
        return type("Stub", (Backend,), {"kind": kind})()

    host = tilery.Target.create("cpu")
    with pytest.raises(tilery.TileryError, match="'cpu' already has a backend"):
        register_backend(create_backend("cpu"), [host])
    with pytest.raises(tilery.TileryError, match="all of the kind 'stub'"):
        register_backend(create_backend("stub"), [host])
    with pytest.raises(tilery.TileryError, match="No backend was registered"):
        unregister_backend("cpu")
