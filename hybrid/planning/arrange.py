"""Brings the many ways to write a contraction to one arrangement: its free loops outside its reduction loops."""

from collections.abc import Callable

from hybrid.analysis.contractions import free_loops, reread_each_other
from hybrid.analysis.places import loops_on, statement_paths
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import allocated, bounds_of, find, variables
from hybrid.planning.schedule import Schedule, give_up
from hybrid.transforms.rewrites import Rectify, Tighten


def arrange(schedule: Schedule) -> None:
    _arrange(schedule, lambda: schedule.program.body, row=None)


def arrange_within(schedule: Schedule, row: str) -> None:
    """For a loop whose iterations will be taken in blocks. What is private to one then varies with the loop, and
    may grow to hold a value for each term.
    """
    _arrange(schedule, lambda: (schedule.loop(row),), row)


def _arrange(schedule: Schedule, block: Callable[[], ir.Block], row: str | None) -> None:
    tried: set[tuple[str, ...]] = set()
    while nest := next((nest for nest in _misplaced_reductions(block(), row) if nest not in tried), None):
        tried.add(nest)
        with schedule.attempt():
            _move_reduction_inward(schedule, nest, may_expand=row is not None)


def _misplaced_reductions(block: ir.Block, row: str | None) -> list[tuple[str, ...]]:
    """For each contraction, the loops from one of its reduction loops inward, if a free loop is among them."""
    found, private = [], allocated(block)
    for stmt, path in statement_paths(block):
        loops = loops_on(path)
        if not isinstance(stmt, ir.Update) or any(loop.fixed for loop in loops):
            continue
        loads, free = find(stmt.value, ir.Load), free_loops(stmt, path)
        uses = [variables(load) | ({ir.Var(row)} if row and load.buffer in private else set()) for load in loads]
        if reread_each_other(uses, (loop.var for loop in free)):
            outside = loops[: loops.index(free[-1])]
            misplaced = (at for at, loop in enumerate(outside) if loop not in free and loop.name != row)
            found += [tuple(loop.name for loop in loops[at:]) for at in misplaced]
    return found


def _move_reduction_inward(schedule: Schedule, nest: tuple[str, ...], may_expand: bool) -> None:
    names = list(nest)
    if is_triangular := any(var.name in names for var in variables(bounds_of(map(schedule.loop, names)))):
        schedule.apply(Rectify(names[0]))
    private = allocated(schedule.loop(names[0]).body)
    for depth in reversed(range(len(names) - 1)):
        pieces = schedule.distribute(names[depth])
        names[depth] = schedule.holding(pieces, names[depth + 1])
    if not (may_expand or private <= allocated(schedule.program.body)):
        give_up("a temporary would need an element for every iteration")
    loops = [schedule.loop(name) for name in names]
    free = variables([index for update in find(loops[-1], ir.Update) for index in update.indices])
    order = [loop.name for loop in sorted(loops, key=lambda loop: loop.var not in free)]
    schedule.reorder(order)
    if is_triangular:
        schedule.apply(Tighten(order[0]))
