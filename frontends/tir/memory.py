"""The memory behind each pointer that is in scope: which element an access names, and whether that exists.

A flat offset is delinearised, so that analysis sees `p[i*n + j]` as `[i, j]`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Literal

from hybrid.analysis.bounds import proves, proves_between
from hybrid.analysis.places import Place
from hybrid.analysis.ranges import LARGEST_TENSOR
from hybrid.errors import ShapeError, Span
from hybrid.frontends.checks import escaped, index_fault, without_checks
from hybrid.frontends.tir import expr as tir
from hybrid.frontends.tir import functor
from hybrid.frontends.tir import stmt as st
from hybrid.frontends.tir.buffer import Buffer, BufferLoad, BufferStore, Load, Store
from hybrid.frontends.tir.context import Context, bound
from hybrid.frontends.tir.datatypes import element_of, lanes_of
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.linear import Linear
from hybrid.ir.nodes import Const, Expr, Op
from hybrid.ir.printer import show
from hybrid.ir.traversal import find, touched
from hybrid.transforms.passes.simplify import simplify_expr

Indices = tuple[Expr, ...]
_Monomial = tuple[Expr, ...]  # its factors, in the order of their spellings
_MOST_TERMS = 64  # past which a product is not multiplied out

_Passing = Literal["array", "address", "result"]
_LARGEST_GUESS = 2**16  # of an extent that is known only by its dtype or its clamps
Access = BufferLoad | Load | BufferStore | Store


@dataclass(frozen=True)
class _Polynomial:
    terms: dict[_Monomial, int]

    @staticmethod
    def of(expr: Expr) -> _Polynomial:
        form = Linear.of(expr)
        total = _Polynomial({}).plus(_ONE, form.constant)
        for term, factor in form.terms.items():
            part = _Polynomial({(term,): 1})
            if isinstance(term, Op) and term.name == "mul":
                left, right = map(_Polynomial.of, term.args)
                part = left.times(right) if len(left.terms) * len(right.terms) <= _MOST_TERMS else part
            total = total.plus(part, factor)
        return total

    def plus(self, other: _Polynomial, factor: int = 1) -> _Polynomial:
        terms = self.terms | {key: self.terms.get(key, 0) + factor * k for key, k in other.terms.items()}
        return _Polynomial({key: k for key, k in terms.items() if k})

    def times(self, other: _Polynomial) -> _Polynomial:
        total = _Polynomial({})
        for key, factor in self.terms.items():
            terms = {tuple(sorted(key + more, key=show)): k for more, k in other.terms.items()}
            total = total.plus(_Polynomial(terms), factor)
        return total

    def divided(self, divisor: _Polynomial) -> tuple[_Polynomial, _Polynomial]:
        """A quotient and a remainder that make this exactly. The remainder may have any value."""
        quotient, rest = _Polynomial({}), self
        if not divisor.terms:
            return quotient, rest
        leading = max(divisor.terms, key=len)
        for _ in range(_MOST_TERMS):
            steps = (_divided_term(key, k, leading, divisor.terms[leading]) for key, k in rest.terms.items())
            if (step := next(filter(None, steps), None)) is None:
                break
            quotient, rest = quotient.plus(step), rest.plus(step.times(divisor), -1)
        return quotient, rest

    def expr(self) -> Expr:
        return linear.add(*(linear.product((*key, factor)) for key, factor in self.terms.items()))


_ONE = _Polynomial({(): 1})


def _divided_term(key: _Monomial, factor: int, by: _Monomial, by_factor: int) -> _Polynomial | None:
    if abs(factor) < abs(by_factor) or Counter(by) - Counter(key):
        return None
    times = abs(factor) // abs(by_factor) * (1 if factor * by_factor > 0 else -1)
    return _Polynomial({tuple((Counter(key) - Counter(by)).elements()): times})


def _split(offset: Expr, extent: Expr, place: Place) -> tuple[Expr, Expr] | None:
    """`offset // extent` and `offset % extent` without a division, where the remainder is proved to be in range."""
    divisor = _Polynomial.of(extent)
    quotient, rest = _Polynomial.of(offset).divided(divisor)
    shifts = [0, -1, 1]
    if isinstance(extent, Const) and extent.value and not place.ranges.may_wrap(rest.expr()):
        shifts.insert(0, place.ranges.interval(rest.expr())[0] // int(extent.value))
    for shift in dict.fromkeys(shifts):
        index = rest.plus(divisor, -shift).expr()
        if proves_between(place, build.ZERO, index, extent):
            return quotient.plus(_ONE, shift).expr(), index
    return None


def _dense_element(offset: Expr, shape: Indices, place: Place) -> Indices:
    """The indices of a row-major offset. If one is out of range, so is the offset."""
    element: list[Expr] = []
    for extent in reversed(shape[1:]):
        parts = _split(offset, extent, place)
        if parts is None:
            quotient, rest = (part.expr() for part in _Polynomial.of(offset).divided(_Polynomial.of(extent)))
            parts = linear.add(quotient, build.op("floordiv", rest, extent)), build.op("mod", rest, extent)
        offset = parts[0]
        element.insert(0, parts[1])
    return (offset, *element)


def _has_rows(offset: Expr, shape: Indices, place: Place) -> bool:
    """Whether an offset is written in terms of the axes, rather than counting straight through them."""
    quotient, _ = _Polynomial.of(offset).divided(_Polynomial.of(shape[-1]))
    return any(quotient.terms) or _split(offset, shape[-1], place) is not None


def _strided_element(offset: Expr, shape: Indices, strides: Indices, place: Place) -> tuple[Indices, Expr]:
    """Indices, and what is left of the offset. Only where that is zero does the offset name an element."""
    known = [int(stride.value) for stride in strides if isinstance(stride, Const)]
    axes = sorted(range(len(shape)), key=lambda axis: -abs(known[axis]) if len(known) == len(shape) else axis)
    rest, element = _Polynomial.of(offset), list(shape)
    for axis in axes:
        quotient, rest = rest.divided(_Polynomial.of(strides[axis]))
        element[axis] = quotient.expr()
    if not rest.terms and (
        not known or all(proves_between(place, build.ZERO, *pair) for pair in zip(element, shape, strict=True))
    ):
        return tuple(element), build.ZERO
    for axis in axes:
        element[axis] = build.op("floordiv", offset, strides[axis])
        offset = linear.sub(offset, linear.mul(element[axis], strides[axis]))
    return tuple(element), offset


def _axes_making(count: Expr, shape: Indices, place: Place) -> Indices | None:
    """Neighbouring axes with `count` elements in all, where telling them apart would need a division by a variable."""
    for first, last in combinations(range(len(shape)), 2):
        axes = shape[first : last + 1]
        is_constant = all(isinstance(extent, Const) for extent in axes[1:])
        if not is_constant and _Polynomial.of(linear.product(axes)) == _Polynomial.of(count):
            return axes if all(place.ranges.interval(extent)[0] >= 0 for extent in axes) else None
    return None


@dataclass(frozen=True)
class Layout:
    """A buffer as the user declared it. The IR's may be larger, or lie differently in memory."""

    shape: Indices
    strides: Indices | None = None
    offset: ir.Expr = build.ZERO

    @property
    def steps(self) -> Indices:
        return self.strides or tuple(linear.product(self.shape[axis + 1 :]) for axis in range(len(self.shape)))

    def checked(self, name: str, indices: Indices, span: Span | None) -> Indices:
        pairs = enumerate(zip(indices, self.shape, strict=True))
        return tuple(ir.Check(at, (build.ZERO, n), index_fault(name, axis), span=span) for axis, (at, n) in pairs)

    def flattened(self, indices: Indices) -> ir.Expr:
        return linear.add(self.offset, *(linear.mul(at, step) for at, step in zip(indices, self.steps, strict=True)))


@dataclass(frozen=True)
class Memory:
    name: str
    buffer: ir.Buffer
    layout: Layout
    broadcasts: bool = False  # whether any index along an axis of length 1 reads its one element
    source: Memory | None = None  # of which this is a box, along its last axes
    starts: Indices = ()

    def element(self, indices: Indices, span: Span | None) -> Indices:
        if self.broadcasts:
            pairs = zip(indices, self.layout.shape, strict=True)
            indices = tuple(build.select(build.op("eq", n, build.ONE), build.ZERO, at) for at, n in pairs)
        return self._placed(self.layout.checked(self.name, indices, span), span)

    def _placed(self, indices: Indices, span: Span | None) -> Indices:
        if self.source is None:
            return indices
        padded = (build.ZERO,) * (len(self.starts) - len(indices)) + indices
        return self.source.element(tuple(map(linear.add, self.starts, padded)), span)

    def element_at(self, offset: ir.Expr, context: Context, span: Span | None) -> Indices:
        """The element that lies a number of elements from the pointer."""
        shape, strides, place = self.layout.shape, self.layout.strides, context.place
        offset = linear.sub(offset, self.layout.offset)
        outside = ir.Fault(IndexError, f"index {{0}} is out of range for `{escaped(self.name)}`, of {{1}} elements")
        whole = ir.Check(offset, (build.ZERO, linear.product(shape)), outside, span=span)
        if not shape:
            if offset != build.ZERO:
                context.keep(whole)
            return self._placed((), span)
        if strides is not None:
            element, rest = _strided_element(offset, shape, strides, place)
            if rest != build.ZERO:
                between = ir.Fault(IndexError, f"an index falls between the elements of `{escaped(self.name)}`")
                context.emit(ir.Assert(build.op("eq", rest, build.ZERO), between, span=span))
            return self._placed(self.layout.checked(self.name, element, span), span)
        if len(shape) == 1 or _has_rows(offset, shape, place):
            return self._placed(self.layout.checked(self.name, _dense_element(offset, shape, place), span), span)
        indices: list[ir.Expr] = [whole]
        for extent in reversed(shape[1:]):
            indices[:1] = build.op("floordiv", indices[0], extent), build.op("mod", indices[0], extent)
        return self._placed(tuple(indices), span)

    def window(self, passed_as: _Passing, context: Context, writable: bool = True) -> ir.Window:
        """All of it, for an external call."""
        return self.box((build.ZERO,) * len(self.layout.shape), self.layout.shape, passed_as, writable, context)

    def box(self, starts: Indices, shape: Indices, passed_as: _Passing, writable: bool, context: Context) -> ir.Window:
        """The elements from `starts` on, along the last axes. Unless that is all of them, its corners are checked."""
        span = context.span
        if self.source is not None or shape != self.layout.shape or set(starts) - {build.ZERO}:
            extents = (build.ONE,) * (len(starts) - len(shape)) + shape
            last = tuple(linear.add(start, extent, -1) for start, extent in zip(starts, extents, strict=True))
            for index in self.element(last, span):
                if not all(proves(context.place, build.passes(check)) for check in find(index, ir.Check)):
                    context.keep(index)
            starts = self.element(starts, span)
        return ir.Window(self.buffer, starts, shape, passed_as, writable, span=span)

    @property
    def actual_strides(self) -> Indices:
        return linear.strides(self.buffer)[len(self.buffer.shape) - len(self.layout.shape) :]

    def require_declared_layout(self, context: Context) -> None:
        """A function that is given an address takes the memory to lie as it was declared."""
        axes = zip(self.layout.shape, self.layout.steps, self.actual_strides, strict=True)
        agree = (build.op("or", build.op("le", n, build.ONE), build.op("eq", said, real)) for n, said, real in axes)
        condition = simplify_expr(build.all_of(agree), context.place.ranges)
        problem = f"the address of `{self.name}` is taken, but its memory does not have the strides that it declares"
        remedy = "Pass the Buffer itself to the call, or declare it with variables as `strides` and pass those too."
        if condition == build.FALSE:
            raise context.error(problem, remedy)
        if condition != build.TRUE:
            context.emit(ir.Assert(condition, ir.Fault(ValueError, escaped(problem), remedy), span=context.span))


class Pointers:
    def __init__(self, context: Context, index: Callable[[tir.PrimExpr], ir.Expr]) -> None:
        self._context, self._index = context, index
        self._memories: dict[Buffer | tir.Var, Memory] = {}
        self.allocated: dict[tir.Var, ir.Buffer] = {}

    def memory(self, owner: Buffer | tir.Var, span: Span | None = None) -> Memory:
        found = self._memories.get(owner) or self._memories.get(owner.data if isinstance(owner, Buffer) else owner)
        if found is None:
            problem = f"`{owner.name}` is not an argument, and is not allocated around this use"
            remedy = "Use the Buffers that the function is given, and allocate in a scope that covers every use."
            raise self._context.error(problem, remedy, span)
        return found

    def layout(self, buffer: Buffer) -> Layout:
        """That of a Buffer of vectors has their lanes as a last axis."""
        lanes, shape = lanes_of(buffer.dtype), self._shape(buffer.shape, buffer.dtype)
        strides = [linear.mul(self._extent(stride), lanes) for stride in buffer.strides]
        steps = (*strides, *[build.ONE] * (len(shape) - len(strides))) if strides else None
        is_dense = buffer.buffer_type == "auto_broadcast" or steps == Layout(shape).steps
        return Layout(shape, None if is_dense else steps, linear.mul(self._extent(buffer.elem_offset), lanes))

    def _extent(self, extent: tir.PrimExpr) -> ir.Expr:
        value = self._index(extent)
        # A shape is worked out before the program runs, where nothing can fault.
        return linear.add(value if touched(value) else without_checks(value))

    def _shape(self, extents: Sequence[tir.PrimExpr], dtype: str) -> Indices:
        lanes = lanes_of(dtype)
        return (*map(self._extent, extents), *([ir.Const(lanes)] if lanes > 1 else []))

    def parameter(self, buffer: Buffer) -> ir.Buffer:
        layout = self.layout(buffer)
        if touched(layout.shape):
            problem = f"the shape of `{buffer.name}` depends on data"
            raise ShapeError(problem, buffer.span, "Give it the largest shape that it can need, and return a count.")
        made = ir.Buffer(self._context.names.fresh(buffer.name), element_of(buffer.dtype), layout.shape, layout.strides)
        memory = Memory(buffer.name, made, layout, broadcasts=buffer.buffer_type == "auto_broadcast")
        self._memories[buffer] = self._memories[buffer.data] = memory
        return made

    @contextmanager
    def allocate(self, node: st.Allocate, scope: str) -> Iterator[None]:
        context, name, dtype = self._context, node.buffer_var.name, element_of(node.dtype)
        extents = self._shape(node.extents, node.dtype)
        room = tuple(self._room(name, extent) for extent in extents)
        shape = tuple(context.keep(extent, "extent") for extent in extents)
        if context.place.ranges.interval(linear.product(room))[0] * dtype.size > LARGEST_TENSOR:
            raise ShapeError(f"`{name}` is too large", node.span, "Use a smaller shape.")
        buffer = context.temporary(name, dtype, room, "" if scope == "global" else scope)
        if node.annotations.get("zeroed", True):
            context.emit(*build.fill(buffer, build.const(0, dtype), context.names))
        self.allocated.setdefault(node.buffer_var, buffer)
        with bound(self._memories, node.buffer_var, Memory(name, buffer, Layout(shape))):
            yield

    def _room(self, name: str, extent: ir.Expr) -> ir.Expr:
        """An extent that is enough on every visit, in terms of the program's parameters."""
        ranges = self._context.place.ranges.with_parameters(self._context.scalars.values())
        room, highest = ranges.ceiling(extent), ranges.interval(extent)[1]
        if room is None and highest > _LARGEST_GUESS:
            problem = f"the extent `{show(extent)}` of `{name}` has no bound that is known before the program runs"
            raise self._context.error(problem, "Allocate the most that can be needed.")
        room = ir.Const(highest) if room is None else room
        return room if ranges.interval(room)[0] >= 0 else build.op("max", room, build.ZERO)

    @contextmanager
    def match(self, node: st.MatchBuffer) -> Iterator[None]:
        context, buffer, source = self._context, node.buffer, self.memory(node.source, node.span)
        self._require_dtype(source, buffer.dtype, node.span)
        lanes = [build.ZERO] * (lanes_of(buffer.dtype) > 1)
        starts = (*(context.keep(self._index(start), "start") for start in node.starts), *lanes)
        first = len(node.starts) - len(buffer.shape)
        if first < 0:
            problem = f"`{buffer.name}` has more axes than `{node.source.name}`, of which it is a part"
            raise ShapeError(problem, node.span, "Declare it with fewer.")
        rest = map(linear.sub, source.layout.shape[first:], starts[first:])
        actual = [*zip(buffer.shape, rest, strict=False)]
        actual += zip(buffer.strides, source.actual_strides[first:], strict=False)
        with ExitStack() as stack:
            for declared, value in (*actual, (buffer.elem_offset, build.ZERO)):
                if isinstance(declared, tir.Var) and declared not in context.values:
                    stack.enter_context(bound(context.values, declared, value))
            memory = Memory(buffer.name, source.buffer, self.layout(buffer), source=source, starts=starts)
            if source.source is None and memory.layout.shape == source.layout.shape and set(starts) <= {build.ZERO}:
                # It is all of the source, so one check serves for both.
                memory = replace(memory, source=None, starts=())
            with bound(self._memories, buffer, memory), bound(self._memories, buffer.data, memory):
                yield

    def alias(self, name: tir.Var, pointer: tir.Var) -> AbstractContextManager[None]:
        return bound(self._memories, name, self.memory(pointer))

    def load(self, access: Access) -> ir.Load:
        """The element that a load or a store names."""
        span = access.span or self._context.span
        if isinstance(access, Load | Store):
            memory = self.memory(access.buffer_var, span)
            if isinstance(access, Load):
                self._require_dtype(memory, access.dtype, span)
            return ir.Load(memory.buffer, memory.element_at(self._index(access.index), self._context, span), span=span)
        buffer, indices = access.buffer, tuple(map(self._index, access.indices))
        memory = self.memory(buffer, span)
        self._require_dtype(memory, buffer.dtype, span)
        if buffer in self._memories or (layout := self.layout(buffer)) == memory.layout:
            return ir.Load(memory.buffer, memory.element(indices, span), span=span)
        offset = layout.flattened(layout.checked(buffer.name, indices, span))
        return ir.Load(memory.buffer, memory.element_at(offset, self._context, span), span=span)

    def axes_counted(self, loop: st.For, count: ir.Expr) -> Indices | None:
        """The axes of a buffer that a loop runs straight through, as `p[f]` does for f below `m * n`."""
        for node in () if isinstance(count, ir.Const | ir.Var) else functor.walk(loop.body):
            if isinstance(node, Load | Store) and loop.loop_var in set(functor.find(node.index, tir.Var)):
                memory = self._memories.get(node.buffer_var)
                if memory and (axes := _axes_making(count, memory.layout.shape, self._context.place)):
                    return axes
        return None

    def _require_dtype(self, memory: Memory, dtype: str, span: Span | None) -> None:
        if element_of(dtype) is not memory.buffer.dtype:
            problem = f"`{memory.name}` holds {memory.buffer.dtype}, and cannot be accessed as {dtype}"
            raise self._context.error(problem, "Access it as it is, and use `.astype`.", span)
