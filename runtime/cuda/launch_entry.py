"""Compiles and loads `launch_program`."""

import inspect
from functools import cache
from typing import NamedTuple

from hybrid.runtime import native, threads
from hybrid.runtime.cuda import launch_program


class Addresses(NamedTuple):
    in_context: int
    allocate: int
    free: int
    perform: int
    submit: int
    enqueue: int


@cache
def _library() -> native.Library:
    sources = {name: inspect.getsource(getattr(launch_program, name)) for name in Addresses._fields}
    return threads.library_of(launch_program, sources)


def addresses() -> Addresses:
    with native.COMPILER_LOCK:
        return Addresses(*_library().addresses)
