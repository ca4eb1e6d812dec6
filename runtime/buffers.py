"""Memory for outputs and temporaries. Large blocks are reused, because fresh pages cost more than most kernels do."""

import ctypes
import math
import sys
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hybrid.codegen.cpu.abi import ALIGNMENT
from hybrid.runtime.entry_program import DATA

Array = NDArray[Any]

SMALLEST_ALIGNED = 4 << 10
SMALLEST_REUSED = 128 << 10
MOST_KEPT = 256 << 20  # bytes of idle blocks
_MOST_BLOCKS = 16
_BYTE = np.dtype(np.uint8)
_pointer_at = ctypes.c_int64.from_address

# Only the deque's atomic operations are used, so no lock is needed, in a finaliser or across a fork.
_idle: deque[Array] = deque(maxlen=_MOST_BLOCKS)


def address(array: Array) -> int:
    """`array.ctypes.data`, in a tenth of the time."""
    return _pointer_at(id(array) + DATA).value


class Lease:
    """A block of bytes, which goes back for reuse when the last array that views it has gone."""

    __slots__ = ("__array_interface__", "_block", "address")

    def __init__(self, size: int) -> None:
        self._block = _take(size)
        self.address = address(self._block)
        self.__array_interface__ = {"shape": (size,), "typestr": "|u1", "data": (self.address, False), "version": 3}

    def __del__(self, idle: deque[Array] = _idle, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        block = None if is_exiting() else getattr(self, "_block", None)  # this module's names may have gone by then
        if block is not None and SMALLEST_REUSED <= block.size <= MOST_KEPT:
            idle.append(block)
            try:
                while sum(each.size for each in tuple(idle)) > MOST_KEPT:
                    idle.popleft()
            except (IndexError, RuntimeError):
                pass  # another thread is at the deque, and will trim it in its turn


def _take(size: int) -> Array:
    """The block that was given back last, of those that fit well: it is the likeliest to be in cache."""
    passed: list[Array] = []
    try:
        while size >= SMALLEST_REUSED:
            block = _idle.pop()
            if size <= block.size <= size + size // 4:
                return block
            passed.append(block)
    except IndexError:
        pass
    finally:
        _idle.extend(reversed(passed))
    with suppress(MemoryError):
        return _fresh((size,), _BYTE, size)
    passed.clear()
    release_idle()
    return _fresh((size,), _BYTE, size)


def release_idle() -> None:
    _idle.clear()


def block(size: int) -> tuple[object, int]:
    """What owns this many aligned bytes, and their address."""
    if size >= SMALLEST_REUSED:
        return (lease := Lease(size)), lease.address
    raw = np.empty(size + ALIGNMENT, np.uint8)
    return raw, -(-address(raw) // ALIGNMENT) * ALIGNMENT


def maker(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Callable[[], Array]:
    """What `empty` would do, with its choices made."""
    size = math.prod(shape) * dtype.itemsize
    if size < SMALLEST_ALIGNED:
        return partial(np.empty, shape, dtype)
    return partial(_fresh if size < SMALLEST_REUSED else _leased, shape, dtype, size)


def _fresh(shape: tuple[int, ...], dtype: np.dtype[Any], size: int) -> Array:
    raw = np.empty(size + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, raw, -address(raw) % ALIGNMENT)


def _leased(shape: tuple[int, ...], dtype: np.dtype[Any], size: int) -> Array:
    return np.ndarray(shape, dtype, np.asarray(Lease(size)))


def empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    return maker(shape, dtype)()
