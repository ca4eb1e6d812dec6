"""What the runtime asks of a GPU. The driver and the simulator both answer, so all that is above them is shared.

Work on one stream runs in order, and a call returns before its work has run unless it says otherwise.
"""

from __future__ import annotations

import os
import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cache
from typing import TYPE_CHECKING

from hybrid.errors import DeviceError

if TYPE_CHECKING:
    from hybrid.codegen.cuda.abi import Kernel

INSTALL = 'Install it with `pip install "hybrid-script[cuda]"`.'
SIMULATOR_SETTING = "NUMBA_ENABLE_CUDASIM"

Stream = int  # the driver's handle
DEFAULT_STREAM: Stream = 1  # as the driver, DLPack and the array interface spell it. torch and CuPy say 0

# Starts a kernel, given the number of blocks, its arguments and a stream.
Launcher = Callable[[int, Sequence[int | float], Stream], None]


class Device(ABC):
    ordinal: int
    name: str
    capability: tuple[int, int]
    multiprocessors: int

    @abstractmethod
    def allocate(self, size: int, stream: Stream) -> int:
        """The address of `size` bytes, at least one, that work on the stream may use. It is a multiple of 256."""

    @abstractmethod
    def free(self, address: int, stream: Stream) -> None:
        """Gives memory back to the pool, for work that comes after what the stream now holds."""

    @abstractmethod
    def holds(self, address: int) -> bool:
        """Whether kernels here can use this address."""

    @abstractmethod
    def clear(self, address: int, size: int, stream: Stream) -> None: ...

    @abstractmethod
    def copy(self, target: int, source: int, size: int, stream: Stream) -> None: ...

    @abstractmethod
    def upload(self, target: int, host: int, size: int, stream: Stream) -> None:
        """Waits until the bytes have arrived."""

    @abstractmethod
    def download(self, host: int, source: int, size: int, stream: Stream) -> None:
        """Waits until the bytes have arrived."""

    @abstractmethod
    def load(self, kernel: Kernel) -> Launcher: ...

    @abstractmethod
    def order(self, earlier: Stream, later: Stream) -> None:
        """What `later` is given from now on waits for what `earlier` holds now."""

    @abstractmethod
    def synchronize(self, stream: Stream | None) -> None:
        """Waits for what the stream holds now. With None it waits for every stream, other libraries' too."""

    @abstractmethod
    def seconds(self, work: Callable[[], object], stream: Stream) -> float:
        """Calls `work`, waits, and says how long the device spent on what it gave the stream."""

    def __str__(self) -> str:
        return f"cuda:{self.ordinal}"


_OPENING = threading.Lock()


def is_simulated() -> bool:
    return os.environ.get(SIMULATOR_SETTING, "0") not in ("", "0")


def find(ordinal: int = 0) -> Device:
    """The one object for this device. If there is no such device, DeviceError says why."""
    with _OPENING:
        return _opened(ordinal, is_simulated())


@cache
def _opened(ordinal: int, simulated: bool) -> Device:
    try:
        if simulated:
            from hybrid.runtime.cuda.simulated_device import SimulatedDevice

            return SimulatedDevice(ordinal)
        from hybrid.runtime.cuda.driver import DriverDevice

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
