"""The device that NUMBA_ENABLE_CUDASIM=1 gives: host memory, and the simulator. Work runs as soon as it is given."""

import ctypes
import threading
from collections.abc import Callable, Sequence

import numpy as np

from hybrid.codegen.cuda.abi import Kernel
from hybrid.errors import DeviceError
from hybrid.runtime import buffers
from hybrid.runtime.cuda.interface import Device, Launcher, Stream
from hybrid.runtime.cuda.simulator.kernel import Simulated
from hybrid.runtime.profiling import wall_seconds

_COUNT = 2  # so that mixing devices can be tried too
_ALIGNMENT = 256
_POISON = 0xFF  # NaN in every float, so that reading what was never written shows


class SimulatedDevice(Device):
    name, capability, multiprocessors = "the simulator", (9, 0), 132

    def __init__(self, ordinal: int) -> None:
        if not 0 <= ordinal < _COUNT:
            raise DeviceError(f"there is no GPU {ordinal}", remedy=f"The simulator has {_COUNT}, counted from 0.")
        self.ordinal = ordinal
        self.blocks: dict[int, buffers.Array] = {}  # those in use, by address
        self._running = threading.RLock()

    def allocate(self, size: int, stream: Stream) -> int:
        raw = np.full(size + _ALIGNMENT, _POISON, np.uint8)
        block = raw[-buffers.address(raw) % _ALIGNMENT :][:size]
        self.blocks[buffers.address(block)] = block
        return buffers.address(block)

    def free(self, address: int, stream: Stream) -> None:
        self.blocks.pop(address).fill(_POISON)

    def holds(self, address: int) -> bool:
        return any(start <= address < start + block.size for start, block in self.blocks.copy().items())

    def clear(self, address: int, size: int, stream: Stream) -> None:
        ctypes.memset(address, 0, size)

    def copy(self, target: int, source: int, size: int, stream: Stream) -> None:
        ctypes.memmove(target, source, size)

    def upload(self, target: int, host: int, size: int, stream: Stream) -> None:
        ctypes.memmove(target, host, size)

    def download(self, host: int, source: int, size: int, stream: Stream) -> None:
        ctypes.memmove(host, source, size)

    def load(self, kernel: Kernel) -> Launcher:
        simulated = Simulated(kernel)

        def launch(blocks: int, arguments: Sequence[int | float], stream: Stream) -> None:
            with self._running:
                simulated.launch(blocks, arguments)

        return launch

    def order(self, earlier: Stream, later: Stream) -> None:
        """Nothing is ever pending."""

    def synchronize(self, stream: Stream | None) -> None:
        """Nothing is ever pending."""

    def seconds(self, work: Callable[[], object], stream: Stream) -> float:
        return wall_seconds(work)
