"""The Python functions that compiled code may call, and the callback through which it reaches them."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from typing import Any

from hybrid.codegen.cpu.abi import PARAMETERS, WORD
from hybrid.ir import nodes as ir
from hybrid.ir.interpreter import call_function
from hybrid.runtime.buffers import Array
from hybrid.runtime.cuda.array import host_view, layout_of

FUNCTIONS: dict[str, Callable[..., Any]] = {}


class Calls:
    """Serves the calls of one run, for the length of a `with` block, and then raises what stopped it."""

    def __init__(self, frame: int, calls: Sequence[ir.Call], owners: object) -> None:
        self._frame, self._calls, self._owners = frame, calls, owners
        self._errors: list[BaseException] = []

    def __enter__(self) -> None:
        _running[self._frame] = self

    def __exit__(self, *_: object) -> None:
        del _running[self._frame]
        if self._errors:
            raise self._errors.pop()

    def serve(self, number: int, start: int) -> None:
        try:
            call, addresses = self._calls[number], count(start + WORD, WORD)
            call_function(call, [self._argument(arg, addresses) for arg in call.args], FUNCTIONS)
        except BaseException as error:  # it cannot pass through native frames
            self._errors.append(error)
        else:
            ctypes.c_int64.from_address(start).value = 1

    def _argument(self, arg: ir.Expr, addresses: Iterator[int]) -> Any:
        if isinstance(arg, ir.Text):
            return arg.value
        if isinstance(arg, ir.Window):
            return self._view(arg, addresses)
        word = ctypes.c_double if arg.dtype.is_float else ctypes.c_int64
        return arg.dtype.convert(word.from_address(next(addresses)).value).item()

    def _view(self, window: ir.Window, addresses: Iterator[int]) -> Array:
        rank, size = len(window.shape), window.dtype.size
        first, *numbers = [ctypes.c_int64.from_address(next(addresses)).value for _ in range(1 + 2 * rank)]
        strides = tuple(size * stride for stride in numbers[rank:])
        layout = layout_of(window.dtype.numpy, tuple(numbers[:rank]), strides, window.writable)
        return host_view(layout, first, self._owners)


_running: dict[int, Calls] = {}  # by the address of the frame


def _serve(frame: int, number: int, start: int, *_: int) -> int:
    _running[frame].serve(number, start)
    return 0


_callback = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * len(PARAMETERS))(_serve)
CALLBACK = ctypes.cast(_callback, ctypes.c_void_p).value or 0
