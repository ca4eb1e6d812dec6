"""The steps from one operation to another: its pure form, its backward pass, a batch of it, and narrower results.

Where a call's arrays are numbered, they count from 0 in the order of its leaves.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from hybrid.dispatch.operation import Derivation, Derived, Operation
from hybrid.dispatch.pinned import Pinned
from hybrid.dispatch.shapes import Described
from hybrid.driver.cache import remembered
from hybrid.errors import CompileError, ShapeError, Span
from hybrid.frontends.signature import Leaf, NeedsValue, Result, ScalarArgument, TensorArgument, Translation
from hybrid.ir import build
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import BOOL, DType
from hybrid.ir.rebuilding import Names, redirect, substitute, transform
from hybrid.ir.traversal import Access, written


def pure_form(
    operation: Operation, numbers: tuple[int, ...], translate: Callable[[Operation], Translation]
) -> tuple[Operation, Operation, Derived]:
    """The operation's pure form, the same with its written arguments fixed, and their translation.

    The arrays at the positions in `numbers` stand for Python's, if the function allows.
    """
    numbers = () if operation.origin or operation.is_traced else numbers
    try:
        translation = translate(form := operation.then(Pure, numbers))
    except CompileError as error:
        if not numbers or error.span is None:  # without a line, it says that a number's value is needed
            raise
        translation = translate(form := operation.then(Pure, numbers := ()))
    assert isinstance(translation, Derived)
    return form, operation.then(Pure, numbers, translation.updated), translation


@dataclass(frozen=True)
class Pure(Derivation):
    """Takes the same leaves, and writes none. Gives the new arrays, and then each written argument's new value.

    Which arguments are written can depend on what is known while compiling, so a backward pass needs them fixed.
    """

    numbers: tuple[int, ...] = ()  # the positions of the arrays of rank 0 that the function sees as Python numbers
    updated: tuple[int, ...] | None = None

    def translated(self, translate: Callable[[Described], Translation], described: Described) -> Translation:
        def seen(leaf: Leaf) -> Leaf:
            is_number = isinstance(leaf, TensorArgument) and leaf.position in self.numbers
            return ScalarArgument(leaf.position, leaf.dtype, weak=True) if is_number else leaf  # type: ignore[union-attr]

        try:
            return translate(tuple(map(seen, described)))
        except NeedsValue as need:
            if need.positions.isdisjoint(self.numbers):
                raise
        problem = "a number that decides a kernel's shapes or structure has no gradient, and cannot be traced"
        remedy = "Leave it out of the arguments that are differentiated or traced, as `lambda x: f(x, 0.5)` does."
        raise CompileError(problem, remedy=remedy)

    def derive(self, derived: Derived) -> Derived:
        return _without_writes(_loading(derived, self.numbers), self.updated)


def _loading(derived: Derived, positions: Collection[int]) -> Derived:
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
    for position, buffer in zip(derived.input_positions, program.inputs, strict=True):
        is_output = buffer in changed if given_back is None else position in given_back
        if is_output or buffer in changed:
            copy = ir.Buffer(names.fresh(f"{buffer.name}_after"), buffer.dtype, buffer.shape)
            at = build.loop_vars_for(copy, names)
            start = build.nest(at, copy.shape, [ir.Store(copy, at, ir.Load(buffer, at))], program.span)
            body = (*start, *redirect(body, buffer, copy, tuple))
            if is_output:
                copies[position] = copy
            else:
                body = (ir.Allocate(copy), *body)
    program = replace(program, outputs=(*program.outputs, *copies.values()), body=body)
    return replace(derived, program=program, updated=(*copies,), function_returns=derived.returns)


def with_residuals(operation: Operation, translation: Derived, wanted: tuple[int, ...]) -> Operation | None:
    """For the calls of a pure form that run this translation: the same with residuals, if any are worth keeping."""
    if wanted not in (known := translation.keeping):
        kept = Pinned.to(operation, translation).then(Keeping, wanted)
        known[wanted] = kept if kept.translation_for(()).program.outputs != translation.program.outputs else None
    return known[wanted]


@dataclass(frozen=True)
class Keeping(Derivation):
    """Of a pure form. After its results, it gives the residuals that the gradients of the `wanted` arrays need."""

    wanted: tuple[int, ...]

    def derive(self, derived: Derived) -> Derived:
        forward = derived.program
        try:
            program = remembered("autodiff.backward.keeping", forward, _floats(forward, forward.inputs, self.wanted))
        except CompileError:  # it has no gradient, which matters only if one is asked for
            return derived
        return replace(derived, program=program, residuals=len(program.outputs) - len(forward.outputs))


@dataclass(frozen=True)
class Backward(Derivation):
    """Of a pure form. Gives the gradients of the `wanted` arrays.

    It takes that form's leaves, its results if `reuse`, and a cotangent for each result whose number is in `seeded`.
    Without `reuse` it recomputes what it needs of the results. Residuals count as results.
    """

    wanted: tuple[int, ...]
    seeded: tuple[int, ...]
    reuse: bool = True

    def derive(self, derived: Derived) -> Derived:
        forward = derived.program
        wanted, seeded = _floats(forward, forward.inputs, self.wanted), _floats(forward, forward.outputs, self.seeded)
        made = remembered("autodiff.backward.backward", forward, wanted, seeded, self.reuse, derived.residuals)
        backward = made.program
        # A capacity that a cotangent's shape shows is the one that sufficed for the forward pass.
        if not set(derived.capacity_vars) <= {extent for output in seeded for extent in output.shape}:
            backward = remembered("autodiff.room.with_room_checked", backward, forward)
        # Every result gets an input, used or not, so that the arrays are counted alike whatever was reused.
        names, given = Names(backward), backward.inputs
        reused = dict(zip(made.reused, given[len(forward.inputs) :], strict=False))
        results = [reused.get(each) or replace(each, name=names.fresh(each.name)) for each in forward.outputs]
        extras = (*(results if self.reuse else ()), *given[len(given) - len(seeded) :])
        end = derived.leaf_count + len(extras)
        return replace(
            derived,
            program=replace(backward, inputs=(*given[: len(forward.inputs)], *extras)),
            input_positions=(*derived.input_positions, *range(derived.leaf_count, end)),
            leaf_count=end,
            updated=(),
            residuals=0,
            function_returns=tuple(Result("output", number) for number in range(len(wanted))),
        )


def _floats(program: ir.Program, buffers: tuple[ir.Buffer, ...], numbers: tuple[int, ...]) -> list[ir.Buffer]:
    if not all(number < len(buffers) and buffers[number].dtype.is_float for number in numbers):
        problem = f"the arrays {numbers} of {program.name} are not all there, or not all floats"
        raise ShapeError(problem, program.span, "Only float arrays have gradients and cotangents.")
    return [buffers[number] for number in numbers]


@dataclass(frozen=True)
class Batched(Derivation):
    """One more loop around the whole program. It counts along a new first axis of each result and mapped array.

    The mapped arrays are dense.
    """

    size: int
    mapped: tuple[bool, ...]  # for each of the call's arrays

    def translated(self, translate: Callable[[Described], Translation], described: Described) -> Translation:
        mapped = iter(self.mapped)

        def one(leaf: Leaf) -> Leaf:
            if isinstance(leaf, TensorArgument) and next(mapped):
                return replace(leaf, shape=leaf.shape[1:], strides=None)
            return leaf

        return translate(tuple(map(one, described)))

    def derive(self, derived: Derived) -> Derived:
        program, size = derived.program, ir.Const(self.size)
        counter = ir.Var(Names(program).fresh("batch"))
        mapped = [buffer for buffer, is_mapped in zip(program.inputs, self.mapped, strict=True) if is_mapped]
        whole = {buffer: replace(buffer, shape=(size, *buffer.shape)) for buffer in (*mapped, *program.outputs)}

        def within(node: ir.Expr | ir.Stmt) -> ir.Expr | ir.Stmt:
            if isinstance(node, Access) and node.buffer in whole:
                return replace(node, buffer=whole[node.buffer], indices=(counter, *node.indices))
            return node

        body = build.nest([counter], [size], transform(program.body, within), program.span)
        inputs, outputs = (tuple(whole.get(b, b) for b in buffers) for buffers in (program.inputs, program.outputs))
        return replace(derived, program=replace(program, inputs=inputs, outputs=outputs, body=body))


@dataclass(frozen=True)
class Converted(Derivation):
    """The results are computed as before, and then cast. An integer that does not fit is an error."""

    dtypes: tuple[DType, ...]

    def derive(self, derived: Derived) -> Derived:
        program, names = derived.program, Names(derived.program)
        outputs = tuple(replace(old, dtype=dtype) for old, dtype in zip(program.outputs, self.dtypes, strict=True))
        body = program.body
        for old, new in zip(program.outputs, outputs, strict=True):
            if old != new:
                exact, at = replace(old, name=names.fresh(f"{old.name}_exact")), build.loop_vars_for(new, names)
                store = ir.Store(new, at, build.cast(ir.Load(exact, at), new.dtype))
                cast = build.nest(at, new.shape, [store], program.span)
                check = _require_equal(exact, new, names, program.span) if new.dtype.is_integer else ()
                body = (ir.Allocate(exact), *redirect(body, old, exact, tuple), *cast, *check)
        return replace(derived, program=replace(program, outputs=outputs, body=body))


def _require_equal(exact: ir.Buffer, narrow: ir.Buffer, names: Names, span: Span | None) -> ir.Block:
    fits, at = ir.Buffer(names.fresh("fits"), BOOL), build.loop_vars_for(narrow, names)
    is_equal = build.op("eq", build.cast(ir.Load(narrow, at), exact.dtype), ir.Load(exact, at))
    problem = f"a result of dtype {exact.dtype} does not fit in {narrow.dtype}"
    fault = ir.Fault(OverflowError, problem, "Turn on `jax_enable_x64`.")
    scan = build.nest(at, narrow.shape, [ir.Update(fits, (), is_equal, "and")], span)
    return ir.Allocate(fits), ir.Store(fits, (), build.TRUE), *scan, ir.Assert(ir.Load(fits), fault, span=span)
