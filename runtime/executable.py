"""Runs a compiled program on NumPy arrays."""

import math
import struct
import time
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from hybrid.analysis.ranges import LARGEST_TENSOR
from hybrid.codegen.cpu.abi import CALL_FAILED, Header
from hybrid.errors import HybridError, ShapeError
from hybrid.ir.dtypes import INT64, Number
from hybrid.ir.interpreter import evaluate, fault_error
from hybrid.ir.nodes import Program
from hybrid.ir.traversal import allocated
from hybrid.runtime import buffers, external, native, profiling, threads
from hybrid.runtime.buffers import Array, address
from hybrid.runtime.builds import Build


@dataclass(frozen=True)
class Extents:
    """What follows from the values of a program's sizes."""

    sizes: tuple[int, ...]
    output_shapes: tuple[tuple[int, ...], ...]
    shared_bytes: int
    scratch_bytes: int


class Executable:
    def __init__(self, build: Build) -> None:
        self.build, self.program = build, build.scheduled
        self._library = native.Library(build.code, len(build.module.functions))
        self.addresses = self._library.addresses  # of the main function, and then of the tasks
        self._main, self._tasks = self._library.entry(0), self.addresses[1:]
        self._calls = build.module.calls
        self._captures = [0] * build.module.capture_words
        self._dtypes = [output.dtype.numpy for output in self.program.outputs]

    def extents(self, sizes: Sequence[int] = (), scalars: Mapping[str, Number] | None = None) -> Extents:
        """`scalars` are needed only where one of them decides the shape of a temporary."""
        values = dict(scalars or {}) | {var.name: n for (var, _), n in zip(self.program.sizes, sizes, strict=True)}
        shapes, module = checked_shapes(self.program, values), self.build.module
        return Extents(
            tuple(sizes), shapes, evaluate(module.shared_bytes, values), evaluate(module.scratch_bytes, values)
        )

    def new_outputs(self, extents: Extents) -> list[Array]:
        return list(map(buffers.empty, extents.output_shapes, self._dtypes))

    def run(self, arrays: Sequence[Array], scalars: Sequence[Number], extents: Extents) -> None:
        """`arrays` are the inputs and then the outputs, with the dtypes, shapes and strides that were compiled for."""
        team, launch, pool_address, memory, workspace = 1, 0, 0, 0, None
        if self._tasks:
            pool = threads.pool()
            team, launch, pool_address = pool.threads, pool.launch, pool.address
        if size := extents.shared_bytes + team * extents.scratch_bytes:
            workspace = buffers.Lease(size)
            memory = workspace.address
        words = [0, 0, memory, memory + extents.shared_bytes, extents.scratch_bytes, launch, pool_address]
        words += external.CALLBACK, *self._tasks
        words += map(address, arrays)
        if scalars:
            words += map(as_word, scalars)
        frame = array("q", [*words, *extents.sizes, *self._captures])
        start = frame.buffer_info()[0]
        began = time.perf_counter() if profiling.ACTIVE else 0.0
        if self._calls:
            with external.Calls(start, self._calls, owners=(*arrays, workspace)):
                fault = self._main(start, start, 0, 0, 0)
            if fault == CALL_FAILED:  # the callback failed before it could catch anything, as at the recursion limit
                raise HybridError(f"{self.program.name} was interrupted while it called a Python function")
        else:
            fault = self._main(start, start, 0, 0, 0)
        if began:
            profiling.record(profiling.Launch(self.program.name, "cpu", time.perf_counter() - began))
        if fault:
            kind, span = self.build.module.faults[fault - 1]
            raise fault_error(kind, span, frame[Header.FAULT_VALUE], frame[Header.FAULT_BOUND])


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
