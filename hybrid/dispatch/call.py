"""One compiled variant bound to one set of shapes: all that is left to do on each call."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hybrid.dispatch import arguments
from hybrid.dispatch.placement import Visitor, Wrap, destination
from hybrid.driver.loading import Runnable
from hybrid.errors import DeviceError, ShapeError
from hybrid.frontends.signature import Result, Translation
from hybrid.ir.dtypes import Number
from hybrid.ir.traversal import written
from hybrid.runtime.arrays import needs_copy, overlap, plain_copy, require_writable
from hybrid.runtime.cuda.array import DeviceArray, Storage, empty_on, first_device
from hybrid.runtime.foreign import Library

_STORAGES = (np.ndarray, DeviceArray)


class BoundCall:
    def __init__(self, translation: Translation, executable: Runnable, extents: Any, leaves: Sequence[Any]) -> None:
        self.translation, self.executable, self.extents = translation, executable, extents
        self.is_current, self.device = translation.is_current, first_device(leaves)
        program = translation.program
        changed = written(program.body)
        self._names = [buffer.name for buffer in program.inputs]
        self._written = [number for number, buffer in enumerate(program.inputs) if buffer in changed]
        self.written_positions = [translation.input_positions[number] for number in self._written]
        self._copied = [
            number
            for number, (buffer, at) in enumerate(zip(program.inputs, translation.input_positions, strict=True))
            if needs_copy(leaves[at]) or (buffer.strides is None and not leaves[at].flags.c_contiguous)
        ]
        self.copies_inputs = bool(self._copied)
        results = translation.returns if isinstance(translation.returns, tuple) else (translation.returns,)
        self.returns_argument = any(result and result.kind == "argument" for result in results)

    def run(self, leaves: Sequence[Any], out: Any = None, wrap: Wrap | None = None, passed: Sequence[Any] = ()) -> Any:
        """`passed` has the leaves as the caller gave them, so that one that is returned can be itself."""
        translation, executable = self.translation, self.executable
        given = [leaves[position] for position in translation.input_positions]
        inputs = given
        if self._written:
            self.check_writes(given)
        if self._copied:
            inputs = [plain_copy(array) if n in self._copied else array for n, array in enumerate(given)]
        if out is not None:
            targets = [destination(leaf, self.device) for leaf in arguments.leaves_of([out])]
            outputs = self._outputs_for(targets, given)
        elif self.device and isinstance(wrap, Library):
            outputs = [wrap.empty(layout, self.device) for layout in self.extents.output_layouts]
        else:
            outputs = executable.new_outputs(self.extents)
        scalars: Sequence[Number] = translation.constants
        if translation.scalar_positions:
            scalars = [*(_number(leaves[at]) for at in translation.scalar_positions), *scalars]
        executable.run(inputs + outputs, scalars, self.extents)
        for number in self._copied:
            if number in self._written:
                given[number][...] = inputs[number]
        if out is not None:
            for target, array in zip(targets, outputs, strict=True):
                if target is not array:
                    target[...] = array
            outputs = list(out) if isinstance(out, tuple | list) else [out]

        def value(result: Result) -> Any:
            if passed and result.kind == "argument" and not isinstance(passed[result.index], _STORAGES):
                return passed[result.index]
            array: Any = leaves[result.index] if result.kind == "argument" else outputs[result.index]
            if wrap and isinstance(array, _STORAGES):
                return wrap(array)
            return array[()] if result.kind == "scalar" and out is None and not self.device else array

        returns = translation.returns
        return tuple(map(value, returns)) if isinstance(returns, tuple) else returns and value(returns)

    def check_writes(self, given: Sequence[Storage]) -> None:
        """Refuses the program's inputs if it could not write those that it changes."""
        for number in self._written:
            if isinstance(given[number], Visitor):
                problem = f"the kernel runs on {self.device}, but writes `{self._names[number]}`, which is on the CPU"
                raise DeviceError(problem, self.translation.program.span, "Pass a Tensor that is on that device.")
            others = [pair for other, pair in enumerate(zip(self._names, given, strict=True)) if other != number]
            require_writable(self._names[number], given[number], others, self.translation.program.span)

    def _outputs_for(self, targets: list[Any], inputs: list[Storage]) -> list[Storage]:
        """The arrays of `out` themselves, or new ones where compiled code could not write to them directly."""
        program = self.translation.program
        wanted = [
            (shape, buffer.dtype.numpy)
            for shape, buffer in zip(self.extents.output_shapes, program.outputs, strict=True)
        ]
        found = [
            (t.shape, t.dtype.newbyteorder("=")) if isinstance(t, _STORAGES) else type(t).__name__ for t in targets
        ]
        if found != wanted:
            problem = f"`out` is {_listing(found)}, but {program.name} makes {_listing(wanted)}"
            raise ShapeError(problem, program.span, "Pass one array of that shape and dtype for each new tensor.")
        changed = [(self._names[number], inputs[number]) for number in self._written]
        for number, target in enumerate(targets):
            require_writable("out", target, [*changed, *(("out", t) for t in targets[:number])], program.span)
        return [
            target
            if target.flags.c_contiguous and not needs_copy(target) and not any(overlap(target, a) for a in inputs)
            else empty_on(self.device, *kind)
            for target, kind in zip(targets, wanted, strict=True)
        ]


def _number(scalar: Any) -> Any:
    return scalar.item() if isinstance(scalar, np.generic) else scalar


def _listing(kinds: Sequence[Any]) -> str:
    return " and ".join(f"a {kind}" if isinstance(kind, str) else f"{kind[1]} {kind[0]}" for kind in kinds) or "nothing"
