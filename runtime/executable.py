"""Runs a compiled program on NumPy arrays."""

import math
import struct
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from hybrid.analysis.ranges import LARGEST_TENSOR
from hybrid.codegen.cpu.abi import CALL_FAILED, WORD, Header
from hybrid.errors import HybridError, ShapeError
from hybrid.ir.dtypes import INT64, Number
from hybrid.ir.interpreter import evaluate, fault_error
from hybrid.ir.nodes import Program
from hybrid.ir.traversal import allocated
from hybrid.runtime import buffers, external, native, profiling, threads
from hybrid.runtime.buffers import Array, address
from hybrid.runtime.builds import Build
from hybrid.runtime.entry import Slot, entry, packed
from hybrid.runtime.entry_program import FLOAT, INTEGER, READ_ARRAY, WRITTEN_ARRAY

# As plain integers, which index an array faster.
_SHARED, _SCRATCH, _LAUNCH, _POOL = map(int, (Header.SHARED, Header.SCRATCH, Header.LAUNCH, Header.POOL))


@dataclass(frozen=True)
class Extents:
    """What follows from the values of a program's sizes."""

    sizes: tuple[int, ...]
    output_shapes: tuple[tuple[int, ...], ...]
    shared_bytes: int
    scratch_bytes: int
    frame: Array = field(compare=False)  # the words that every call shares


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
        self._slots = self.slots(range(len(self._kinds)), {}, ())

    def extents(self, sizes: Sequence[int] = (), scalars: Mapping[str, Number] | None = None) -> Extents:
        """`scalars` are needed only where one of them decides the shape of a temporary."""
        values = dict(scalars or {}) | {var.name: n for (var, _), n in zip(self.program.sizes, sizes, strict=True)}
        shapes, module = checked_shapes(self.program, values), self.build.module
        shared, scratch = evaluate(module.shared_bytes, values), evaluate(module.scratch_bytes, values)
        words = [*[0] * len(Header), *self._tasks, *[0] * len(self._kinds), *sizes, *[0] * module.capture_words]
        words[Header.SCRATCH_STEP], words[Header.CALLBACK] = scratch, external.CALLBACK
        return Extents(tuple(sizes), shapes, shared, scratch, np.array(words, np.int64))

    def slots(
        self, positions: Sequence[int], reaches: Mapping[int, tuple[int, int]], written: Collection[int]
    ) -> Array:
        """For `Entry.fill`, given the positions of the inputs, outputs and scalars among its values.

        The arrays at the `written` positions are checked against the others, each as far as it `reaches`.
        """
        first = len(Header) + len(self._tasks)
        return packed(
            [
                Slot(WORD * word, at, WRITTEN_ARRAY if at in written else kind, *reaches.get(at, ()))
                for word, (at, kind) in enumerate(zip(positions, self._kinds, strict=True), first)
            ]
        )

    def new_outputs(self, extents: Extents) -> list[Array]:
        return list(map(buffers.empty, extents.output_shapes, self._dtypes))

    def run(self, arrays: Sequence[Array], scalars: Sequence[Number], extents: Extents) -> None:
        """`arrays` are the inputs and then the outputs, with the dtypes, shapes and strides that were compiled for."""
        frame = extents.frame.copy()
        self.entry.fill(frame, self._slots, (*arrays, *scalars))
        self.run_frame(frame, extents, arrays)

    def run_frame(self, frame: Array, extents: Extents, owners: object) -> None:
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
            with external.Calls(address(frame), self._calls, owners=(owners, workspace)):
                fault = self.entry.run(self._main, frame)
            if fault == CALL_FAILED:  # the callback failed before it could catch anything, as at the recursion limit
                raise HybridError(f"{self.program.name} was interrupted while it called a Python function")
        else:
            fault = self.entry.run(self._main, frame)
        if began:
            profiling.record(profiling.Launch(self.program.name, "cpu", time.perf_counter() - began))
        if fault:
            kind, span = self.build.module.faults[fault - 1]
            raise fault_error(kind, span, int(frame[Header.FAULT_VALUE]), int(frame[Header.FAULT_BOUND]))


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
