"""Makes the emulator the device that `cuda` means, for the length of a test."""

from contextlib import contextmanager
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
    start()
    for name, value in pose.environment().items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(devices, "_opened", _opener(pose))
    with posing(pose):
        yield
    assert not start().emulator_open_handles(), "an event, a capture or a pushed context was left behind"
