"""Runs a compiled program on NumPy arrays, with the callback through which it reaches registered Python functions."""

import ctypes
import math
import struct
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import numpy as np

from hybrid.analysis.ranges import LARGEST_TENSOR
from hybrid.codegen.cpu.abi import CALL_FAILED, PARAMETERS, WORD, Header
from hybrid.errors import HybridError, ShapeError
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import INT64, Number
from hybrid.ir.interpreter import call_function, evaluate, fault_error
from hybrid.ir.nodes import Program
from hybrid.ir.traversal import allocated
from hybrid.runtime import buffers, native, profiling, threads
from hybrid.runtime.buffers import Array, address
from hybrid.runtime.builds import Build
from hybrid.runtime.cuda.array import host_view, layout_of
from hybrid.runtime.entry import Slot, entry, packed
from hybrid.runtime.entry_program import FLOAT, INTEGER, IS_WRITTEN, READ_ADDRESS, READ_ARRAY

# As plain integers, which index an array faster.
_SHARED, _SCRATCH, _LAUNCH, _POOL = map(int, (Header.SHARED, Header.SCRATCH, Header.LAUNCH, Header.POOL))
FUNCTIONS: dict[str, Callable[..., Any]] = {}


@dataclass(frozen=True)
class Extents:
    """What follows from the values of a program's sizes."""

    sizes: tuple[int, ...]
    output_shapes: tuple[tuple[int, ...], ...]
    shared_bytes: int
    scratch_bytes: int
    frame: Array = field(compare=False)  # the words that every call shares
    makers: tuple[Callable[[], Array], ...] = field(compare=False)  # each gives a new array for one output


class Executable:
    def __init__(self, build: Build) -> None:
        self.build, self.program = build, build.scheduled
        self._library = native.Library(build.code, len(build.module.functions))
        self.addresses = self._library.addresses  # of the main function, and then of the tasks
        self._main, *self._tasks = self.addresses
        self._calls, self.entry = build.module.calls, entry()
        self._dtypes = [output.dtype.numpy for output in self.program.outputs]
        self._kinds = [READ_ARRAY] * (len(self.program.inputs) + len(self.program.outputs))
        self._kinds += [FLOAT if scalar.dtype.is_float else INTEGER for scalar in self.program.scalars]
        self._slots = self._packed(range(len(self._kinds)), {}, (), ())

    def extents(self, sizes: Sequence[int] = (), scalars: Mapping[str, Number] | None = None) -> Extents:
        """`scalars` are needed only where one of them decides the shape of a temporary."""
        values = dict(scalars or {}) | {var.name: n for (var, _), n in zip(self.program.sizes, sizes, strict=True)}
        shapes, module = checked_shapes(self.program, values), self.build.module
        shared, scratch = evaluate(module.shared_bytes, values), evaluate(module.scratch_bytes, values)
        words = [*[0] * len(Header), *self._tasks, *[0] * len(self._kinds), *sizes, *[0] * module.capture_words]
        words[Header.SCRATCH_STEP], words[Header.CALLBACK] = scratch, CALLBACK
        makers = tuple(map(buffers.maker, shapes, self._dtypes))
        return Extents(tuple(sizes), shapes, shared, scratch, np.array(words, np.int64), makers)

    def bound(
        self,
        extents: Extents,
        positions: Sequence[int],
        reaches: Mapping[int, tuple[int, int]],
        written: Collection[int],
        addresses: Collection[int],
    ) -> Callable[[tuple[Any, ...]], bool]:
        """A quicker `run`, of values among which the inputs, outputs and scalars have these positions.

        It runs nothing, and gives False, if a `written` array may meet another, each as far as it `reaches`.
        The arrays at the positions in `addresses` are given as integers.
        """
        slots, new_frame = self._packed(positions, reaches, written, addresses), extents.frame.copy
        fill, run, main = self.entry.fill, self.entry.run, self._main
        is_bare = not (self._tasks or self._calls or extents.shared_bytes or extents.scratch_bytes)

        idle: list[Array] = []  # a frame serves one call at a time

        def launch(values: tuple[Any, ...]) -> bool:
            try:
                frame = idle.pop() if idle else new_frame()
            except IndexError:  # another thread has taken it
                frame = new_frame()
            if not fill(frame, slots, values):
                return False
            if not is_bare or profiling.ACTIVE:
                self._run_frame(frame, extents, values)
            elif fault := run(main, frame):
                raise self._error(fault, frame)
            else:
                idle.append(frame)
            return True

        return launch

    def _packed(
        self,
        positions: Sequence[int],
        reaches: Mapping[int, tuple[int, int]],
        written: Collection[int],
        addresses: Collection[int],
    ) -> Array:
        kinds = dict.fromkeys(addresses, READ_ADDRESS)
        kinds |= {at: kinds.get(at, READ_ARRAY) | IS_WRITTEN for at in written}
        words = enumerate(zip(positions, self._kinds, strict=True), len(Header) + len(self._tasks))
        return packed([Slot(WORD * word, at, kinds.get(at, kind), *reaches.get(at, ())) for word, (at, kind) in words])

    def new_outputs(self, extents: Extents) -> list[Array]:
        return [make() for make in extents.makers]

    def run(self, arrays: Sequence[Array], scalars: Sequence[Number], extents: Extents) -> None:
        """`arrays` are the inputs and then the outputs, with the dtypes, shapes and strides that were compiled for."""
        frame = extents.frame.copy()
        self.entry.fill(frame, self._slots, (*arrays, *scalars))
        self._run_frame(frame, extents, arrays)

    def _run_frame(self, frame: Array, extents: Extents, owners: object) -> None:
        """`frame` is a copy of the extents' own, filled with the arguments. `owners` holds their memory."""
        team, workspace = 1, None
        if self._tasks:
            pool = threads.pool()
            team, frame[_LAUNCH], frame[_POOL] = pool.threads, pool.launch, pool.address
        if size := extents.shared_bytes + team * extents.scratch_bytes:
            workspace, memory = buffers.block(size)
            frame[_SHARED], frame[_SCRATCH] = memory, memory + extents.shared_bytes
        began = time.perf_counter() if profiling.ACTIVE else 0.0
        if self._calls:
            with Calls(address(frame), self._calls, owners=(owners, workspace)):
                fault = self.entry.run(self._main, frame)
            if fault == CALL_FAILED:  # the callback failed before it could catch anything, as at the recursion limit
                raise HybridError(f"{self.program.name} was interrupted while it called a Python function")
        else:
            fault = self.entry.run(self._main, frame)
        if began:
            profiling.record(profiling.Launch(self.program.name, "cpu", time.perf_counter() - began))
        if fault:
            raise self._error(fault, frame)

    def _error(self, fault: int, frame: Array) -> BaseException:
        kind, span = self.build.module.faults[fault - 1]
        return fault_error(kind, span, int(frame[Header.FAULT_VALUE]), int(frame[Header.FAULT_BOUND]))


def checked_shapes(program: Program, values: Mapping[str, Number]) -> tuple[tuple[int, ...], ...]:
    """The outputs' shapes, once every buffer is known to have a possible one."""
    for buffer in (*program.outputs, *allocated(program.body)) if values else ():
        shape = [evaluate(extent, values) for extent in buffer.shape]
        if min(shape, default=0) < 0 or math.prod(max(n, 1) for n in shape) * buffer.dtype.size > LARGEST_TENSOR:
            raise ShapeError(f"`{buffer.name}` cannot have the shape {tuple(shape)}")
    return tuple(tuple(evaluate(extent, values) for extent in output.shape) for output in program.outputs)


def as_word(number: Number) -> int:
    if isinstance(number, float):
        return int(struct.unpack("q", struct.pack("d", number))[0])
    return number if number < 2**63 else int(INT64.convert(number))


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
