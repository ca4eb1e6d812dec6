"""Plans a closure, such as Floyd and Warshall's shortest paths: each pivot's row and column change the whole matrix.

A block of pivots cuts the matrix into three by three parts. The square where its rows and columns cross goes through
those pivots first, then the four arms, and then the four corners, which are most of the work. Each part records what
the others would have read of it at each pivot. So a corner is a contraction of two records, and every element meets
the same values as in the loop, even where a cycle has a negative length.
"""

from itertools import product

from hybrid.analysis.places import leaves, loops_on
from hybrid.analysis.regions import tightest_range
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import accesses, allocated, find, loops_in, variables, written
from hybrid.planning.gpu import nests
from hybrid.planning.gpu.costs import GpuCosts
from hybrid.planning.gpu.free_nests import PlanAll
from hybrid.planning.gpu.phases import phases
from hybrid.planning.gpu.staging import stage_tiles
from hybrid.planning.schedule import Schedule, give_up
from hybrid.planning.wavefronts import crossings, cut_out_lone_iteration
from hybrid.transforms.rewrites import Expand, Group, Separate, Split

_Part = tuple[int, ...]  # before the block's pivots, among them, or after them: on the rows, and on the columns
_AMONG = 1


def plan_closure(costs: GpuCosts, name: str, plan_all: PlanAll) -> None:
    schedule, gpu = costs.schedule, costs.target
    pivots, *sides = schedule.band(name)
    if len(sides) != 2 or loops_in(sides[1].body) or any(crossings(side) != [pivots.var] for side in sides):
        give_up("it is no closure")
    size = schedule.choices.size(f"pivots in a block of {name}", 2 * gpu.warp, 4 * gpu.warp)
    if costs.trips(pivots) <= 2 * size:
        give_up("it is small")
    blocks, steps = schedule.fresh(f"{name}_block"), schedule.fresh(f"{name}_step")
    schedule.apply(Split(name, size, blocks, steps))
    corner = linear.add(pivots.start, linear.mul(ir.Var(blocks), size))

    def thirds(loop: str) -> list[str]:
        among = schedule.cut(loop, corner, "among")
        return [loop, among, schedule.cut(among, linear.add(corner, size), "after")]

    thirds(sides[1].name)
    columns = enumerate(schedule.distribute(sides[0].name))
    parts: dict[_Part, str] = {
        (down, across): piece for across, rows in columns for down, piece in enumerate(thirds(rows))
    }
    if len(parts) != 9:
        give_up("its columns cannot be parted")
    homes = {nest: part for part, nest in parts.items()}
    for part, nest in parts.items():
        homes |= _record_operands(schedule, steps, part, nest)

    *order, last = sorted(product(range(3), repeat=2), key=lambda part: -part.count(_AMONG))
    found, owners = {}, [homes[loops_on(path)[1].name] for _, path in leaves((schedule.loop(steps),))]
    for part in order:
        tests = tuple(build.const(owner == part, build.TRUE.dtype) for owner in owners)
        schedule.apply(step := Separate(steps, tests, schedule.fresh(f"{name}_step")))
        found[part], steps, owners = steps, step.second, [owner for owner in owners if owner != part]
    found[last] = steps
    matrices = sorted(written(sides[1].body) - allocated(sides[1].body), key=lambda buffer: buffer.name)
    plan_all([nest for part, nest in found.items() if _AMONG not in part])
    for part, nest in reversed(found.items()):
        if _AMONG in part:
            _in_strips(costs, nest, part, matrices)


def _record_operands(schedule: Schedule, steps: str, part: _Part, name: str) -> dict[str, _Part]:
    """Gives the nests that record what this part reads of others, each with the part that it reads."""
    homes: dict[str, _Part] = {}
    sides, changed = schedule.band(name), written((schedule.loop(name),))
    for load in dict.fromkeys(each for each in find(sides[0], ir.Load) if each.buffer in changed and each.indices):
        moving = [side for side in sides if side.var in variables(load)]
        down, across = (at if side in moving else _AMONG for at, side in zip(part, sides, strict=True))
        if (down, across) != part:
            schedule.apply(step := schedule.pack(name, load, nests.names_of(moving), f"{load.buffer.name}_pivots"))
            schedule.apply(Expand(steps, step.buffer))
            homes[step.twin(moving[0].name)] = down, across
    return homes


def _in_strips(costs: GpuCosts, name: str, part: _Part, matrices: list[ir.Buffer]) -> None:
    """A block of threads takes the square, or a strip across an arm, through the pivots in shared memory."""
    schedule, threads = costs.schedule, costs.target.block_threads
    nest, place = schedule.find(name)
    axis = next((at - 2 for at, each in enumerate(part) if each != _AMONG), None)
    sites = [
        (build.ZERO if axis is None else next(u for u in accesses(stmt) if u.buffer in matrices).indices[axis], path)
        for stmt, path in leaves((nest,))
    ]
    reach = tightest_range(place, sites) or give_up("its elements have no known limits")
    strips = Group(name, tuple(key for key, _ in sites), *reach, costs.target.warp, schedule.fresh(f"{name}_strip"))
    schedule.apply(strips)
    kinds = stage_tiles(costs, name, matrices, threads)
    for inner in schedule.nests_in(name):
        untie(schedule, inner.name)
    nests.launch(schedule, [strips.outer], kinds + phases(costs, name, threads))


def untie(schedule: Schedule, name: str) -> bool:
    """Cuts the pivot's column and row out of a nest of two loops, where those are all that tie it together."""
    before, pieces = schedule.program, [name]
    for columns in schedule.band(name)[1:2]:
        with schedule.attempt():
            cut_out_lone_iteration(schedule, columns.name)
    with schedule.attempt():
        pieces = cut_out_lone_iteration(schedule, name)
    for piece in pieces if schedule.program is not before else ():
        schedule.distribute(piece)
    return schedule.program is not before
