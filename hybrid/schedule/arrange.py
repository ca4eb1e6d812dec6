"""Brings the many ways to write one computation to one arrangement of loops, before any target's planner looks.

Afterwards a contraction has its free loops outside its reduction loops, and what initialises or finishes each of its
results stands next to the reduction, inside the free loops.
"""

from collections.abc import Callable, Sequence
from itertools import combinations

from hybrid.analysis.places import band, loops_on, statement_paths
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import accesses, allocated, blocks, find, touched, variables, written
from hybrid.schedule.rewrites import Merge, Privatise
from hybrid.schedule.schedule import Schedule, around_loops, give_up, has_loops


def arrange(schedule: Schedule) -> None:
    _until_settled(schedule, _misplaced_reductions, _move_reduction_inward)
    _until_settled(schedule, lambda program: _neighbours(program.body), _merge)
    merged = [step.loop for step in schedule.steps if isinstance(step, Merge)]
    if merged and any(buffer.shape for buffer in allocated(schedule.program.body)):
        schedule.tries(Privatise(merged[-1]))


def _until_settled(
    schedule: Schedule,
    candidates: Callable[[ir.Program], list[tuple[str, ...]]],
    change: Callable[[Schedule, tuple[str, ...]], None],
) -> None:
    """Tries each candidate once, and looks for candidates again whenever one changes the program."""
    tried: set[tuple[str, ...]] = set()
    before = None
    while schedule.program is not before:
        before = schedule.program
        for candidate in candidates(before):
            if candidate not in tried and schedule.program is before:
                tried.add(candidate)
                with schedule.attempt():
                    change(schedule, candidate)


def _shares_operands(value: ir.Expr, first: ir.Var, second: ir.Var) -> bool:
    """Whether each of two loops rereads something that the other steps through: the mark of a contraction."""
    uses = [variables(load) for load in find(value, ir.Load)]
    return all(any(a in used and b not in used for used in uses) for a, b in ((first, second), (second, first)))


def _misplaced_reductions(program: ir.Program) -> list[tuple[str, ...]]:
    """For each contraction, the loops from one of its reduction loops inward, if a free loop is among them."""
    found = []
    for stmt, path in statement_paths(program.body):
        if not isinstance(stmt, ir.Update):
            continue
        loops, indexing = loops_on(path), variables(stmt.indices)
        # A loop whose iterations each have their own accumulators is free too.
        free = [loop.var for loop in loops if loop.var in indexing or stmt.buffer in allocated(loop.body)]
        if any(_shares_operands(stmt.value, a, b) for a, b in combinations(free, 2)):
            for position, loop in enumerate(loops):
                if loop.var not in free and any(inner.var in free for inner in loops[position:]):
                    found.append(tuple(inner.name for inner in loops[position:]))
    return found


def _move_reduction_inward(schedule: Schedule, nest: tuple[str, ...]) -> None:
    names = list(nest)
    private = allocated(schedule.loop(names[0]).body)
    for depth in reversed(range(len(names) - 1)):
        pieces = schedule.distribute(names[depth], around_loops)
        names[depth] = schedule.holding(pieces, names[depth + 1])
    if not private <= allocated(schedule.program.body):
        give_up("a temporary would need a cell for every iteration")
    loops = [schedule.loop(name) for name in names]
    free = variables([index for update in find(loops[-1], ir.Update) for index in update.indices])
    schedule.reorder([loop.name for loop in sorted(loops, key=lambda loop: loop.var not in free)])


def _is_map(loop: ir.For) -> bool:
    """Whether it is a perfect nest that only stores, each time to a new cell."""
    loops = band(loop)
    body = loops[-1].body
    return all(isinstance(stmt, ir.Store) and all(inner.var in stmt.indices for inner in loops) for stmt in body)


def _neighbours(block: Sequence[ir.Stmt]) -> list[tuple[str, ...]]:
    """Pairs of loops, one of them a map, where the second is the next statement to use what the first writes."""
    pairs: list[tuple[str, ...]] = []
    uses = [touched(stmt) for stmt in block]
    for position, first in enumerate(block):
        if isinstance(first, ir.For):
            made = written(first.body)
            second = next((block[at] for at in range(position + 1, len(block)) if uses[at] & made), None)
            if isinstance(second, ir.For) and (_is_map(first) or _is_map(second)):
                pairs.append((first.name, second.name))
    return pairs + [pair for stmt in block if has_loops(stmt) for inner in blocks(stmt) for pair in _neighbours(inner)]


def _merge(schedule: Schedule, pair: tuple[str, ...]) -> None:
    """Merge a map with its neighbour, level by level. Only a constant fill is worth merging part of the way."""
    earlier, later = map(schedule.loop, pair)
    map_is_first = _is_map(earlier)
    mapping, host = (earlier, later) if map_is_first else (later, earlier)
    shared = written(earlier.body) & touched(later)
    cells = [
        (a.indices, b.indices) for buffer in shared for a in accesses(host, buffer) for b in accesses(mapping, buffer)
    ]
    loops = band(mapping)
    twins = [
        loop
        for loop in loops
        if all(any(a == host.var and b == loop.var for a, b in zip(*both, strict=True)) for both in cells)
    ]
    if not _is_map(mapping) or not twins or not schedule.is_parallel(host) or not schedule.is_parallel(twins[0]):
        give_up("the loops do not step through the tensor together")
    rest = [loop.name for loop in loops if loop is not twins[0]]
    schedule.reorder([twins[0].name, *rest])
    step = Merge(host.name, twins[0].name) if map_is_first else Merge(twins[0].name, host.name)
    schedule.apply(step)
    if rest and not all(isinstance(store.value, ir.Const) for store in find(mapping, ir.Store)):
        deeper = [inner for inner in _neighbours(schedule.loop(step.loop).body) if rest[0] in inner]
        if not deeper:
            give_up("the map has loops left over")
        _merge(schedule, deeper[0])
