"""A module's host control, worked out ahead for one set of sizes, as the words that `launch_program` follows."""

import copy
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, cast

import numpy as np

from hybrid.codegen.cpu.abi import WORD
from hybrid.codegen.cuda.abi import STATUS, KernelLaunch, Module
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import FLOAT32, FLOAT64, INT64, Number
from hybrid.ir.interpreter import evaluate
from hybrid.ir.traversal import variables
from hybrid.runtime.buffers import Array, address
from hybrid.runtime.cuda import launch_entry
from hybrid.runtime.cuda import launch_program as layout
from hybrid.runtime.cuda.interface import Device, Stream
from hybrid.runtime.entry import Slot, entry, packed
from hybrid.runtime.entry_program import FLOAT, INTEGER, READ_ADDRESS, SINGLE, WRITTEN_ADDRESS

_SPACING = 256  # between the starts of temporaries
_STREAM, _SCRIPT, _VALUE, _BOUND = (at // WORD for at in (layout.STREAM, layout.SCRIPT, layout.VALUE, layout.BOUND))


class Frames:
    """Where a call of one program has each of its arguments. A float is there in both widths."""

    def __init__(self, program: ir.Program) -> None:
        arrays = program.inputs + program.outputs
        self.workspace = layout.ARGUMENTS + WORD * len(arrays)
        self.places: dict[ir.Buffer | ir.Expr, int] = {}  # for each parameter that is a word of the frame
        self._slots = [Slot(layout.ARGUMENTS + WORD * at, at, READ_ADDRESS) for at in range(len(arrays))]
        self.places.update(zip(arrays, (slot.offset for slot in self._slots), strict=True))
        self.scalar_words: dict[ir.Var, int] = {}
        offset = self.workspace + WORD
        for at, var in enumerate(program.scalars, len(arrays)):
            self.scalar_words[var] = offset // WORD
            for kind, passed in ((FLOAT, FLOAT64), (SINGLE, FLOAT32)) if var.dtype.is_float else ((INTEGER, INT64),):
                self._slots.append(Slot(offset, at, kind))
                if var.dtype is passed:
                    self.places[var] = offset
                elif var.dtype is FLOAT64 or not var.dtype.is_float:
                    self.places[ir.Cast(var, passed)] = offset
                offset += WORD
        self.blank: Array = np.zeros(offset // WORD, np.int64)
        self._fill, self._in_order = entry().fill, packed(self._slots)

    def filled(self, values: tuple[Any, ...]) -> Array:
        """From the arrays' addresses and then the scalars."""
        self._fill(frame := self.blank.copy(), self._in_order, values)
        return frame

    def slots(
        self, positions: Sequence[int], reaches: Mapping[int, tuple[int, int]], written: Collection[int]
    ) -> Array:
        """For values among which the arrays' addresses and the scalars have these positions."""
        moved = (slot._replace(position=positions[slot.position]) for slot in self._slots)
        return packed(
            [
                Slot(offset, at, WRITTEN_ADDRESS if at in written else kind, *reaches.get(at, ()))
                for offset, at, kind, *_ in moved
            ]
        )

    def scalars(self, frame: Array) -> dict[str, Number]:
        reals, pairs = frame.view(np.float64), self.scalar_words.items()
        return {var.name: var.dtype.convert((reals if var.dtype.is_float else frame)[at]).item() for var, at in pairs}


class LoadedModule:
    def __init__(self, module: Module, frames: Frames, device: Device) -> None:
        self.module, self.frames, self.device = module, frames, device
        self.functions = [device.load(kernel) for kernel in module.kernels]
        parameters = [each for kernel in module.kernels for each in kernel.parameters if each not in frames.places]
        steering = [
            module.requires,
            *(kernel.blocks for kernel in module.kernels),
            *(extent for buffer in module.temporaries for extent in buffer.shape),
            *(each for each in parameters if not isinstance(each, ir.Buffer)),
        ]
        used = variables(steering) | variables(module.host)
        # The words of the scalars that a script depends on. The others pass through it.
        self.deciding = [word for var, word in frames.scalar_words.items() if var in used]

    def script(self, values: Mapping[str, Number]) -> "Script | None":
        """None where the module is not right for these sizes and scalars."""
        return Script(self, values) if evaluate(self.module.requires, values) else None


class Script:
    """The launches for some sizes and scalars. Each has every argument's place in the frame, or else its value."""

    def __init__(self, loaded: LoadedModule, values: Mapping[str, Number]) -> None:
        module, frames = loaded.module, loaded.frames
        self.module, self.frames, self.device = module, frames, loaded.device
        sources, size = {parameter: (place, 0) for parameter, place in frames.places.items()}, 0
        for buffer in (STATUS,) * module.may_fault + module.temporaries:  # so the status record starts the workspace
            sources[buffer] = frames.workspace, size
            needed = buffer.dtype.size * math.prod(evaluate(n, values) for n in buffer.shape)
            size += max(needed - 1, 0) // _SPACING * _SPACING + _SPACING
        self.workspace_bytes = size

        launches: list[KernelLaunch] = []
        self.host_fault: Exception | None = None  # what stops the program after those launches
        try:
            launches.extend(module.launches(values))
        except Exception as error:  # one of the program's own, of any built-in class
            self.host_fault = error.with_traceback(None)
        self.launches, known = len(launches), [[*map(sources.get, kernel.parameters)] for kernel in module.kernels]

        words = [0] * (layout.ALIGNED // WORD) + [*map(frames.places.__getitem__, module.aligned), frames.workspace]
        fields = {layout.ALIGNED_END: WORD * len(words)}
        for number, blocks, arguments in launches:
            kernel = module.kernels[number]
            words += loaded.functions[number], blocks, kernel.threads, kernel.dynamic_bytes, len(arguments)
            for parameter, source, value in zip(kernel.parameters, known[number], arguments, strict=True):
                words += source or (layout.ZERO, _bits(cast(Number, value), parameter))
        fields[layout.LAUNCHES_END] = WORD * len(words)
        if module.may_fault:
            words += self.device.assertion(), 1, 1, 0, 1, *sources[STATUS]
        native = launch_entry.addresses()
        fields |= {
            layout.TABLE: address(self.device.table),
            layout.IN_CONTEXT: native.in_context,
            layout.SUBMIT: native.submit,
            layout.ENQUEUE: native.enqueue,
            layout.RECORD: frames.workspace if module.may_fault else 0,
            layout.OUTCOME: layout.HOST_FAULT if self.host_fault else 0,
            layout.ASSERTION_END: WORD * len(words),
        }
        for offset, word in fields.items():
            words[offset // WORD] = word
        self._words, self._run, self._perform = np.array(words, np.int64), entry().run, native.perform
        self.address = address(self._words)

    def run(self, frame: Array, stream: Stream) -> bool:
        """The frame has any workspace. False, with nothing done, if an address is not aligned as this script needs."""
        frame[_STREAM], frame[_SCRIPT] = stream, self.address
        if (outcome := self._run(self._perform, frame)) and outcome != layout.MISALIGNED:
            # With a name, the error would be in a cycle with this frame, and keep the call's arrays alive.
            raise self._error(outcome, int(frame[_VALUE]), int(frame[_BOUND]))
        return not outcome

    def _error(self, outcome: int, value: int, bound: int) -> BaseException:
        if outcome == layout.DRIVER_FAILED:
            return self.device.failure(value)
        if outcome == layout.HOST_FAULT:
            return copy.copy(cast(Exception, self.host_fault))
        return cast(Exception, self.module.error([outcome - layout.HOST_FAULT, value, bound]))


def _bits(number: Number, parameter: ir.Buffer | ir.Expr) -> int:
    """A float32 has the first half of its word."""
    if parameter.dtype is INT64:
        return int(number)
    return int.from_bytes(parameter.dtype.convert(number).tobytes(), "little", signed=True)
