"""Writes out a thread's VECTOR loops, one statement at a time for all the lanes.

What is left of them is copies of a few aligned, neighbouring elements: one instruction each.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import TypeVar, cast

from hybrid.analysis.contractions import masked_load
from hybrid.analysis.lockstep import Varying, packed_run, varying_in
from hybrid.codegen.cuda.abi import ALIGNMENT
from hybrid.codegen.forms import trip_count, unconditional_loads
from hybrid.ir import build, linear, rebuilding, traversal
from hybrid.ir import nodes as ir
from hybrid.ir.generations import NARROWEST_ASYNC_COPY
from hybrid.ir.nodes import LoopKind
from hybrid.ir.rebuilding import Names, substitute, transform
from hybrid.ir.traversal import Access, is_arithmetic, may_fault, touched

_Statement = TypeVar("_Statement", bound=ir.Stmt)
IsAligned = Callable[[ir.Buffer, ir.Expr, int], bool]  # whether the element at an offset starts a group of so many


def with_wide_accesses(body: ir.Block, memory: Collection[ir.Buffer], is_aligned: IsAligned, names: Names) -> ir.Block:
    def change(node: ir.Expr | ir.Stmt) -> ir.Expr | ir.Stmt | ir.Block:
        if not (isinstance(node, ir.For) and node.kind is LoopKind.VECTOR):
            return node
        irregular = any(isinstance(stmt, ir.While | ir.Break | ir.Continue) for stmt in traversal.statements(node.body))
        if irregular or any(buffer.shape for buffer in traversal.allocated(node.body)):
            return replace(node, kind=LoopKind.SERIAL, width=1)
        return in_groups(node)

    def in_groups(loop: ir.For) -> ir.Block:
        def group(first: ir.Expr) -> ir.Block:
            lane = ir.Var(names.fresh(loop.name))
            body = substitute(rebuilding.clone(loop.body, names), {loop.var: linear.add(first, lane)})
            varying = varying_in(replace(loop, var=lane, body=body))
            lanes = _Lanes(varying, loop.width, traversal.allocated(body), memory, is_aligned, names)
            return lanes.block(body)

        if linear.extent(loop) == ir.Const(loop.width):
            return group(loop.start)
        number, trips = ir.Var(names.fresh("group")), trip_count(loop)
        groups = build.op("floordiv", trips, ir.Const(loop.width))
        whole = ir.For(number, build.ZERO, groups, group(linear.add(loop.start, linear.mul(number, loop.width))))
        rest = linear.add(loop.start, linear.mul(groups, loop.width))
        return whole, replace(loop, start=rest, kind=LoopKind.SERIAL, width=1)

    return transform(body, change)


@dataclass(frozen=True)
class _Lanes:
    varying: Varying
    width: int
    private: set[ir.Buffer]
    memory: Collection[ir.Buffer]
    is_aligned: IsAligned
    names: Names

    def block(self, block: ir.Block) -> ir.Block:
        return tuple(new for stmt in block for new in self._statement(stmt))

    def _statement(self, stmt: ir.Stmt) -> ir.Block:
        match stmt:
            case ir.Allocate(buffer):
                return (ir.Allocate(self._copies(buffer) if buffer in self.varying.scalars else buffer),)
            case ir.Store(buffer) | ir.Update(buffer) if buffer in self.private - self.varying.scalars:
                return (stmt,)
            case ir.Store(asynchronous=True) if self._is_one_copy(stmt):
                lane = ir.Var(self.names.fresh("lane"))
                body = substitute((stmt,), {self.varying.var: lane})
                return (ir.For(lane, build.ZERO, ir.Const(self.width), body, LoopKind.VECTOR, self.width),)
            case ir.Store(asynchronous=True) if stmt.buffer.dtype.size >= NARROWEST_ASYNC_COPY:
                return self._each_lane(stmt)
            case ir.Store(value=ir.Select(condition, then, otherwise)) if self._guards_wide_load(condition, then):
                taken, other = (replace(stmt, value=arm) for arm in (then, otherwise))
                return self._statement(ir.If(condition, (taken,), (other,), span=stmt.span))
            case ir.Store() | ir.Update():
                return self._write(stmt)
            case ir.For(_, start, stop) if not self.varying.affects((start, stop)):
                return (rebuilding.map_blocks(stmt, self.block),)
            case ir.If(condition) if not self.varying.affects(condition):
                return (rebuilding.map_blocks(stmt, self.block),)
            case ir.If(condition, then) if self._is_convex(condition):
                ends = (substitute(condition, {self.varying.var: ir.Const(at)}) for at in (0, self.width - 1))
                if traversal.find(wide := self.block(then), ir.For):
                    return (ir.If(build.all_of(ends), wide, self._each_lane(stmt), span=stmt.span),)
        return self._each_lane(stmt)

    def _is_one_copy(self, store: ir.Store) -> bool:
        """Whether one `cp.async` can do it for all of the lanes."""
        copy, target = masked_load(store.value), ir.Load(store.buffer, store.indices)
        if not copy or not NARROWEST_ASYNC_COPY <= self.width * target.dtype.size <= ALIGNMENT:
            return False
        source, tests = copy
        return self._is_wide(source) and self._is_wide(target) and all(self._is_alike(test, target) for test in tests)

    def _is_alike(self, test: ir.Expr, target: ir.Load) -> bool:
        """Whether it holds in every lane or in none, as at the end of a row that is a whole number of vectors."""
        var, distance = self.varying.var, linear.as_negative(test)
        if not self.varying.affects(test):
            return True
        if distance is None or linear.slope(distance, var) != build.ONE:
            return False
        return self.is_aligned(target.buffer, substitute(distance, {var: build.ZERO}), self.width)

    def _guards_wide_load(self, condition: ir.Expr, value: ir.Expr) -> bool:
        return self._is_convex(condition) and any(map(self._is_wide, traversal.find(value, ir.Load)))

    def _is_convex(self, condition: ir.Expr) -> bool:
        """Whether it holds in every lane if it does in the first and the last."""
        match condition:
            case _ if not self.varying.affects(condition):
                return not may_fault(condition)
            case ir.Op("and", (first, second)) | ir.Select(first, second, ir.Const(False)):
                return self._is_convex(first) and self._is_convex(second)
        distance = None if touched(condition) or may_fault(condition) else linear.as_negative(condition)
        return distance is not None and linear.slope(distance, self.varying.var) is not None

    def _copies(self, scalar: ir.Buffer) -> ir.Buffer:
        return replace(scalar, shape=(ir.Const(self.width),))

    def _with_copies(self, stmt: _Statement) -> _Statement:
        """With an element of an array for each scalar that differs between the lanes."""
        induction_var, own = self.varying.var, self.varying.scalars - traversal.allocated((stmt,))

        def for_lane(node: ir.Expr | ir.Stmt) -> ir.Expr | ir.Stmt:
            if isinstance(node, Access) and node.buffer in own:
                return replace(node, buffer=self._copies(node.buffer), indices=(induction_var,))
            return node

        return transform(stmt, for_lane)

    def _each_lane(self, stmt: ir.Stmt) -> ir.Block:
        induction_var, body = self.varying.var, (self._with_copies(stmt),)
        lanes = (
            substitute(rebuilding.clone(body, self.names), {induction_var: ir.Const(lane)})
            for lane in range(self.width)
        )
        return tuple(new for lane in lanes for new in lane)

    def _write(self, stmt: ir.Store | ir.Update) -> ir.Block:
        element, here = ir.Load(stmt.buffer, stmt.indices), (self.varying.var,)
        is_wide = not (isinstance(stmt, ir.Update) and stmt.atomic) and self._is_wide(element)
        is_copy = isinstance(stmt, ir.Store) and isinstance(stmt.value, ir.Load)
        if is_copy and (move := self._move(cast(ir.Load, stmt.value), element, is_wide)):
            return move
        result: list[ir.Stmt] = []
        loaded: dict[ir.Expr | ir.Stmt, ir.Load] = {}
        for load in dict.fromkeys(load for part in (stmt.value, *stmt.indices) for load in unconditional_loads(part)):
            if self._is_wide(load):
                loaded[load] = self._registers(load)
                result += ir.Allocate(loaded[load].buffer), *self._copy(load, loaded[load])
            elif packed := self._packed(load):
                loaded[load], fetch = packed
                result += fetch
        stmt = transform(stmt, lambda node: loaded.get(node, node) if isinstance(node, ir.Load) else node)
        if not is_wide:
            return *result, *self._each_lane(stmt)
        staged = self._registers(element)
        result += ir.Allocate(staged.buffer), *(self._copy(element, staged) if isinstance(stmt, ir.Update) else ())
        result += self._each_lane(replace(stmt, buffer=staged.buffer, indices=here))
        return *result, *self._copy(staged, element)

    def _packed(self, load: ir.Load) -> tuple[ir.Load, ir.Block] | None:
        """Where neighbouring lanes share an element: a lane's register, and the one copy that fills those of all."""
        var, buffer, offset = self.varying.var, load.buffer, linear.offset(load.buffer, load.indices)
        run = packed_run(offset, var, self.width) if buffer in self.memory and is_arithmetic(offset) else None
        count = self.width // run[1] if run else 0
        if not run or count * load.dtype.size > ALIGNMENT or not self.is_aligned(buffer, run[0], count):
            return None
        words = ir.Buffer(self.names.fresh(f"{buffer.name}_lane"), load.dtype, (ir.Const(count),))
        lane = ir.Var(self.names.fresh("lane"))
        move = ir.Store(words, (lane,), substitute(load, {var: linear.mul(lane, run[1])}))
        fetch = ir.For(lane, build.ZERO, ir.Const(count), (move,), LoopKind.VECTOR, count)
        return ir.Load(words, (build.op("floordiv", var, ir.Const(run[1])),)), (ir.Allocate(words), fetch)

    def _move(self, source: ir.Load, target: ir.Load, to_wide: bool) -> ir.Block:
        """A plain copy, if that is all that it takes."""
        from_wide = self._is_wide(source)
        if from_wide and to_wide:
            staged = self._registers(source)
            return ir.Allocate(staged.buffer), *self._copy(source, staged), *self._copy(staged, target)
        other = target if from_wide else source
        is_own = other.buffer not in self.memory and self.varying.affects(other) and not touched(other.indices)
        return self._copy(source, target) if is_own and (from_wide or to_wide) and not may_fault(other) else ()

    def _elements_at_once(self, load: ir.Load) -> int:
        return min(self.width, ALIGNMENT // load.dtype.size)

    def _is_wide(self, element: ir.Load) -> bool:
        induction_var, offset = self.varying.var, linear.offset(element.buffer, element.indices)
        if element.buffer not in self.memory or self.varying.affects_by_data(offset):
            return False
        first = substitute(offset, {induction_var: build.ZERO})
        is_contiguous = linear.slope(offset, induction_var) == build.ONE
        return is_contiguous and self.is_aligned(element.buffer, first, self._elements_at_once(element))

    def _registers(self, element: ir.Load) -> ir.Load:
        buffer = ir.Buffer(self.names.fresh(f"{element.buffer.name}_lane"), element.dtype, (ir.Const(self.width),))
        return ir.Load(buffer, (self.varying.var,))

    def _copy(self, source: ir.Load, target: ir.Load) -> ir.Block:
        count, copies = self._elements_at_once(source), []
        move = self._with_copies(ir.Store(target.buffer, target.indices, source))
        for first in range(0, self.width, count):
            lane = ir.Var(self.names.fresh("lane"))
            body = substitute((move,), {self.varying.var: linear.add(lane, first)})
            copies.append(ir.For(lane, build.ZERO, ir.Const(count), body, LoopKind.VECTOR, count))
        return tuple(copies)
