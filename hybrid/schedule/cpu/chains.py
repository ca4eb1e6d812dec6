"""Plans a nest around a chain: a loop in which each iteration waits for the one before.

One chain can use neither the lanes nor the pipelines, so several run side by side. They are independent rows if there
are any. Otherwise they are neighbouring rows of a table, each a little behind the one above.
"""

from collections.abc import Callable

from hybrid.analysis.limits import tightest_range
from hybrid.analysis.places import loops_on
from hybrid.ir import linear
from hybrid.ir import nodes as ir
from hybrid.ir.nodes import LoopKind
from hybrid.ir.traversal import allocated, loops_in, variables
from hybrid.schedule.cpu.costs import Costs, power_of_two_below
from hybrid.schedule.cpu.crossing import crossed_tensors, turn_crossed
from hybrid.schedule.cpu.threads import Sharing, mark_shared, pays, share_out
from hybrid.schedule.rewrites import Expand, Group, SetKind
from hybrid.schedule.rewrites.regrouping import leaves, torn_buffers
from hybrid.schedule.rewrites.search import as_search
from hybrid.schedule.schedule import Schedule, give_up, outermost_loops

_JAMMED_ROWS = 4  # more would overfill a set of the L1 cache, where rows are a whole number of pages long
_WAVE_ROWS = 8
_FEWEST_LANES = 4
_SHORTEST_CHAIN = 16  # the processor overlaps shorter ones by itself
_TURN_CYCLES = 8  # for each register that is transposed
_MOST_SCRATCH = 8  # times the L2 cache
_HEAVY = 16  # cycles in a link that is worth gathering its operands for
_LONGEST_LAG = 3


class Chains:
    def __init__(self, schedule: Schedule, costs: Costs, plan_plain: Callable[[str, bool], None]) -> None:
        """`plan_plain` is for the nests that these rules make."""
        self._schedule, self._costs, self._plan_plain = schedule, costs, plan_plain

    def plan(self, name: str, threads: bool) -> bool:
        """Gives whether the nest is now planned."""
        if loops_in(self._schedule.loop(name).body):
            for rule in (self._rows_in_lanes, self._rows_jammed, self._waves):
                with self._schedule.attempt():
                    rule(name, threads)
                    return True
        return False

    def _is_chain(self, loop: ir.For) -> bool:
        return not as_search(loop) and any(each.reducer is None for each in self._schedule.carried(loop))

    def _rows(self, name: str) -> list[str]:
        """The independent loops around a chain, moved to the top of the nest. No tensor is contiguous along them."""
        schedule = self._schedule
        loops = schedule.band(name)
        if not any(map(self._is_chain, loops_in(loops[:1]))):
            give_up("nothing waits")
        rows = [loop for loop in loops if schedule.is_parallel(loop)]
        if not rows or any(self._runs_along(loop) for loop in rows):
            give_up("it has no independent rows, or they already make a vector axis")
        schedule.reorder([loop.name for loop in (*rows, *(loop for loop in loops if loop not in rows))])
        if not any(map(self._is_chain, loops_in(schedule.loop(rows[-1].name).body))):
            give_up("nothing in a row waits")
        return [loop.name for loop in rows]

    def _runs_along(self, loop: ir.For) -> bool:
        stores = [each for each in self._costs.memory_accesses(loop.body) if not isinstance(each, ir.Load)]
        is_contiguous = any(self._costs.stride(store, loop.var) == 1 for store in stores)
        has_own_tensors = any(buffer.shape for buffer in allocated(loop.body))
        return is_contiguous and not has_own_tensors and not crossed_tensors(loop, {loop.var})

    def _rows_in_lanes(self, name: str, threads: bool) -> None:
        """A group of rows works on transposed copies of its tensors."""
        schedule, costs = self._schedule, self._costs
        *outer, row = self._rows(name)
        loop, before = schedule.loop(row), costs.best((schedule.loop(row),))
        lanes, tasks = costs.lanes(loop.body), costs.trips(*map(schedule.loop, outer))
        threads = threads and pays(costs, tasks * before)
        for_threads = costs.trips(loop) * tasks // costs.machine.threads if threads else lanes
        width = min(lanes, power_of_two_below(min(costs.trips(loop), max(for_threads, _FEWEST_LANES))))
        if width < min(lanes, _FEWEST_LANES):
            give_up("it has too few rows")
        groups, members = schedule.split(row, width, "group", "lane")
        turn_crossed(schedule, members, {ir.Var(members)})
        turned = sum(costs.bytes(each) for each in self._own_tensors(groups))
        for buffer in self._own_tensors(members):
            schedule.apply(Expand(members, buffer.name, len(buffer.shape)))
        scratch = sum(map(costs.bytes, self._own_tensors(groups)))
        turning = _TURN_CYCLES * turned / costs.machine.vector_bytes * (1 + (scratch > costs.machine.l2_bytes))
        after = costs.trips(schedule.loop(groups)) * (costs.as_vector_axis(schedule.loop(members)) + turning)
        if after >= before or scratch > _MOST_SCRATCH * costs.machine.l2_bytes:
            give_up("the copies cost more than the lanes gain")
        copies = [loop.name for loop in outermost_loops(schedule.loop(groups).body) if loop.name != members]
        for inner in loops_in(schedule.loop(members).body):
            schedule.hold_cells(inner.name)
        schedule.apply(SetKind(members, LoopKind.VECTOR, width))
        for copy in copies:
            self._plan_plain(copy, False)
        mark_shared(schedule, costs, [*outer, groups] if threads else [], tasks * after)

    def _own_tensors(self, name: str) -> list[ir.Buffer]:
        return [
            stmt.buffer
            for stmt in self._schedule.loop(name).body
            if isinstance(stmt, ir.Allocate) and stmt.buffer.shape
        ]

    def _rows_jammed(self, name: str, threads: bool) -> None:
        schedule, costs = self._schedule, self._costs
        *outer, row = self._rows(name)
        loop = schedule.loop(row)
        innermost = [each for each in loops_in(loop.body) if not loops_in(each.body)]
        if not all(self._is_chain(each) and costs.trips(each) >= _SHORTEST_CHAIN for each in innermost):
            give_up("it has other work than long chains")
        if costs.trips(loop) < _JAMMED_ROWS or any(costs.best(each.body) > _HEAVY for each in innermost):
            give_up("it has too few rows, or a link has enough to overlap within itself")
        groups, members = schedule.split(row, _JAMMED_ROWS, "group", "row")
        names = [*outer, groups]
        sharing = share_out(schedule, costs, names) if threads else Sharing(names)
        schedule.apply(SetKind(members, LoopKind.JAM, _JAMMED_ROWS))
        mark_shared(schedule, costs, sharing.shared, sharing.cycles)

    def _waves(self, name: str, threads: bool) -> None:
        """A band of rows goes by diagonals, whose cells do not wait for one another."""
        schedule, costs = self._schedule, self._costs
        *outer, row = schedule.band(name)
        if not loops_in(row.body):
            row = outer.pop()
        (chain, *others), rows = loops_in(row.body), _WAVE_ROWS
        if others or not (self._is_chain(row) and self._is_chain(chain)) or chain not in row.body:
            give_up("it is not a table")
        if costs.best(chain.body) > _HEAVY:
            rows = max(rows, costs.lanes(chain.body))
        if costs.trips(row) < rows or costs.trips(chain) < 4 * rows or row.var in variables((chain.start, chain.stop)):
            give_up("it is small, or not a rectangle")
        names = [loop.name for loop in outer]
        sharing = share_out(schedule, costs, names) if threads else Sharing(names)
        _, members = schedule.split(row.name, rows, "band", "row")
        if not any(self._skews(members, chain.name, lag) for lag in range(1, _LONGEST_LAG + 1)):
            give_up("a row needs too much of the one above")
        self._plan_plain(members, False)
        mark_shared(schedule, costs, sharing.shared, sharing.cycles)

    def _skews(self, rows: str, chain: str, lag: int) -> bool:
        with self._schedule.attempt():
            self._skew(rows, chain, lag)
            if self._is_chain(self._schedule.loop(rows)):
                give_up("the cells of a wave still wait for one another")
            return True
        return False

    def _skew(self, rows: str, name: str, lag: int) -> None:
        """What stands before the chain or after it takes the step before its first or after its last."""
        schedule = self._schedule
        (nest, place), chain = schedule.find(rows), schedule.loop(name)
        sites, step = [], linear.sub(chain.start, 1)
        for _, path in leaves((nest,)):
            is_link = any(loop.name == name for loop in loops_on(path))
            sites.append((linear.add(linear.mul(nest.var, lag), chain.var if is_link else step), path))
            step = chain.stop if is_link else step
        keys, reach = tuple(key for key, _ in sites), tightest_range(place, sites) or give_up("it has no known limits")
        for buffer, _ in torn_buffers(nest, keys):
            schedule.apply(Expand(rows, buffer.name))
        schedule.apply(Group(rows, keys, *reach, 1, schedule.fresh(f"{name}_wave")))
