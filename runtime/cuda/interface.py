"""What the runtime asks of a GPU. The driver and the simulator both answer, so all that is above them is shared.

Work on one stream runs in order, and a call returns before its work has run unless it says otherwise.
"""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from hybrid.errors import DeviceError, user_span

if TYPE_CHECKING:
    from hybrid.codegen.cuda.abi import Kernel
    from hybrid.runtime.buffers import Array

INSTALL = 'Install it with `pip install "hybrid-script[cuda]"`, or `[cuda12]` under a driver for CUDA 12.'
SIMULATOR_SETTING = "NUMBA_ENABLE_CUDASIM"

Stream = int  # the driver's handle
DEFAULT_STREAM: Stream = 1  # as the driver, DLPack and the array interface spell it. torch and CuPy say 0


class Device(ABC):
    ordinal: int
    name: str
    capability: tuple[int, int]
    multiprocessors: int
    table: Array  # the words through which `launch_program` reaches the driver

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self.current_streams: list[Callable[[int], Stream]] = []  # each asks a library that has used this ordinal
        self._postponed: list[tuple[Callable[..., None], tuple[Any, ...]]] = []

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
    def copy(self, target: int, source: int, size: int, stream: Stream) -> None: ...

    @abstractmethod
    def upload(self, target: int, host: int, size: int, stream: Stream, /) -> None:
        """Waits until the bytes have arrived."""

    @abstractmethod
    def download(self, host: int, source: int, size: int, stream: Stream, /) -> None:
        """Waits until the bytes have arrived."""

    @abstractmethod
    def load(self, kernel: Kernel) -> int:
        """The handle by which a script launches it."""

    @abstractmethod
    def assertion(self) -> int:
        """The same, for the kernel that stops the GPU if a status record has a fault."""

    @abstractmethod
    def failure(self, code: int) -> BaseException:
        """What to raise when a function of the table has given this code."""

    @abstractmethod
    def is_capturing(self, stream: Stream) -> bool:
        """Whether what it is given goes into a CUDA graph, and does not run."""

    @abstractmethod
    def order(self, earlier: Stream, later: Stream) -> None:
        """What `later` is given from now on waits for what `earlier` holds now."""

    @abstractmethod
    def synchronize(self, stream: Stream | None) -> None:
        """Waits for what the stream holds now. With None it waits for every stream, other libraries' too."""

    @abstractmethod
    def seconds(self, work: Callable[[], object], stream: Stream) -> float:
        """Calls `work`, waits, and says how long the device spent on what it gave the stream."""

    def is_captured(self) -> bool:
        """Whether a library is capturing this thread's work. The default stream cannot be captured."""
        for current in self.current_streams:
            if (stream := current(self.ordinal)) != DEFAULT_STREAM and self.is_capturing(stream):
                return True
        return False

    def refuse_capture(self, problem: str, remedy: str) -> None:
        """Comes before whatever would spoil a capture, or be missing from its replays."""
        if self.is_captured():
            raise DeviceError(f"a CUDA graph is being captured, but {problem}", user_span(), remedy)

    def after_capture(self, release: Callable[..., None], *args: Any) -> None:
        """For a finaliser, which may run at any time. During a capture its work is left for a later one."""
        if self.is_captured():
            self._postponed.append((release, args))
            return
        release(*args)
        while self._postponed:
            with suppress(IndexError):  # another thread has taken it
                release, args = self._postponed.pop()
                release(*args)

    def __str__(self) -> str:
        return f"cuda:{self.ordinal}"


def is_simulated() -> bool:
    return os.environ.get(SIMULATOR_SETTING, "0") not in ("", "0")
