"""Spilling arrays to a temporary file."""

import sys
import tempfile

import numpy as np
import pytest

from tilery.runtime.memory import spill_to_file


@pytest.mark.skipif(sys.version_info < (3, 13), reason="Arrays are spilled from Python 3.13 on.")
@pytest.mark.parametrize("order", ["C", "F"])
def test_spilled_array_is_a_read_only_copy(order):
    array = np.arange(600 * 500, dtype=np.float32).reshape(600, 500, order=order)
    spilled = spill_to_file(array)
    np.testing.assert_array_equal(spilled, array)
    assert spilled.strides == array.strides and not spilled.flags.writeable


def test_array_stays_in_memory_without_a_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    array = np.ones(1 << 20, np.float32)
    assert spill_to_file(array) is array
