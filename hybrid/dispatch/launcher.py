"""One compiled program bound to one set of shapes: all that is left to do on each call."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import numpy as np

from hybrid.dispatch.arguments import ArrayType, as_number
from hybrid.dispatch.placement import Visitor
from hybrid.driver.cache import Runnable
from hybrid.errors import DeviceError, ShapeError
from hybrid.frontends.signature import PADDED_FORM, Returns, Translation, results_in
from hybrid.ir.nodes import Program
from hybrid.runtime.arrays import needs_copy, overlap, plain_copy, require_writable
from hybrid.runtime.cuda.array import DeviceArray, Home, Storage, home_of
from hybrid.runtime.cuda.device import Device


class Launcher:
    """Its leaves have each array as its memory, on its device."""

    def __init__(
        self,
        translation: Translation,
        executable: Runnable,
        sizes: Sequence[int],
        device: Device | None,
        copied: Sequence[int],
    ) -> None:
        """`copied` numbers the program's inputs that it cannot read where they lie."""
        self.translation, self.executable, self.device, self.copied = translation, executable, device, copied
        self.extents = executable.extents(sizes)
        self._names = [buffer.name for buffer in translation.program.inputs]
        self._written = [translation.input_positions.index(position) for position in translation.written]
        dtypes = (output.dtype.numpy for output in translation.program.outputs)
        self.output_types = tuple(map(ArrayType, self.extents.output_shapes, dtypes))
        results = translation.function_results
        self.has_data_lengths = bool(translation.capacities) or any(result.is_trimmed for result in results)

    @property
    def current(self) -> "Launcher":
        """One whose extents never change."""
        return self

    def run(self, leaves: Sequence[Any], out: Sequence[Any] | None = None) -> Sequence[Storage]:
        """Gives the program's outputs, which are those of `out` if there is one."""
        translation = self.translation
        given = inputs = [leaves[position] for position in translation.input_positions]
        if self.device and self.has_data_lengths:
            problem = f"{translation.program.name} waits for the GPU, to hear a length that depends on data"
            self.device.refuse_capture(problem, PADDED_FORM)
        if self._written:
            self.check_writes(given)
        if self.copied:
            inputs = [plain_copy(array) if n in self.copied else array for n, array in enumerate(given)]
        outputs = self._new_outputs(given) if out is None else self._outputs_for(out, given)
        scalars = translation.constants
        if translation.scalar_positions:
            scalars = (*(as_number(leaves[at]) for at in translation.scalar_positions), *scalars)
        self.executable.run(inputs + outputs, scalars, self.extents)
        for number in self.copied:
            if number in self._written:
                given[number][...] = inputs[number]
        if out is None:
            return outputs
        for target, array in zip(out, outputs, strict=True):
            if target is not array:
                target[...] = array
        return out

    def check_writes(self, given: Sequence[Storage]) -> None:
        """Refuses the program's inputs if it could not write those that it changes."""
        for number in self._written:
            if isinstance(given[number], Visitor):
                problem = f"the kernel runs on {self.device}, but writes `{self._names[number]}`, which is on the CPU"
                raise DeviceError(problem, self.translation.program.span, "Pass a Tensor that is on that device.")
            others = [pair for other, pair in enumerate(zip(self._names, given, strict=True)) if other != number]
            require_writable(self._names[number], given[number], others, self.translation.program.span)

    def _new_outputs(self, inputs: Sequence[Any]) -> list[Storage]:
        return [make() for make in self.makers(self.home(inputs))]

    def home(self, arrays: Sequence[Any]) -> Home | None:
        """Of the results of a call on these. It is None on the CPU."""
        return home_of(arrays, self.device) if self.device else None

    def makers(self, home: Home | None) -> Sequence[Callable[[], Any]]:
        """Each gives a new array for one output."""
        if home is None:
            return [*self.extents.makers]
        return [partial(home.empty, layout) for layout in self.extents.output_layouts]

    def _outputs_for(self, targets: Sequence[Any], inputs: list[Storage]) -> list[Storage]:
        """The arrays of `out` themselves, or new ones where compiled code could not write to them directly."""
        program = self.translation.program
        found = [ArrayType.of(each) if isinstance(each, np.ndarray | DeviceArray) else each for each in targets]
        require_out(program, found, self.output_types)
        changed = [(self._names[number], inputs[number]) for number in self._written]
        for number, target in enumerate(targets):
            require_writable("out", target, [*changed, *(("out", t) for t in targets[:number])], program.span)
        makers = self.makers(self.home([*inputs, *targets]))
        return [
            target
            if target.flags.c_contiguous and not needs_copy(target) and not any(overlap(target, a) for a in inputs)
            else makers[number]()
            for number, target in enumerate(targets)
        ]


def unreadable_inputs(translation: Translation, leaves: Sequence[Any]) -> list[int]:
    pairs = enumerate(zip(translation.program.inputs, translation.input_positions, strict=True))
    return [
        number
        for number, (buffer, at) in pairs
        if needs_copy(leaves[at]) or (buffer.strides is None and not leaves[at].flags.c_contiguous)
    ]


def require_fit(program: Program, returns: Returns, complex_out: Collection[int]) -> None:
    """Refuses `out` for results that it could not stand for, whatever its shapes."""
    results = [result for result in results_in(returns) if result.kind != "argument"]
    if any(result.is_trimmed or result.kind == "list" for result in results):
        problem = f"{program.name} returns a list, or a length that depends on data, so `out` cannot hold it"
        raise ShapeError(problem, program.span, "Leave `out` out, and use what is returned.")
    for result in results:
        if result.is_complex != (result.index in complex_out):
            made, given = ("complex", "real") if result.is_complex else ("real", "complex")
            problem = f"{program.name} makes a {made} array, but its `out` is {given}"
            raise ShapeError(
                problem, program.span, "Pass one array of the result's shape and dtype for each new tensor."
            )


def require_out(program: Program, found: Sequence[Any], wanted: Sequence[ArrayType]) -> None:
    """`found` has a type for each array of `out`."""
    if not all(isinstance(each, ArrayType) for each in found) or tuple(found) != tuple(wanted):
        problem = f"`out` is {listing(found)}, but {program.name} makes {listing(wanted)}"
        raise ShapeError(problem, program.span, "Pass one array of that shape and dtype for each new tensor.")


def listing(types: Sequence[Any]) -> str:
    names = (str(each) if isinstance(each, ArrayType) else f"a {type(each).__name__}" for each in types)
    return " and ".join(names) or "nothing"
