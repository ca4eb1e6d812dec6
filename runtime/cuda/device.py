"""Finds GPUs, and opens each once. Code outside this package takes `Device` and the streams from here too."""

import os
import re
import threading
from functools import cache

from hybrid.errors import DeviceError
from hybrid.runtime.cuda.interface import DEFAULT_STREAM, INSTALL, Device, Stream, is_simulated

__all__ = ["DEFAULT_STREAM", "Device", "Stream", "absence", "find", "holder", "is_simulated", "named"]

_OPENING = threading.Lock()


def find(ordinal: int = 0) -> Device:
    """The one object for this device. If there is no such device, DeviceError says why."""
    with _OPENING:
        return _opened(ordinal, is_simulated())


@cache
def _opened(ordinal: int, simulated: bool) -> Device:
    try:
        if simulated:
            from hybrid.runtime.cuda.simulator.device import SimulatedDevice

            return SimulatedDevice(ordinal)
        from hybrid.runtime.cuda.driver_api import DriverDevice

        return DriverDevice(ordinal)
    except ImportError as error:
        raise DeviceError(f"the GPU back end is not installed: {error}", remedy=INSTALL) from None


def named(spelling: object) -> Device | None:
    """From "cpu", which gives None, or "cuda", "GPU", "cuda:1" or "cuda(1)"."""
    match = re.fullmatch(r"(cpu|cuda|gpu)(?::(\d+)|\((\d+)\))?", str(spelling).lower())
    if match is None:
        raise DeviceError(f"{spelling!r} is not a device", remedy='Use "cpu", "cuda", or one such as "cuda:1".')
    return None if match[1] == "cpu" else find(int(match[2] or match[3] or 0))


def absence(ordinal: int = 0) -> str:
    """Why there is no such device, or "" if there is one."""
    try:
        find(ordinal)
    except DeviceError as error:
        return error.problem
    return ""


def holder(address: int) -> Device:
    """The device of memory that came without one."""
    ordinal = 0
    while not find(ordinal).holds(address):
        ordinal += 1
        if absence(ordinal):
            raise DeviceError(f"no GPU holds the address {address:#x}", remedy="Pass an array in device memory.")
    return find(ordinal)


def _unlock_in_child() -> None:
    global _OPENING
    _OPENING = threading.Lock()


os.register_at_fork(after_in_child=_unlock_in_child)
