"""The memory behind each pointer that is in scope, and accesses to it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from hybrid.analysis.ranges import LARGEST_TENSOR
from hybrid.errors import ShapeError, Span
from hybrid.frontends.checks import without_checks
from hybrid.frontends.tir import expr as tir
from hybrid.frontends.tir import stmt as st
from hybrid.frontends.tir.buffer import Buffer, BufferLoad, BufferStore, Load, Store
from hybrid.frontends.tir.context import Context, bound
from hybrid.frontends.tir.datatypes import element_of, lanes_of
from hybrid.frontends.tir.functor import find, walk
from hybrid.frontends.tir.memory import Indices, Layout, Memory, axes_making
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.printer import show
from hybrid.ir.traversal import touched

_LARGEST_GUESS = 2**16  # of an extent that is known only by its dtype or its clamps
Access = BufferLoad | Load | BufferStore | Store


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

    @contextmanager
    def alias(self, name: tir.Var, pointer: tir.Var) -> Iterator[None]:
        with bound(self._memories, name, self.memory(pointer)):
            yield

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
        for node in () if isinstance(count, ir.Const | ir.Var) else walk(loop.body):
            if isinstance(node, Load | Store) and loop.loop_var in set(find(node.index, tir.Var)):
                memory = self._memories.get(node.buffer_var)
                if memory and (axes := axes_making(count, memory.layout.shape, self._context.place)):
                    return axes
        return None

    def _require_dtype(self, memory: Memory, dtype: str, span: Span | None) -> None:
        if element_of(dtype) is not memory.buffer.dtype:
            problem = f"`{memory.name}` holds {memory.buffer.dtype}, and cannot be accessed as {dtype}"
            raise self._context.error(problem, "Access it as it is, and use `.astype`.", span)
