"""Brings the operands of a contraction's next few terms into shared memory."""

from hybrid.analysis.contractions import half_factors, shared_operands
from hybrid.analysis.places import node_paths
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import allocated, find, loops_in, touched, variables
from hybrid.planning.gpu.costs import GpuCosts
from hybrid.planning.gpu.memory import fixed_bytes
from hybrid.planning.gpu.nests import Kinds, is_constant
from hybrid.planning.gpu.phases import deal
from hybrid.planning.gpu.products import Tile, loops_at
from hybrid.planning.schedule import Schedule, give_up
from hybrid.planning.targets import VECTOR_BYTES
from hybrid.transforms.rewrites import Pack, Pad, Pipeline, Relayout, SetKind

_TERMS_AT_ONCE = 8  # that a warp turns; with more, two of its threads would store to one bank


def pack(schedule: Schedule, before: str, operand: ir.Expr, axes: tuple[str, ...], name: str) -> Pack:
    nodes = (node for node, _ in node_paths((schedule.loop(before),)))
    step = Pack(before, next((at for at, node in enumerate(nodes) if node == operand), -1), axes, schedule.fresh(name))
    schedule.apply(step)
    return step


class Operands:
    def __init__(self, costs: GpuCosts, tile: Tile, steps: str, room: int) -> None:
        """`steps` is the loop over tiles of terms, and `room` the bytes of shared memory that are left."""
        self._costs, self._schedule, self._tile, self._steps, self._room = costs, costs.schedule, tile, steps, room
        self.tiles: set[str] = set()

    def stage(self, rows: str, columns: str, terms: str) -> Kinds:
        """An operand that cannot be staged is read where it is. Gives the kinds for the nests that copy."""
        schedule, kinds = self._schedule, []
        for side, other in ((rows, columns), (columns, rows)):
            for operand in self._operands(rows, terms, ir.Var(side), ir.Var(other)):
                with schedule.attempt():
                    kinds += self._copy(rows, operand, side, terms)
        if self._tile.on_tensor_cores and len(self.tiles) < 2:
            give_up("the tensor cores' operands cannot be staged")
        return kinds

    def _operands(self, nest: str, terms: str, along: ir.Var, across: ir.Var) -> list[ir.Expr]:
        """A test of where a term lies, as at the border of a padded image, is worked out ahead too."""
        body = self._schedule.loop(terms).body
        if self._tile.on_tensor_cores:
            operands = list(half_factors(body) or ())
        else:
            operands = shared_operands(self._schedule.loop(nest), body, along, across)
            operands += [branch.condition for branch in find(body, ir.If) if not touched(branch.condition)]
        return [
            each for each in operands if {along, ir.Var(terms)} <= variables(each) and across not in variables(each)
        ]

    def _copy(self, before: str, operand: ir.Expr, side: str, terms: str) -> Kinds:
        """Neighbouring threads read neighbouring cells. Each row of the tile is padded by one vector."""
        schedule, costs = self._schedule, self._costs
        loads = [load for load in find(operand, ir.Load) if load.indices]
        down, along = (sum(costs.waste(load, ir.Var(name)) for load in loads) for name in (side, terms))
        fastest_last = (side, terms) if along < down else (terms, side)
        layout = fastest_last if self._tile.on_tensor_cores else (terms, side)
        step = pack(schedule, before, operand, layout, f"{loads[0].buffer.name if loads else 'test'}_tile")
        extents = tuple(costs.trips(schedule.loop(name)) for name in layout)
        schedule.apply(Relayout(self._steps, step.buffer, extents, (0, 1), VECTOR_BYTES // operand.dtype.size))
        if fixed_bytes(allocated(schedule.loop(self._steps).body)) > self._room:
            give_up("shared memory is full")
        fill = [step.twin(name) for name in fastest_last]
        schedule.reorder(fill)
        if layout != fastest_last and extents[0] > _TERMS_AT_ONCE:
            groups, fill[1] = schedule.split(fill[1], _TERMS_AT_ONCE, "group", "term")
            fill.insert(0, groups)
            schedule.reorder(fill)
        kinds = deal(costs, fill, self._tile.threads)
        for each in kinds:
            if not is_constant(schedule.loop(each.loop)):
                schedule.apply(Pad(each.loop))
        self.tiles.add(step.buffer)
        return kinds

    def prefetch(self, copies: Kinds) -> Kinds:
        """Gives the kinds for the nests that fetch ahead, which are those of the nests that copy."""
        schedule = self._schedule
        nests = loops_at(schedule.loop(self._steps).body)[:-1]
        buffers = [schedule.fresh(f"{find(nest, ir.Store)[0].buffer.name}_next") for nest in nests]
        step = Pipeline(self._steps, tuple(nest.name for nest in nests), tuple(buffers))
        if not nests or self._costs.trips(schedule.loop(self._steps)) < 2 or not schedule.tries(step):
            return []
        owner = {loop.name: buffer for nest, buffer in zip(nests, buffers, strict=True) for loop in loops_in((nest,))}
        return [SetKind(step.twin(owner[each.loop], each.loop), each.kind, each.width) for each in copies]
