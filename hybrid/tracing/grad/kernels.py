"""The forward and backward passes of one kernel call, each as a kernel.

A call's arrays are counted from 0, in the order of the function's parameters, with tuples flattened.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import ClassVar

from hybrid.dispatch.derived import Derivation, Derived, DerivedKernel, each_argument
from hybrid.dispatch.kernel import Kernel
from hybrid.dispatch.shapes import Arguments
from hybrid.errors import CompileError, ShapeError
from hybrid.frontends.signature import (
    Argument,
    NeedsValue,
    Result,
    ScalarArgument,
    TensorArgument,
    Translation,
    grouped_like,
)
from hybrid.ir import build
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import Names, redirect, substitute, written
from hybrid.transforms.autodiff.backward import backward


def pure_form(kernel: Kernel, numbers: Iterable[int] = (), written: Iterable[int] | None = None) -> DerivedKernel:
    """Takes the same arguments, and writes none. Gives a tuple: the new arrays, then each written argument's new value.

    The arrays in `numbers` have rank 0, and a hybrid function sees each as a Python number. Which arguments are
    written can depend on what is known while compiling, so a backward pass needs `written` to say which they were.
    """
    if isinstance(kernel, DerivedKernel):
        return kernel
    return DerivedKernel.of(kernel, Pure(tuple(numbers), None if written is None else tuple(written)))


def backward_of(kernel: Kernel, wanted: Iterable[int], seeded: Iterable[int], reuse: bool = True) -> DerivedKernel:
    """Called as `(*args, results, cotangents, **kwargs)`, it gives a tuple of the gradients of the `wanted` arrays.

    `results` is what `pure_form(kernel)` gave, and `cotangents` has an array for each result whose number is in
    `seeded`. Without `reuse` it recomputes what it needs of the results, and is given () for them.
    """
    return DerivedKernel.of(pure_form(kernel), Backward(tuple(wanted), tuple(seeded), reuse))


@dataclass(frozen=True)
class Pure(Derivation):
    numbers: tuple[int, ...]
    written: tuple[int, ...] | None

    def translated(self, translate: Callable[[Arguments], Translation], described: Arguments) -> Translation:
        positions = self._positions(described)

        def seen(argument: Argument) -> Argument:
            if isinstance(argument, TensorArgument) and argument.position in positions:
                return ScalarArgument(argument.position, argument.dtype, weak=True)
            return grouped_like(argument, map(seen, argument)) if isinstance(argument, tuple) else argument

        try:
            return translate({name: seen(argument) for name, argument in described.items()})
        except NeedsValue as need:
            if need.positions.isdisjoint(positions):
                raise
        problem = "a number that decides a kernel's shapes or structure has no gradient, and cannot be traced"
        remedy = "Leave it out of the arguments that are differentiated or traced, as `lambda x: f(x, 0.5)` does."
        raise CompileError(problem, remedy=remedy)

    def derive(self, derived: Derived, described: Arguments) -> Derived:
        return _without_writes(_loading(derived, self._positions(described)), self.written)

    def _positions(self, described: Arguments) -> set[int]:
        arrays = [each for each in each_argument(tuple(described.values())) if isinstance(each, TensorArgument)]
        return {arrays[number].position for number in self.numbers}


def _loading(derived: Derived, positions: set[int]) -> Derived:
    """Takes the scalars at these positions from arrays of rank 0."""
    if not positions:
        return derived
    program, scalars = derived.program, dict(zip(derived.scalar_positions, derived.program.scalars, strict=True))
    loaded = {at: scalars.pop(at) for at in positions}
    inputs = dict(zip(derived.input_positions, program.inputs, strict=True))
    inputs |= {at: ir.Buffer(var.name, var.dtype) for at, var in loaded.items()}
    body = substitute(program.body, {var: ir.Load(inputs[at]) for at, var in loaded.items()})
    order = tuple(sorted(inputs))
    program = replace(program, inputs=tuple(inputs[at] for at in order), scalars=(*scalars.values(),), body=body)
    return replace(derived, program=program, input_positions=order, scalar_positions=(*scalars,))


def _without_writes(derived: Derived, given_back: tuple[int, ...] | None) -> Derived:
    program, names = derived.program, Names(derived.program)
    changed, body = written(program.body), program.body
    copies: dict[int, ir.Buffer] = {}
    for number, buffer in enumerate(program.inputs):
        is_output = buffer in changed if given_back is None else number in given_back
        if is_output or buffer in changed:
            copy = ir.Buffer(names.fresh(f"{buffer.name}_after"), buffer.dtype, buffer.shape)
            at = build.counters_for(copy, names)
            start = build.nest(at, copy.shape, [ir.Store(copy, at, ir.Load(buffer, at))], program.span)
            body = (*start, *redirect(body, buffer, copy, tuple))
            if is_output:
                copies[derived.input_positions[number]] = copy
            else:
                body = (ir.Allocate(copy), *body)
    program = replace(program, outputs=(*program.outputs, *copies.values()), body=body)
    return replace(derived, program=program, written_positions=(*copies,), function_returns=derived.returns)


@dataclass(frozen=True)
class Backward(Derivation):
    wanted: tuple[int, ...]
    seeded: tuple[int, ...]
    reuse: bool

    extra_parameters: ClassVar[int] = 2

    def derive(self, derived: Derived, described: Arguments) -> Derived:
        forward = derived.program
        wanted, seeded = _floats(forward, forward.inputs, self.wanted), _floats(forward, forward.outputs, self.seeded)
        made = backward(forward, wanted, seeded, self.reuse)
        # Every result gets an input, used or not, so that the arrays are counted alike whatever was reused.
        names, given = Names(made.program), made.program.inputs
        reused = dict(zip(made.reused, given[len(forward.inputs) :], strict=False))
        results = [reused.get(each) or replace(each, name=names.fresh(each.name)) for each in forward.outputs]
        extras = (*(results if self.reuse else ()), *given[len(given) - len(seeded) :])
        end = derived.next_position + len(extras)
        return replace(
            derived,
            program=replace(made.program, inputs=(*given[: len(forward.inputs)], *extras)),
            input_positions=(*derived.input_positions, *range(derived.next_position, end)),
            next_position=end,
            written_positions=(),
            function_returns=tuple(Result("output", number) for number in range(len(wanted))),
        )


def _floats(program: ir.Program, buffers: tuple[ir.Buffer, ...], numbers: tuple[int, ...]) -> list[ir.Buffer]:
    if not all(number < len(buffers) and buffers[number].dtype.is_float for number in numbers):
        problem = f"the arrays {numbers} of {program.name} are not all there, or not all floats"
        raise ShapeError(problem, program.span, "Only float arrays have gradients and cotangents.")
    return [buffers[number] for number in numbers]
