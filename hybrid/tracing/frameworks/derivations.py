"""Two things that a framework may want of a program: many calls at once, and results of narrower dtypes."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from hybrid.dispatch.derived import Derivation, Derived
from hybrid.dispatch.shapes import Arguments
from hybrid.errors import Span
from hybrid.frontends.signature import Argument, TensorArgument, Translation, grouped_like
from hybrid.ir import build
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import BOOL, DType
from hybrid.ir.traversal import Access, Names, redirect, transform


@dataclass(frozen=True)
class Batched(Derivation):
    """One more loop around the whole program. It counts along a new first axis of each result and mapped array.

    The mapped arrays are dense.
    """

    size: int
    mapped: tuple[bool, ...]  # for each of the call's arrays

    def translated(self, translate: Callable[[Arguments], Translation], described: Arguments) -> Translation:
        mapped = iter(self.mapped)

        def one(argument: Argument) -> Argument:
            if isinstance(argument, TensorArgument) and next(mapped):
                return replace(argument, shape=argument.shape[1:], strides=None)
            return grouped_like(argument, map(one, argument)) if isinstance(argument, tuple) else argument

        return translate({name: one(argument) for name, argument in described.items()})

    def derive(self, derived: Derived, described: Arguments) -> Derived:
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

    def derive(self, derived: Derived, described: Arguments) -> Derived:
        program, names = derived.program, Names(derived.program)
        outputs = tuple(replace(old, dtype=dtype) for old, dtype in zip(program.outputs, self.dtypes, strict=True))
        body = program.body
        for old, new in zip(program.outputs, outputs, strict=True):
            if old != new:
                exact, at = replace(old, name=names.fresh(f"{old.name}_exact")), build.counters_for(new, names)
                store = ir.Store(new, at, build.cast(ir.Load(exact, at), new.dtype))
                cast = build.nest(at, new.shape, [store], program.span)
                check = _require_equal(exact, new, names, program.span) if new.dtype.is_integer else ()
                body = (ir.Allocate(exact), *redirect(body, old, exact, tuple), *cast, *check)
        return replace(derived, program=replace(program, outputs=outputs, body=body))


def _require_equal(exact: ir.Buffer, narrow: ir.Buffer, names: Names, span: Span | None) -> ir.Block:
    fits, at = ir.Buffer(names.fresh("fits"), BOOL), build.counters_for(narrow, names)
    is_equal = build.op("eq", build.cast(ir.Load(narrow, at), exact.dtype), ir.Load(exact, at))
    problem = f"a result of dtype {exact.dtype} does not fit in {narrow.dtype}"
    fault = ir.Fault(OverflowError, problem, "Turn on `jax_enable_x64`.")
    scan = build.nest(at, narrow.shape, [ir.Update(fits, (), is_equal, "and")], span)
    return ir.Allocate(fits), ir.Store(fits, (), build.TRUE), *scan, ir.Assert(ir.Load(fits), fault, span=span)
