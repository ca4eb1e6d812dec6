"""An operation with only one program, for calls that must agree on more than their arguments' shapes can show."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from hybrid.dispatch.launcher import Launcher
from hybrid.dispatch.operation import Derived, Operation, Specialisation
from hybrid.dispatch.shapes import Described
from hybrid.frontends.signature import Translation, map_buffers, size_sources
from hybrid.ir import nodes as ir
from hybrid.ir.interpreter import evaluate
from hybrid.runtime import native


class Pinned(Operation):
    """Whatever is derived from it comes from that program, which a history of other shapes cannot change.

    So a backward pass reads residuals as its forward pass laid them out. The caller sees that the program suits a call.
    """

    _program: Derived

    @classmethod
    def to(cls, operation: Operation, translation: Derived) -> Pinned:
        pinned = cls(operation.settings, operation.treedef)
        pinned._program = translation.whole or translation
        return pinned

    def _translate(self, described: Described) -> Translation:
        return super()._translate(described) if self.origin else self._program

    @cached_property
    def _only(self) -> Specialisation:
        with native.COMPILER_LOCK:
            return Specialisation(self._translate(()))

    def translation_for(self, leaves: Sequence[Any]) -> Translation:
        return self._only.translation

    def _specialise(self, described: Described) -> Specialisation:
        return self._only

    @cached_property
    def _dense(self) -> Specialisation:
        whole = self._only.whole
        return Specialisation(replace(whole, program=map_buffers(whole.program, lambda b: replace(b, strides=None))))

    def _new_launcher(self, leaves: Sequence[Any]) -> Launcher:
        """An argument may have been copied since the program was chosen, and so have other strides."""
        if (sizes := _sizes(self._only.whole, leaves)) is not None:
            return self._launcher_of(self._only, sizes, leaves)
        return self._launcher_of(self._dense, _sizes(self._dense.whole, leaves) or (), leaves)


def _sizes(translation: Translation, leaves: Sequence[Any]) -> list[int] | None:
    """None unless the arrays have the strides of the program's inputs."""
    numbers: dict[ir.Buffer, tuple[int, ...]] = {}
    is_readable = True
    for buffer, at in zip(translation.program.inputs, translation.input_positions, strict=True):
        if (array := leaves[at]) is not None:
            steps = array.strides if buffer.strides else ()
            is_readable &= not any(step % array.itemsize for step in steps)
            both = replace(buffer, shape=buffer.shape + (buffer.strides or ()))
            numbers[both] = (*array.shape, *(step // array.itemsize for step in steps))
    values = {var.name: ir.SMALLEST_SIZE for var, _ in translation.program.sizes}
    for size, buffer, axis, slope, rest in size_sources([*numbers], set()):
        values[size.name] = (numbers[buffer][axis] - evaluate(rest, values)) // evaluate(slope, values)
    for buffer, found in numbers.items():
        rank = len(buffer.strides or ())
        steps = zip(buffer.shape[rank:], found[rank:], found[:rank], strict=False)
        is_readable &= all(extent < 2 or evaluate(step, values) == given for step, given, extent in steps)
    return [*values.values()][: len(values) - translation.capacities] if is_readable else None
