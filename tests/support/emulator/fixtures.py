"""Makes the emulator the device that `cuda` means, for the length of a test."""

import ctypes
from contextlib import contextmanager, suppress
from functools import cache

import pytest

from hybrid.runtime.cuda import device as devices
from tests.support.emulator.device import posing, start

_open = devices._opened.__wrapped__


@cache
def _opener(pose):
    """Tests in one pose share a device, and so the kernels that were loaded on it."""
    return cache(_open)


@contextmanager
def emulating(pose, monkeypatch):
    """The processes that the test starts find it too."""
    pytest.importorskip("cuda.bindings.driver")
    with suppress(OSError):
        if not hasattr(ctypes.CDLL("libcuda.so.1"), "emulator_finish"):
            pytest.skip("NVIDIA's driver is installed, and would be found first: run `python3 dev.py gpu-test`")
    handles = start().emulator_open_handles()
    for name, value in pose.environment().items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(devices, "_opened", _opener(pose))
    with posing(pose):
        yield
    assert start().emulator_open_handles() == handles, "an event, a capture or a pushed context was left behind"
