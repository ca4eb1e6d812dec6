"""What the GPU planner asks about loops. The answers only rank choices: each step checks again."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from statistics import median_low

from hybrid.analysis.contractions import masked_load
from hybrid.analysis.lockstep import has_exits, packed_run, varying_in
from hybrid.analysis.places import access_paths, loops_on
from hybrid.analysis.ranges import Ranges, remainders
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.nodes import LoopKind
from hybrid.ir.powers_of_two import power_of_two_below
from hybrid.ir.rebuilding import replace_each, substitute, without_checks
from hybrid.ir.traversal import Access, accesses, allocated, blocks, find, loops_in, touched, variables, written
from hybrid.planning.costs import Costs
from hybrid.planning.targets import VECTOR_BYTES, WIDEST_VECTOR, Gpu
from hybrid.transforms.passes.simplify import simplify_expr
from hybrid.transforms.rewrites.kinds import control_obstacle
from hybrid.transforms.rewrites.search import as_search

_SECTOR = 32  # bytes that memory delivers, however few are wanted
_BROADCAST = 0.125  # what it costs, beside a contiguous access, when a warp's threads all reach for one element
_STORE = 2.5  # loads; a part of a sector has to be merged with the rest
_GROUP, _LANE = ir.Var("vector group"), ir.Var("vector lane")


def _runs(loop: ir.For) -> list[tuple[ir.Expr, ir.Expr]]:
    """The indices that the loop takes along an axis from a place that data gives, each with that axis's extent."""
    axes = (axis for use in accesses(loop.body) for axis in zip(use.indices, use.buffer.shape, strict=True))
    direct = ((at, n) for at, n in axes if loop.var in variables(at) - variables(find(at, ir.Load)))
    return [(at, n) for at, n in direct if touched((at, loop.start))]


class GpuCosts(Costs[Gpu]):
    def trips(self, *loops: ir.For) -> int:
        """What is left of a search, once its best iteration has been located, runs once."""
        counted = (loop for loop in loops if not (touched(loop.start) and as_search(loop)))
        return math.prod(self._mean_run(loop) or super(GpuCosts, self).trips(loop) for loop in counted)

    def _mean_run(self, loop: ir.For) -> int:
        """The rows of a sparse matrix share out the axis that they run along. 0 for any other loop."""
        rows = [each for each in touched(linear.extent(loop)) if each.shape]
        lengths = [self.typical(extent) for _, extent in _runs(loop)] if rows else []
        return math.ceil(min(lengths) / max(1, *(self.typical(each.shape[-1]) for each in rows))) if lengths else 0

    def work(self, block: Sequence[ir.Stmt]) -> int:
        """How many innermost iterations the block runs."""
        inside = ((stmt, sum(map(self.work, blocks(stmt)))) for stmt in block)
        return sum(self.trips(stmt) * max(1, work) if isinstance(stmt, ir.For) else work for stmt, work in inside)

    def is_loose(self, loop: ir.For) -> bool:
        """Whether its iterations share elements only by accumulating into them."""
        dependences = self.schedule.carried(loop)
        assigned = {buffer for buffer in written(loop.body) - allocated(loop.body) if not buffer.shape}
        reduced = {each.buffer for each in dependences if each.reducer}
        in_order = len(reduced) < len(dependences) or not assigned <= reduced
        return not (in_order or control_obstacle(loop, LoopKind.UNROLL))

    def totals(self, loop: ir.For) -> list[ir.Buffer]:
        """The buffers of which every iteration accumulates into the same one element."""
        moving = {inner.var for inner in loops_in((loop,))}
        updates, private = find(loop, ir.Update), allocated(loop.body)
        wandering = {u.buffer for u in updates if variables(u.indices) & moving or touched(u.indices) & private}
        return [each.buffer for each in self.schedule.carried(loop) if each.buffer not in wandering]

    def scatters(self, loop: ir.For) -> bool:
        """Whether the elements that its iterations share change with them, so that atomic updates seldom collide."""
        shared, varying = {each.buffer for each in self.schedule.carried(loop)}, varying_in(loop)
        runs = {inner.var for inner in loops_in(loop.body) if touched(inner.start) and varying.affects(inner.start)}
        updates = (update for update in find(loop, ir.Update) if update.buffer in shared)
        return all(varying.affects(update.indices) or variables(update.indices) & runs for update in updates)

    def can_spread(self, loop: ir.For) -> bool:
        """Whether threads could share it."""
        if as_search(loop) is not None and not touched(loop.start):
            return True
        return self.is_loose(loop) and not self._crowds(loop)

    def _crowds(self, loop: ir.For) -> bool:
        """Whether all of its iterations update the same few elements, which no scalar can stand in for."""
        rows = {each.buffer for each in self.schedule.carried(loop)} - set(self.totals(loop))
        varying = varying_in(loop)
        return any(update.buffer in rows and not varying.affects(update.indices) for update in find(loop, ir.Update))

    def breadth(self, block: Sequence[ir.Stmt]) -> int:
        """The most threads that the loops of a block could keep busy at once."""
        spread = ((s, self.trips(s) if isinstance(s, ir.For) and self.can_spread(s) else 1) for s in block)
        return max((trips * self.breadth(inner) for stmt, trips in spread for inner in blocks(stmt)), default=1)

    def sites(self, block: Sequence[ir.Stmt]) -> Iterator[tuple[Access, list[ir.For]]]:
        """Each different access of a tensor that outlives the block, with the loops that make it happen again."""
        private, seen = allocated(block), set()
        for node, path in access_paths(block):
            if node.indices and node.buffer not in private:
                loops = loops_on(path)
                while loops and loops[-1].var not in variables(node.indices) and not touched(node.indices) & private:
                    loops.pop()
                key = (type(node), node.buffer, node.indices, *(loop.name for loop in loops))
                if key not in seen:
                    seen.add(key)
                    yield node, loops

    def step(self, access: Access, loop_var: ir.Var) -> int | None:
        """Like `stride`, but through divisions and clamps too, it gives the usual step."""
        if (stride := self.stride(access, loop_var)) is not None or loop_var in variables(
            find(access.indices, ir.Load)
        ):
            return stride
        if any(not each.shape for each in touched(access.indices)):
            return None
        offset = without_checks(linear.offset(access.buffer, access.indices))
        offset = replace_each(offset, ir.Load, lambda load: build.const(1, load.dtype))
        lone = {var: build.ZERO for var in variables(offset) if self._ranges.interval(var) == (0, 0)}
        start = dict.fromkeys(variables(offset), build.ONE) | lone | self._typical_sizes()
        places = [simplify_expr(substitute(offset, start | {loop_var: ir.Const(n)}), Ranges({}, {})) for n in range(4)]
        known = [int(place.value) for place in places if isinstance(place, ir.Const)]
        return median_low(after - before for before, after in pairwise(known)) if known else None

    def waste(self, access: Access, loop_var: ir.Var) -> float:
        """The cost of an access when neighbouring threads differ in this loop variable. It is 1 if contiguous."""
        step, most = self.step(access, loop_var), _SECTOR // access.buffer.dtype.size
        cost = most if step is None else min(abs(step), most) or _BROADCAST
        return cost * (1 if isinstance(access, ir.Load) else _STORE)

    def traffic(self, block: Sequence[ir.Stmt], loop_var: ir.Var) -> float:
        varying = varying_in(ir.For(loop_var, build.ZERO, build.ONE, tuple(block)))

        def waste(access: Access, loops: list[ir.For]) -> float:
            """Where each thread's own data or scalars place its run of elements, the runs are far apart."""
            runs = (loop for loop in loops if touched(loop.start) and loop.var in variables(access.indices))
            most = _SECTOR // access.buffer.dtype.size
            is_run = any(self.trips(loop) > most and self.stride(access, loop.var) == 1 for loop in loops[-1:])
            is_apart = any(varying.affects(loop.start) for loop in runs) or (
                is_run and varying.affects_by_data(access.indices)
            )
            return most if is_apart else self.waste(access, loop_var)

        return sum(waste(access, loops) * self.trips(*loops) for access, loops in self.sites(block))

    def reach(self, block: Sequence[ir.Stmt], loop_var: ir.Var) -> float:
        """How long the steps are that the loop variable takes through memory."""
        steps = (self.step(access, loop_var) for access, _ in self.sites(block))
        return sum(math.inf if step is None else abs(step) for step in steps)

    def vector_width(self, loop: ir.For) -> int:
        """The widest vector that suits all of the loop's contiguous stores, and half of what it reads and writes."""
        is_stopped = control_obstacle(loop, LoopKind.VECTOR) or has_exits(loop.body)
        if is_stopped or any(each.buffer.shape for each in self.schedule.carried(loop)):
            return 1
        varying = varying_in(loop)
        moving = [(use, self.trips(*loops)) for use, loops in self.sites(loop.body) if varying.affects(use.indices)]
        moving = [(use, count) for use, count in moving if self.is_far(use.buffer)] or moving
        runs = [(use, count) for use, count in moving if self.step(use, loop.var) in (1, None)]
        packed = [(use, count) for use, count in moving if self._is_shared_by_lanes(use, loop, WIDEST_VECTOR)]
        narrowest = min((use.buffer.dtype.size for use, _ in runs or packed), default=VECTOR_BYTES)
        width = min(WIDEST_VECTOR, VECTOR_BYTES // narrowest, power_of_two_below(self.trips(loop)))
        while width > 1:
            whole = [(use, count) for use, count in runs if self._is_aligned(use, loop, width)]
            stores_suit = all(run in whole for run in runs if not isinstance(run[0], ir.Load))
            whole += [(use, count) for use, count in packed if self._is_shared_by_lanes(use, loop, width)]
            if stores_suit and 2 * sum(count for _, count in whole) >= sum(count for _, count in moving):
                break
            width //= 2
        return width

    def is_far(self, buffer: ir.Buffer) -> bool:
        """Whether it is in the device's memory, and not a block's."""
        program = self.schedule.program
        return buffer in program.inputs + program.outputs or ir.Allocate(buffer) in program.body

    def _typical_sizes(self) -> dict[ir.Var, ir.Expr]:
        return {size: ir.Const(value) for size, value in self.schedule.program.sizes}

    def copy_width(self, value: ir.Expr, loop: ir.For) -> int:
        """For how many of the loop's iterations one access could copy a value. 0 if it has to be computed."""
        if not (copy := masked_load(value)):
            return 0
        (load, tests), width = copy, VECTOR_BYTES // value.dtype.size

        def is_alike(test: ir.Expr) -> bool:
            distance = linear.as_negative(test)
            is_fixed = _LANE not in variables(self._by_lane(test, loop, width))
            return is_fixed or (distance is not None and self._is_aligned_index(distance, loop, width))

        while width > 1 and not (self._is_aligned(load, loop, width) and all(map(is_alike, tests))):
            width //= 2
        return width

    def _is_aligned(self, access: Access, loop: ir.For, width: int) -> bool:
        return self._is_aligned_index(linear.offset(access.buffer, access.indices), loop, width)

    def _is_shared_by_lanes(self, access: Access, loop: ir.For, width: int) -> bool:
        """Whether one short load serves them all, as for packed weights and their scales."""
        if not isinstance(access, ir.Load) or touched(access.indices):
            return False
        offset = self._by_lane(linear.offset(access.buffer, access.indices), loop, width)
        run = packed_run(offset, _LANE, width)
        return remainders(run[0], width // run[1]) == {0} if run else _LANE not in variables(offset)

    def _is_aligned_index(self, index: ir.Expr, loop: ir.For, width: int) -> bool:
        index = self._by_lane(index, loop, width)
        return linear.slope(index, _LANE) == build.ONE and remainders(linear.sub(index, _LANE), width) == {0}

    def _by_lane(self, expr: ir.Expr, loop: ir.For, width: int) -> ir.Expr:
        groups = ir.For(_GROUP, build.ZERO, ir.Const(self.trips(loop)), ())
        ranges = self._ranges.within(groups, ir.For(_LANE, build.ZERO, ir.Const(width), ()))
        position = {loop.var: linear.add(loop.start, linear.mul(_GROUP, width), _LANE)}
        return simplify_expr(substitute(substitute(expr, position), self._typical_sizes()), ranges)
