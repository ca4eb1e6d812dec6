"""Has a nest work on copies, in shared memory, of the tiles of tensors that it uses."""

import math
from collections.abc import Iterable

from hybrid.analysis.places import loops_on
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import accesses, allocated, loops_in, variables, vars_of
from hybrid.planning.gpu.costs import GpuCosts
from hybrid.planning.gpu.nests import Kinds, fixed_bytes, loops_at, names_of
from hybrid.planning.gpu.phases import spread_cyclically
from hybrid.planning.schedule import give_up
from hybrid.transforms.rewrites import Relayout, Stage

BANK = 4  # bytes


def stage_tiles(costs: GpuCosts, name: str, buffers: Iterable[ir.Buffer], threads: int, lag: int = 0) -> Kinds:
    """A tensor whose tile cannot be copied, or does not fit, stays where it is. Gives the kinds for the copying.

    Neighbouring threads of the nest are to be in neighbouring rows of a tile, each `lag` columns behind the last. The
    rows are padded so that those elements are in different banks.
    """
    schedule, kinds = costs.schedule, []
    around = loops_on(schedule.find(name)[1].path)[-1].name
    for buffer in buffers:
        with schedule.attempt():
            nest, before = schedule.loop(name), schedule.loop(around).body
            columns = zip(*(use.indices for use in accesses(nest, buffer)), strict=True)
            axes = tuple(axis for axis, at in enumerate(columns) if variables(at) & vars_of(loops_in((nest,))))
            schedule.apply(Stage(name, buffer.name, copy := schedule.fresh(f"{buffer.name}_tile"), axes, tight=True))
            body = schedule.loop(around).body
            tile = next(each for each in allocated(body) if each.name == copy)
            if fixed_bytes(allocated(body)) > costs.target.shared_bytes * 3 // 4:
                give_up("shared memory is full")
            if len(axes) > 1:
                rows, *rest = map(costs.typical, tile.shape)
                unit = max(1, BANK // tile.dtype.size)
                padding = (unit + lag - math.prod(rest)) % (2 * unit)
                schedule.apply(Relayout(around, copy, (rows, math.prod(rest)), (0, 1), padding))
            copying = [each for each in names_of(loops_at(body)) if each not in names_of(loops_at(before))]
            kinds += [
                step for each in copying for step in spread_cyclically(costs, names_of(schedule.band(each)), threads)
            ]
    return kinds
