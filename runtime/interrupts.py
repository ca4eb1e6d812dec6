"""Ctrl-C may land between any two lines of Python. This keeps it out of the few stretches that cannot be abandoned."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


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
    signal.signal(signal.SIGINT, lambda _, frame: arrivals.append(frame))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if arrivals:
            handler(signal.SIGINT, arrivals[0])
