"""Small kernels, and a check that nothing is leaked."""

import tempfile

import psutil
import pytest

from tilery.ir import Var
from tilery.script import tirx as T

#: No template is used for such a kernel, so its candidates are just the schedules of the test.
SCHEDULED_ATTRS = {"tirx.is_scheduled": True}


@pytest.fixture(scope="session")
def scaling():
    """A function that creates the kernel `B = A * factor`."""

    def create_kernel(factor=2.0, n=64):
        @T.prim_func
        def main(A: T.Buffer((n,)), B: T.Buffer((n,))):
            T.func_attr(SCHEDULED_ATTRS)
            for i in range(n):
                B[i] = A[i] * factor

        return main

    return create_kernel


@pytest.fixture(scope="session")
def blur():
    n = Var("n")

    @T.prim_func
    def main(A: T.Buffer((n + 2, 50)), B: T.Buffer((n, 48))):
        T.func_attr(SCHEDULED_ATTRS)
        X = T.alloc_buffer((n + 2, 48))
        for i, j in T.grid(n + 2, 48):
            X[i, j] = A[i, j] + A[i, j + 1] + A[i, j + 2]
        for i, j in T.grid(n, 48):
            B[i, j] = X[i, j] + X[i + 1, j] + X[i + 2, j]

    return main


def list_running_children():
    """Return the child process ids, except the resource trackers, which all pools share."""
    process_ids = set()
    for child in psutil.Process().children(recursive=True):
        try:
            if child.status() != "zombie" and "resource_tracker" not in " ".join(child.cmdline()):
                process_ids.add(child.pid)
        except psutil.NoSuchProcess:
            continue
    return process_ids


@pytest.fixture
def leak_check(request, tmp_path_factory, monkeypatch):
    """A check that the test leaks no process and no temporary file."""
    directory, before = tmp_path_factory.mktemp("temporary"), list_running_children()
    monkeypatch.setattr(tempfile, "tempdir", str(directory))
    yield
    # The two workers that tests share may have been ended by one test, and started by the next.
    assert len(list_running_children()) <= max(len(before), 2 * ("tune" in request.fixturenames))
    assert not list(directory.iterdir())
