"""Rewrites that change where a private buffer lives, what shape it has, or whether it is needed at all."""

import math
from dataclasses import dataclass, replace
from functools import partial

from hybrid.analysis.places import Place
from hybrid.analysis.ranges import Ranges
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import FLOAT32
from hybrid.ir.nodes import Indices
from hybrid.ir.rebuilding import map_accesses, redirect, renamed, replace_each, substitute, with_loop_vars
from hybrid.ir.traversal import accesses, allocated, is_arithmetic, loops_in, touched, variables, vars_of
from hybrid.transforms.passes.scalars import inline_definitions, is_stable, without_unread
from hybrid.transforms.passes.simplify import simplify_expr
from hybrid.transforms.rewrites.step import Step, edit_block, replace_loop

_ZERO = build.const(0, FLOAT32)


@dataclass(frozen=True)
class Expand(Step):
    """A buffer that is allocated inside the loop moves out of the loop, and gains an axis for the iterations."""

    buffer: str
    axis: int = 0
    aligned: bool = False  # an iteration has the same position on the axis wherever the loop starts
    summary = "give {buffer} an axis for {loop}"

    def rewrite(self, program: ir.Program, loop: ir.For, place: Place) -> ir.Program:
        old = next((each for each in allocated(loop.body) if each.name == self.buffer), None)
        if old is None or not 0 <= self.axis <= len(old.shape):
            raise self.refusal("the loop's body allocates no such buffer or axis", loop)
        span = replace(loop, start=place.ranges.floor(loop.start) or loop.start) if self.aligned else loop
        new = replace(old, shape=(*old.shape[: self.axis], self.most_trips(span, place), *old.shape[self.axis :]))
        position = linear.sub(loop.var, span.start)
        rest = replace_each(loop.body, ir.Allocate, lambda each: () if each.buffer == old else each)
        body = redirect(rest, old, new, lambda at: (*at[: self.axis], position, *at[self.axis :]))
        return replace_loop(program, self.loop, self.allocation(new, place), replace(loop, body=body))


@dataclass(frozen=True)
class Clear(Step):
    """A temporary that the loop uses starts as zeros. A tile may then cover elements that nothing else writes.

    The outermost loop of the fill is named `fill`.
    """

    buffer: str
    fill: str
    summary = "fill {buffer} with zeros in {fill}, before {loop} uses it"

    def rewrite(self, program: ir.Program, loop: ir.For, place: Place) -> ir.Program:
        names = self.require_new(program, self.fill)
        made = allocated(program.body) - allocated(loop.body)
        tensor = next((each for each in touched(loop) & made if each.name == self.buffer and each.shape), None)
        if tensor is None:
            raise self.refusal("it uses no such tensor that is made before it", loop)
        (nest,) = loops = build.fill(tensor, build.const(0, tensor.dtype), names)
        zeros = with_loop_vars(nest, {loops_in(loops)[0].var: ir.Var(self.fill)})
        body = replace_each(program.body, ir.Allocate, lambda each: (each, zeros) if each.buffer == tensor else each)
        return replace(program, body=body)


@dataclass(frozen=True)
class Rename(Step):
    """From the last statement of the loop's body that overwrites a private scalar, another takes its place."""

    scalar: str
    successor: str
    summary = "give the last value of {scalar} a name of its own, {successor}"

    def rewrite(self, program: ir.Program, loop: ir.For, place: Place) -> ir.Program:
        self.require_new(program, self.successor)
        for at, stmt in reversed(list(enumerate(loop.body))):
            if isinstance(stmt, ir.Store) and stmt.buffer.name == self.scalar and not stmt.indices:
                old, new = stmt.buffer, replace(stmt.buffer, name=self.successor)
                if ir.Allocate(old) in loop.body and old in touched(loop.body[:at]) - touched(stmt.value):
                    body = (*loop.body[:at], ir.Allocate(new), *redirect(loop.body[at:], old, new))
                    return replace_loop(program, self.loop, replace(loop, body=body))
        raise self.refusal("the body does not overwrite it", loop)


@dataclass(frozen=True)
class Relayout(Step):
    """A tensor that the loop allocates takes another shape, and its elements other places.

    An element's number is written in `digits`, which are extents. The new axes are those digits in the given `order`.
    The last axis gets `padding` elements that nothing uses.
    """

    buffer: str
    digits: tuple[int, ...]
    order: tuple[int, ...]
    padding: int = 0

    @property
    def is_layout(self) -> bool:
        is_permutation = sorted(self.order) == list(range(len(self.digits)))
        return is_permutation and min(self.digits, default=0) > 0 and self.padding >= 0

    @property
    def shape(self) -> list[int]:
        *outer, last = (self.digits[position] for position in self.order)
        return [*outer, last + self.padding]

    def describe(self) -> str:
        return f"lay {self.buffer} out as {self.shape if self.is_layout else list(self.digits)}"

    def rewrite(self, program: ir.Program, loop: ir.For, place: Place) -> ir.Program:
        old = next((each for each in allocated(loop.body) if each.name == self.buffer and not each.strides), None)
        elements = linear.product(old.shape) if old else None
        if old is None or not isinstance(elements, ir.Const) or elements.value > math.prod(self.digits):
            raise self.refusal("the loop allocates no such tensor that would fit", loop)
        if not self.is_layout:
            raise self.refusal("that is not a layout", loop)
        new, ranges = replace(old, shape=tuple(map(ir.Const, self.shape))), place.ranges.within(*loops_in((loop,)))
        moved = redirect(loop, old, old, partial(self._indices, old, ranges))
        return replace_loop(program, self.loop, renamed(moved, {old: new}))

    def _indices(self, old: ir.Buffer, ranges: Ranges, indices: Indices) -> Indices:
        """Leading axes that stay as they are keep their indices, whether or not those could be worked out again."""
        kept = 0
        while kept < min(len(indices), len(self.digits)) - 1 and old.shape[kept] == ir.Const(self.digits[kept]):
            kept += 1
        if linear.product(old.shape[kept:]) != ir.Const(math.prod(self.digits[kept:])):
            kept = 0
        rest = linear.offset(replace(old, shape=old.shape[kept:]), indices[kept:])
        low: list[ir.Expr] = []
        only = {var: ir.Const(least) for var, (least, most) in ranges.intervals.items() if least == most}
        rest = linear.add(substitute(rest, only))
        for extent in reversed(self.digits[kept + 1 :]):
            low.insert(0, simplify_expr(build.op("mod", rest, ir.Const(extent)), ranges))
            rest = simplify_expr(build.op("floordiv", rest, ir.Const(extent)), ranges)
        digits = [*indices[:kept], rest, *low]
        return tuple(digits[position] for position in self.order)


@dataclass(frozen=True)
class StoreNarrow(Step):
    """A temporary that the loop uses, and that only ever holds widened 16-bit floats, holds them as they are.

    t[i] = float32(x[i])        t[i] = x[i]
    y[i] = t[i] * w[i]          y[i] = float32(t[i]) * w[i]
    """

    buffer: str
    summary = "keep {buffer} in 16 bits"

    def rewrite(self, program: ir.Program, loop: ir.For, place: Place) -> ir.Program:
        old = next((each for each in touched(loop) & allocated(program.body) if each.name == self.buffer), None)
        writes = [use for use in accesses(program.body, old) if not isinstance(use, ir.Load)] if old else []
        values = [arm for use in writes if isinstance(use, ir.Store) for arm in _arms(use.value)]
        widened = {value.value.dtype if isinstance(value, ir.Cast) else None for value in values if value != _ZERO}
        half = widened.pop() if len(widened) == 1 else None
        if not (
            old and old.dtype is FLOAT32 and half and half.is_half and all(isinstance(w, ir.Store) for w in writes)
        ):
            raise self.refusal("it is no temporary that holds only 16-bit floats of one dtype, and zeros", loop)
        for user in (each for each in loops_in(program.body) if old in touched(each)):
            self.editable(program, user.name)
        new = replace(old, dtype=half)

        def narrowed(value: ir.Expr) -> ir.Expr:
            if isinstance(value, ir.Select):
                return replace(value, then=narrowed(value.then), otherwise=narrowed(value.otherwise))
            return value.value if isinstance(value, ir.Cast) else build.const(0, new.dtype)

        def change(use: ir.Load | ir.Store) -> ir.Expr | ir.Stmt:
            if isinstance(use, ir.Load):
                return ir.Cast(replace(use, buffer=new), FLOAT32, span=use.span)
            return replace(use, buffer=new, value=narrowed(use.value))

        return replace(program, body=renamed(map_accesses(program.body, old, change), {old: new}))


def _arms(value: ir.Expr) -> list[ir.Expr]:
    return [*_arms(value.then), *_arms(value.otherwise)] if isinstance(value, ir.Select) else [value]


@dataclass(frozen=True)
class Shrink(Step):
    """Only this loop uses a temporary, and each iteration has its own slice. Each gets a buffer of just that."""

    buffer: str
    summary = "keep only one iteration's part of {buffer}, inside {loop}"

    def rewrite(self, program: ir.Program, loop: ir.For, place: Place) -> ir.Program:
        uses = [access for access in accesses(loop.body) if access.buffer.name == self.buffer]
        columns = [set(map(linear.add, column)) for column in zip(*(use.indices for use in uses), strict=True)]
        same = {axis: column.pop() for axis, column in enumerate(columns) if len(column) == 1}
        offsets, moving = {axis: linear.sub(at, loop.var) for axis, at in same.items()}, vars_of(loops_in((loop,)))
        sliced = {axis for axis, offset in offsets.items() if is_arithmetic(offset) and not variables(offset) & moving}
        if not sliced:
            raise self.refusal("its iterations share elements", loop)
        old = uses[0].buffer
        kept = [a for a in range(len(old.shape)) if a not in sliced and not isinstance(same.get(a), ir.Const)]
        new = replace(old, shape=tuple(old.shape[axis] for axis in kept), strides=None)
        body = (ir.Allocate(new), *redirect(loop.body, old, new, lambda indices: tuple(indices[a] for a in kept)))

        def shrink(block: ir.Block, at: int) -> ir.Block:
            if ir.Allocate(old) not in block or old in touched((*block[:at], *block[at + 1 :], loop.start, loop.stop)):
                raise self.refusal("it is needed outside the loop", loop)
            return tuple(replace(loop, body=body) if s is loop else s for s in block if s != ir.Allocate(old))

        return edit_block(program, self.loop, shrink)


@dataclass(frozen=True)
class Substitute(Step):
    """The one value of a scalar inside the loop replaces each read of it, so that other steps can see what it is."""

    scalar: str
    summary = "write out the value of {scalar} in {loop}"

    def rewrite(self, program: ir.Program, loop: ir.For, place: Place) -> ir.Program:
        named = {buffer for buffer in allocated(loop.body) if buffer.name == self.scalar and not buffer.shape}
        if not named:
            raise self.refusal("the loop allocates no such scalar", loop)
        body = inline_definitions(loop.body, lambda s, at: s.value if s.buffer in named and is_stable(s, at) else None)
        if named & allocated(body := without_unread(body, named)):
            raise self.refusal("it or its operands change, or it can fault", loop)
        return replace_loop(program, self.loop, replace(loop, body=body))
