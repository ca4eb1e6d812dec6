"""Ctrl-C may land between any two lines of Python. This keeps it out of the few stretches that cannot be abandoned."""

import ctypes
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

_LIBC = ctypes.CDLL(None)
_SIGACTION_BYTES = 256  # more than any system's


@contextmanager
def deferred() -> Iterator[None]:
    """A SIGINT that arrives in the block goes to its handler at the end.

    It is for imports, since a package that is left half loaded cannot be loaded again, and for LLVM's objects, which
    must be freed in order.
    """
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    arrivals: list[FrameType | None] = []
    try:
        _handle_with(lambda _, frame: arrivals.append(frame))
        yield
    finally:
        _handle_with(handler)
        if arrivals:
            handler(signal.SIGINT, arrivals[0])


def _handle_with(handler: Callable[[int, FrameType | None], object]) -> None:
    """Changes only Python's handler. `signal.signal` would also evict one that a C library has put in front of it."""
    action = ctypes.create_string_buffer(_SIGACTION_BYTES)
    _LIBC.sigaction(signal.SIGINT, None, action)
    try:
        signal.signal(signal.SIGINT, handler)
    finally:
        _LIBC.sigaction(signal.SIGINT, action, None)
