"""What the runtime asks of a GPU. The driver and the simulator both answer, so all that is above them is shared.

Work on one stream runs in order, and a call returns before its work has run unless it says otherwise.
"""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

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
    def upload(self, target: int, host: int, size: int, stream: Stream, /) -> None:
        """Waits until the bytes have arrived."""

    @abstractmethod
    def download(self, host: int, source: int, size: int, stream: Stream, /) -> None:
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


def is_simulated() -> bool:
    return os.environ.get(SIMULATOR_SETTING, "0") not in ("", "0")
