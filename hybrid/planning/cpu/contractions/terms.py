"""Makes each term of a contraction cheaper, before its tile is chosen."""

from hybrid.analysis.places import band, loops_on, statement_paths
from hybrid.ir import build
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import find, loops_in, touched, variables
from hybrid.planning.cpu.costs import CpuCosts
from hybrid.planning.schedule import Schedule, outermost_loops
from hybrid.transforms.rewrites import GroupTerms, Simplify, VersionOnNan
from hybrid.transforms.rewrites.dot_products import small_factors
from hybrid.transforms.rewrites.versioning import extrema_of

_SMALL_SHARE = 1 / 16  # of the work, that looking through the operands may add
_WORTH_TWO_VERSIONS = 20  # times the work that is worth threads


def cheapen(schedule: Schedule, costs: CpuCosts, name: str) -> list[str]:
    """Gives the nests that this adds, which still need a plan."""
    before = {loop.name for loop in loops_in(schedule.program.body)}
    _screen(schedule, costs, name)
    _group(schedule, costs, name)
    return [loop.name for loop in _new_nests(schedule.program.body, before)]


def split_groups(schedule: Schedule, costs: CpuCosts, name: str) -> str:
    """A loop that picks an operand by `f // 32`, as a grouped convolution does, rereads it within each group.

    Gives the nest's outermost loop.
    """
    terms = [update.value for update in find(schedule.loop(name), ir.Update)]
    quotients = [op.args for op in find(find(terms, ir.Load), ir.Op) if op.name == "floordiv"]
    for loop in schedule.leading_parallel(schedule.band(name)) if quotients else ():
        match list({divisor for value, divisor in quotients if value == loop.var}):
            case [ir.Const(int(size))] if 1 < size < costs.trips(loop) and loop.start == build.ZERO:
                groups, _ = schedule.split(loop.name, size, "group")
                schedule.apply(Simplify(groups))
                name = groups if name == loop.name else name
    return name


def _new_nests(block: ir.Block, before: set[str]) -> list[ir.For]:
    nests = outermost_loops(block)
    return [new for nest in nests for new in (_new_nests(nest.body, before) if nest.name in before else [nest])]


def _screen(schedule: Schedule, costs: CpuCosts, name: str) -> None:
    """A minimum that keeps NaN takes three instructions, and one that need not takes one."""
    nest = schedule.loop(name)
    if updates := extrema_of(nest):
        cycles, machine = costs.best((nest,)), costs.machine
        looking = sum(map(costs.bytes, touched([update.value for update in updates]))) / machine.vector_bytes
        if looking < cycles * _SMALL_SHARE and cycles > _WORTH_TWO_VERSIONS * machine.launch_cycles:
            schedule.tries(VersionOnNan(name, schedule.fresh(f"{name}_careful")))


def _group(schedule: Schedule, costs: CpuCosts, name: str) -> None:
    """Small integers go through dot-product instructions, along the longest loop of their sum that allows it."""
    for stmt, path in statement_paths((schedule.loop(name),)):
        if not isinstance(stmt, ir.Update) or not (around := loops_on(path)):
            continue
        # The reduction is the longest perfect nest around the update that leaves its cell where it is.
        nests = (loops for loop in around[1:] if (loops := band(loop))[-1] is around[-1])
        loops = next((loops for loops in nests if not variables(stmt.indices) & {loop.var for loop in loops}), [])
        if loops and small_factors(stmt, {loop.var for loop in loops}):
            along = max(loops, key=costs.trips)
            sizes = (size for size in (4, 2) if size <= min(costs.machine.dot_terms, costs.trips(along)))
            any(schedule.tries(GroupTerms(name, loops[0].name, along.name, size)) for size in sizes)
