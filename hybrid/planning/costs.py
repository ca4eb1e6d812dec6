"""Estimates of trip counts, strides and cycles. They only rank choices, so they are rough and never prove anything."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Generic, TypeVar

from hybrid.analysis.lockstep import SHUFFLED_STRIDE, Varying, has_exits, varying_in
from hybrid.analysis.ranges import Ranges
from hybrid.ir import linear, traversal
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import INT64
from hybrid.ir.nodes import LoopKind, in_register
from hybrid.ir.operators import OPERATORS
from hybrid.ir.rebuilding import substitute
from hybrid.ir.traversal import Access, accesses, blocks, find, loops_in, node_count, touched, value_operands, variables
from hybrid.planning.schedule import Schedule
from hybrid.planning.targets import Machine, Target
from hybrid.transforms.rewrites.kinds import control_obstacle
from hybrid.transforms.rewrites.search import as_search

UNKNOWN_TRIPS = 32
_PER_INSTRUCTION = 0.5  # cycles
_LOOP_ENTRY = 2
HORIZONTAL_SUM = 12
_SEARCH_PASSES = 2
_SLOWEST_LANE = 2  # how much longer than the average it stays in a loop that has a break
_LARGEST_JAMMED = 80  # nodes in a body that is written out once for each row of a square
_SMALLEST_SQUARE = 4
T = TypeVar("T", bound=Target, covariant=True)


class Costs(Generic[T]):
    def __init__(self, schedule: Schedule, target: T) -> None:
        self.schedule, self.target = schedule, target

    @property
    def _ranges(self) -> Ranges:
        return _typical_ranges(self.schedule.program)

    def typical(self, expr: ir.Expr) -> int:
        if isinstance(expr, ir.Const):
            return int(expr.value)
        low, high = self._ranges.interval(self._ranges.ceiling(expr) or expr)
        return high if low == high else min(high, UNKNOWN_TRIPS)

    def trips(self, *loops: ir.For) -> int:
        return math.prod(max(1, self.typical(linear.extent(loop))) for loop in loops)

    def bytes(self, buffer: ir.Buffer) -> int:
        return buffer.dtype.size * math.prod(map(self.typical, buffer.shape))

    def stride(self, access: Access, loop_var: ir.Var) -> int | None:
        """In elements. None if the steps are irregular."""
        slope = _slope(access.buffer, access.indices, loop_var)
        return None if slope is None else self.typical(slope)

    def memory_accesses(self, block: Sequence[ir.Stmt]) -> list[Access]:
        return [node for node in accesses(block) if not in_register(self.schedule.program, node.buffer)]

    def _unmoved(self, loop: ir.For) -> list[Access]:
        """The loads and updates of an innermost loop whose elements can stay in registers throughout."""
        uses = self.memory_accesses(loop.body)
        unmoved = [each for each in uses if loop.var not in variables(each.indices) and not touched(each.indices)]
        writes = (each for each in uses if not isinstance(each, ir.Load))
        stays = all(isinstance(each, ir.Update) and each in unmoved for each in writes)
        return unmoved if stays and not any(isinstance(stmt, ir.If) for stmt in loop.body) else []

    def repeated_accesses(self, axis: ir.For) -> list[Access]:
        """Those that take the time: with a long loop inside the axis, only those that it makes again and again."""
        long = [loop for loop in loops_in(axis.body) if not loops_in(loop.body) and self.trips(loop) >= UNKNOWN_TRIPS]
        if not long:
            return self.memory_accesses(axis.body)
        return [each for loop in long for each in self.memory_accesses(loop.body) if each not in self._unmoved(loop)]

    def walks(self, block: Sequence[ir.Stmt], axis: ir.Var) -> int:
        """The most rows of one tensor that loops in the block go through in order, along which `axis` runs."""
        loops = loops_in(block)

        def rows(access: Access) -> int:
            return self.trips(*(loop for loop in loops if abs(self.stride(access, loop.var) or 0) > SHUFFLED_STRIDE))

        return max((rows(each) for each in self.memory_accesses(block) if axis in variables(each.indices)), default=1)

    def lanes(self, block: Sequence[ir.Stmt], varying: Varying | None = None) -> int:
        """How many of the block's widest values fill a register. Neither indices count, nor what all lanes share."""
        values = [node for stmt in traversal.statements(block) for node in _data_of(stmt)]
        sizes = [node.dtype.size for node in [node for node in values if varying and varying.affects(node)] or values]
        return max(2, self.target.vector_bytes // max(sizes, default=4))

    def vectorisable(self, loop: ir.For) -> bool:
        """Whether the loop could be the vector axis, once the elements that it accumulates into are in registers."""
        if control_obstacle(loop, LoopKind.VECTOR) or self.trips(loop) < 2:
            return False
        varying = varying_in(loop)
        moving = {update.buffer for update in find(loop, ir.Update) if varying.affects(update.indices)}
        return all(each.reducer and each.buffer not in moving for each in self.schedule.carried(loop))

    def as_vector_axis(self, loop: ir.For) -> float:
        varying = varying_in(loop)
        lanes = self.lanes(loop.body, varying)
        each = self.lock_step(loop.body, varying, min(lanes, self.trips(loop)))
        sums = HORIZONTAL_SUM * len(self.schedule.carried(loop))
        return math.ceil(self.trips(loop) / lanes) * each + sums + _LOOP_ENTRY

    def around_its_body(self, loop: ir.For) -> float:
        if self.searchable(loop):
            return _SEARCH_PASSES * self.as_vector_axis(loop)
        return self.trips(loop) * self.best(loop.body) + _LOOP_ENTRY

    def searchable(self, loop: ir.For) -> bool:
        """Whether the loop is a search that is long enough to be worth two vectorised passes."""
        search = as_search(loop)
        data_dependent = bool(touched((loop.start, loop.stop)))
        return search is not None and not data_dependent and self.trips(loop) >= 4 * self.lanes(loop.body)

    def best(self, block: Sequence[ir.Stmt]) -> float:
        """Cycles on one core, with the best vector axes."""
        total = 0.0
        for stmt in block:
            if isinstance(stmt, ir.For):
                vectorised = self.as_vector_axis(stmt) if self.vectorisable(stmt) else math.inf
                total += min(vectorised, self.around_its_body(stmt))
            else:
                repeats = UNKNOWN_TRIPS if isinstance(stmt, ir.While) else 1
                total += repeats * (self.own(stmt) + sum(map(self.best, blocks(stmt))))
        return total

    def lock_step(self, block: Sequence[ir.Stmt], varying: Varying, lanes: int) -> float:
        """Cycles to run the block once for a register's worth of iterations."""
        total = 0.0
        for stmt in block:
            inside = sum(self.lock_step(inner, varying, lanes) for inner in blocks(stmt))
            if isinstance(stmt, ir.For) and not loops_in(stmt.body):
                once = sum(self._access(each, varying, lanes) for each in self._unmoved(stmt))
                total, inside = total + once, inside - once
            repeats = UNKNOWN_TRIPS if isinstance(stmt, ir.While) else 1
            if isinstance(stmt, ir.For):
                repeats = self.trips(stmt)
            if isinstance(stmt, ir.For | ir.While) and has_exits((stmt,)):
                repeats *= _SLOWEST_LANE
            total += self.own(stmt, varying, lanes) + inside * repeats
        return total

    def own(self, node: ir.Expr | ir.Stmt, varying: Varying | None = None, lanes: int = 1) -> float:
        """Cycles for a node and its operands, without the blocks under it."""
        program = self.schedule.program
        is_free = isinstance(node, ir.Cast) and (node.value.dtype is node.dtype or node.value in program.scalars)
        cycles = 0 if is_free else instructions(node) * _PER_INSTRUCTION
        if isinstance(node, Access) and not in_register(program, node.buffer):
            cycles += self._access(node, varying, lanes)
        parts = [] if isinstance(node, ir.Window) else value_operands(node)
        return cycles + sum(self.own(part, varying, lanes) for part in parts)

    def _access(self, node: Access, varying: Varying | None, lanes: int) -> float:
        stride: int | None = 0
        if varying:
            stride = None if varying.affects_by_data(node.indices) else self.stride(node, varying.var)
        is_load = isinstance(node, ir.Load)
        if stride is None:
            registers = max(2, lanes * INT64.size // self.target.vector_bytes)  # that a vector of indices takes
            indexing = registers * sum(self.own(index, varying, lanes) for index in node.indices)
            return indexing + lanes * (1 if is_load else 2)
        if is_load:
            return max(1, abs(stride)) ** 1.5 / 2 if abs(stride) <= SHUFFLED_STRIDE else lanes
        if isinstance(node, ir.Store) and 1 < stride <= SHUFFLED_STRIDE:
            return stride  # its neighbours are likely to fill the gaps
        return 1 if abs(stride) <= 1 else 2 * lanes

    def turns_loads(self, loops: list[ir.For]) -> bool:
        """Whether the innermost loop stores in order, and what it loads out of order can be turned in registers."""
        axis = loops[-1]
        stores = [access for access in self.memory_accesses(axis.body) if not isinstance(access, ir.Load)]
        in_order = not loops_in(axis.body) and all(self.stride(store, axis.var) == 1 for store in stores)
        return in_order and self.crossing_loop([loop.name for loop in loops]) is not None

    def crossing_loop(self, names: list[str]) -> str | None:
        """The loop along which something is contiguous that the innermost loop crosses in long steps."""
        axis = self.schedule.loop(names[-1])
        if node_count(axis.body) > _LARGEST_JAMMED:
            return None
        loads = [access for access in self.memory_accesses(axis.body) if isinstance(access, ir.Load)]
        crossed = [load for load in loads if abs(self.stride(load, axis.var) or 0) > SHUFFLED_STRIDE]
        for loop in map(self.schedule.loop, reversed(names[:-1])):
            if any(self.stride(load, loop.var) == 1 for load in crossed) and self.trips(loop) >= _SMALLEST_SQUARE:
                return loop.name if self.schedule.is_parallel(loop) and self.schedule.is_parallel(axis) else None
        return None


CpuCosts = Costs[Machine]


def instructions(node: ir.Expr | ir.Stmt) -> int:
    """For the node alone, without its operands or its access to memory."""
    if isinstance(node, ir.Op | ir.Update):
        return OPERATORS[node.name if isinstance(node, ir.Op) else node.op].cost
    return isinstance(node, ir.Cast | ir.Select | ir.Check | ir.If)


@ir.remembered
def _typical_ranges(program: ir.Program) -> Ranges:
    return Ranges.typical(program).within(*loops_in(program.body))


@lru_cache(maxsize=4096)
def _slope(buffer: ir.Buffer, indices: tuple[ir.Expr, ...], loop_var: ir.Var) -> ir.Expr | None:
    return linear.slope(linear.offset(buffer, indices), loop_var)


def _data(node: ir.Expr | ir.Stmt) -> Iterator[ir.Expr]:
    """The values that a node computes with, leaving out indices, conditions on loop variables, and scalar arguments."""
    if isinstance(node, ir.For):
        return
    for operand in value_operands(node):
        is_index = operand.dtype.is_integer and not isinstance(node, Access) and not find(operand, ir.Load)
        is_search = isinstance(node, ir.Update) and node.op in ("min", "max") and operand.dtype.is_integer
        if is_search and isinstance(operand, ir.Select) and not find((operand.then, operand.otherwise), ir.Load):
            yield from _data(operand)  # the positions go in lanes of int32
        elif not (is_index or isinstance(operand, ir.Var)):
            yield operand
            yield from _data(operand)


_data_of = ir.remembered(lambda stmt: list(_data(stmt)))


def is_reread(element: ir.Load, rows: ir.For, elements: list[ir.Load]) -> bool:
    """Whether what this is in the next row is one of the elements in this row."""
    following = linear.offset(element.buffer, substitute(element.indices, {rows.var: linear.add(rows.var, 1)}))
    offsets = (linear.offset(other.buffer, other.indices) for other in elements if other.buffer == element.buffer)
    return any(linear.sub(offset, following) == ir.Const(0) for offset in offsets)


def share_of(total: int, pieces: int, granule: int) -> int:
    """The size of each of this many pieces, in whole granules."""
    return granule * math.ceil(total / pieces / granule)
