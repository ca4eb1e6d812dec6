"""How a nest that streams through memory uses the caches: long contiguous runs, rows that share loads, prefetching."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from hybrid.analysis.lockstep import SHUFFLED_STRIDE, has_exits, varying_in
from hybrid.analysis.places import access_paths, loops_on, statement_paths
from hybrid.ir import build, linear, traversal
from hybrid.ir import nodes as ir
from hybrid.ir.rebuilding import substitute, transform
from hybrid.ir.traversal import Access, accesses, find, loops_in, may_fault, statements, touched, variables, written
from hybrid.planning.costs import CpuCosts, is_reread
from hybrid.planning.schedule import Schedule
from hybrid.planning.targets import CACHE_LINE, PAGE, Machine
from hybrid.transforms.rewrites import Collapse, NonTemporal, Prefetch
from hybrid.transforms.rewrites.kinds import control_obstacle
from hybrid.transforms.rewrites.search import as_search

_MISS = 4  # how much more a step costs in a tensor that does not stay in cache
ROWS = Machine.jammed_rows
_LEAST_SHARED = 0.25  # of the cycles that go to vector loads and stores
_LARGEST = 250  # nodes in a body that is written out for each row
_WIDEST_WINDOW = 7
_LEAST_WORK = 2  # launches' worth of cycles, below which more code would only slow the compiler
_FEWEST_GROUPS = 4  # of rows, for each thread
_ROWS_IN_CACHE = 8
_SHORT_RUN = 1024  # bytes
_ROWS_AHEAD = 16


def move_innermost(schedule: Schedule, costs: CpuCosts, names: list[str], axis: str) -> list[str]:
    """Of the other loops, the longer one's steps through memory are, the further out it goes."""
    accesses = costs.memory_accesses(schedule.loop(names[-1]).body)

    def reach(name: str) -> int:
        total = 0
        for access in accesses:
            stride = costs.stride(access, ir.Var(name))
            step = PAGE if stride is None else min(abs(stride) * access.buffer.dtype.size, PAGE)
            total += step * (_MISS if costs.bytes(access.buffer) > costs.target.l2_bytes // 2 else 1)
        return total

    others = [name for name in names if name != axis]
    order = schedule.try_reorder([*sorted(others, key=reach, reverse=True), axis], [*others, axis])
    schedule.reorder(order)
    return order


def move_fields_inside(schedule: Schedule, costs: CpuCosts, names: list[str], axis: str) -> list[str] | None:
    """A short loop that fills the gaps between the axis's stores, as over a pixel's channels, goes inside it."""
    accesses = costs.memory_accesses(schedule.loop(names[-1]).body)
    for name in names[: names.index(axis)] if axis == names[-1] else ():
        fills = any(fills_gaps(costs, schedule.loop(name), access, ir.Var(axis)) for access in accesses)
        if fills and (order := schedule.try_reorder([*(other for other in names if other != name), name])):
            return order
    return None


def fills_gaps(costs: CpuCosts, loop: ir.For, access: Access, axis: ir.Var) -> bool:
    count = linear.extent(loop)
    if not (isinstance(access, ir.Store) and isinstance(count, ir.Const) and 1 < count.value <= SHUFFLED_STRIDE):
        return False
    return (costs.stride(access, loop.var), costs.stride(access, axis)) == (1, count.value)


def join_rows(schedule: Schedule, names: list[str], suits: Callable[[ir.For], bool], longest: float) -> list[str]:
    """Rows of up to `longest` iterations that follow one another in memory become one long row."""
    while len(names) > 1:
        outer, inner = schedule.loop(names[-2]), schedule.loop(names[-1])
        length = linear.extent(inner)
        if not (isinstance(length, ir.Const) and length.value <= longest and suits(outer)):
            break
        loop_var = ir.Var(schedule.fresh(f"{outer.name}_{inner.name}"))
        position = {outer.var: build.op("floordiv", loop_var, length), inner.var: build.op("mod", loop_var, length)}
        search = as_search(inner)
        vectorised = substitute((*search.prelude, search.score) if search else inner.body, position)
        if not (_only_addresses(vectorised, loop_var) and schedule.tries(Collapse(outer.name, loop_var.name))):
            break
        names = [*names[:-2], loop_var.name]
    return names


def _only_addresses(nodes: tuple[ir.Expr | ir.Stmt, ...], loop_var: ir.Var) -> bool:
    """Whether the loop variable is used only in accesses that it moves by even steps."""

    def without_address(node: ir.Expr | ir.Stmt) -> ir.Expr | ir.Stmt:
        if isinstance(node, Access) and linear.slope(linear.offset(node.buffer, node.indices), loop_var) is not None:
            return replace(node, indices=())
        return node

    return loop_var not in variables(transform(nodes, without_address))


def gains_from_jam(schedule: Schedule, costs: CpuCosts, rows: ir.For, axes: Sequence[ir.For]) -> bool:
    """For a loop that holds the vector loops `axes`."""
    machine = costs.target
    around = [*loops_on(schedule.find(rows.name)[1].path), rows]
    if costs.trips(rows) < ROWS or costs.trips(*around) < ROWS * _FEWEST_GROUPS * machine.threads:
        return False
    if control_obstacle(rows, ir.LoopKind.JAM) or has_exits(rows.body) or may_fault(rows):
        return False
    if any(isinstance(stmt, ir.If) and rows.var in variables(stmt.condition) for stmt in statements(rows.body)):
        return False  # each row would go its own way
    if traversal.node_count(rows) > _LARGEST or any(rows.var in variables((axis.start, axis.stop)) for axis in axes):
        return False
    traffic = [_traffic(schedule.program, costs, rows, axis) for axis in axes]
    total = sum(cycles for cycles, _ in traffic)
    is_large = total * costs.trips(*around) >= _LEAST_WORK * machine.launch_cycles
    passes = [(cycles, shared) for cycles, shared in traffic if cycles > total / (4 * len(axes))]
    shares = all(shared >= _LEAST_SHARED * cycles for cycles, shared in passes)
    return is_large and shares and not schedule.is_ordered(rows)


def is_window(loop: ir.For) -> bool:
    """Whether it is short enough to be written out."""
    return isinstance(count := linear.extent(loop), ir.Const) and count.value <= _WIDEST_WINDOW


def _overlap(costs: CpuCosts, element: ir.Load, rows: ir.For, window: ir.For) -> float:
    """The share of a window that the next row's covers too."""
    step, inner = costs.stride(element, rows.var), costs.stride(element, window.var)
    if not (is_window(window) and step and inner) or step % inner:
        return 0
    return max(0, 1 - abs(step // inner) / costs.trips(window))


def _traffic(program: ir.Program, costs: CpuCosts, rows: ir.For, axis: ir.For) -> tuple[float, float]:
    """The cycles of one row's vector loads and stores, and those of the loads that the row before has made too."""
    varying, lanes = varying_in(axis), costs.lanes(axis.body)
    vectors = ((use, path) for use, path in access_paths(axis.body) if costs.stride(use, axis.var) != 0)
    sites = {ir.Load(use.buffer, use.indices): loops_on(path) for use, path in vectors}
    changing = written(program.body)
    has_stores = any(element.buffer in changing for element in sites)
    if len(axis.body) == 1 and isinstance(axis.body[0], ir.Store):
        changing = written(axis.body)  # otherwise LLVM cannot keep a load across the stores of the row before
    sums = {ir.Load(update.buffer, update.indices) for update in find(axis, ir.Update)}
    total = shared = 0.0
    for element, inner in sites.items():
        cycles = costs.trips(axis, *inner) / lanes * costs.own(element, varying, lanes)
        total += cycles
        # Beside a stream of stores, a row that is always the same, such as a bias, costs nothing to load again.
        is_free = has_stores and costs.stride(element, rows.var) == 0 and costs.stride(element, axis.var) == 1
        if element in sums and costs.stride(element, rows.var) == 0:
            shared += cycles
        elif element.buffer not in changing and not is_free:
            overlaps = (_overlap(costs, element, rows, loop) for loop in inner)
            shared += cycles * (1 if is_reread(element, rows, list(sites)) else max(overlaps, default=0))
    return total, shared


def _overflows_caches(costs: CpuCosts, buffer: ir.Buffer) -> bool:
    return costs.bytes(buffer) >= costs.target.l3_bytes * costs.target.threads


def streams_rows(costs: CpuCosts, store: ir.Store, rows: ir.Var) -> bool:
    """Whether the store should go past the caches, in rows that each start a line."""
    row_bytes = (costs.stride(store, rows) or 1) * store.buffer.dtype.size
    return _overflows_caches(costs, store.buffer) and row_bytes % CACHE_LINE == 0


def write_past_caches(schedule: Schedule, costs: CpuCosts) -> None:
    """An output that one vector loop writes goes past the caches, which saves reading each line first."""
    program = schedule.program
    large = [output for output in program.outputs if _overflows_caches(costs, output)]
    writers: dict[ir.Buffer, list[tuple[ir.Store, ir.For]]] = defaultdict(list)
    for stmt, path in statement_paths(program.body) if large else ():
        if isinstance(stmt, ir.Store) and stmt.buffer in large:
            writers[stmt.buffer] += [(stmt, loop) for loop in loops_on(path) if loop.kind is ir.LoopKind.VECTOR]
    for output in large:
        match writers[output]:
            case [(store, axis)] if len(accesses(program.body, output)) == 1 and costs.stride(store, axis.var) == 1:
                schedule.apply(NonTemporal(axis.name, output.name))


def prefetch_next_rows(schedule: Schedule, costs: CpuCosts) -> None:
    _prefetch_between_passes(schedule, costs)
    _prefetch_short_runs(schedule, costs)


def _prefetch_between_passes(schedule: Schedule, costs: CpuCosts) -> None:
    """Memory would idle while a row is gone over again, so the passes fetch the next row of each large tensor.

    Where they can, they leave that to a pass which is not itself waiting for this row.
    """
    machine, program = costs.target, schedule.program
    streamed = {store.buffer for store in find(program.body, ir.Store) if store.streaming}
    arguments = (each for each in program.inputs + program.outputs if each not in streamed)
    large = [each for each in arguments if costs.bytes(each) > machine.l2_bytes * machine.threads]
    for rows in loops_in(program.body) if large else ():
        vectors = (stmt for stmt in rows.body if isinstance(stmt, ir.For) and stmt.kind is ir.LoopKind.VECTOR)
        passes = [each for each in vectors if not (loops_in(each.body) or touched(each.start))]
        for buffer in large if passes[1:] else ():
            uses = [(each, use) for each in passes for use in accesses(each, buffer)[:1]]
            for loop, use in uses[:2][-1:]:
                count = rows.width if rows.kind is ir.LoopKind.JAM else 1
                step, size = costs.stride(use, rows.var), count * costs.trips(loop) * buffer.dtype.size
                if step and costs.stride(use, loop.var) == 1 and size <= machine.l3_bytes // _ROWS_IN_CACHE:
                    schedule.apply(Prefetch(loop.name, buffer.name, count * step))


def _prefetch_short_runs(schedule: Schedule, costs: CpuCosts) -> None:
    """Packing takes a few lines from each of many rows: too little for the processor's own prefetcher to follow."""
    for stmt, path in statement_paths(schedule.program.body):
        match stmt:
            case ir.For(kind=ir.LoopKind.VECTOR, body=(ir.Store(value=ir.Load() as load),)):
                is_far = costs.bytes(load.buffer) > costs.target.l2_bytes and costs.stride(load, stmt.var) == 1
                run = costs.trips(stmt)
                for loop in reversed(loops_on(path)) if is_far else ():
                    if (step := costs.stride(load, loop.var)) is not None and 0 <= step <= run:
                        run += step * (costs.trips(loop) - 1)
                        continue
                    is_short = run * load.dtype.size <= _SHORT_RUN and costs.trips(loop) >= 4 * _ROWS_AHEAD
                    if step and is_short and loop.kind is ir.LoopKind.SERIAL:
                        schedule.apply(Prefetch(stmt.name, load.buffer.name, _ROWS_AHEAD * step))
                    break
