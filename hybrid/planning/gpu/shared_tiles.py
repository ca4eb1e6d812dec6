"""Brings a contraction's operands into shared memory, some stages ahead of their use."""

from collections.abc import Callable

from hybrid.analysis.contractions import masked_load, matrix_factors, shared_operands
from hybrid.ir import nodes as ir
from hybrid.ir.generations import NARROWEST_ASYNC_COPY
from hybrid.ir.traversal import allocated, find, loops_in, touched, variables
from hybrid.planning.gpu.costs import GpuCosts
from hybrid.planning.gpu.nests import Kinds, fixed_bytes, is_constant, loops_at
from hybrid.planning.gpu.phases import spread_cyclically
from hybrid.planning.gpu.tiles import Tile
from hybrid.planning.schedule import give_up
from hybrid.planning.targets import VECTOR_BYTES
from hybrid.transforms.rewrites import Pad, Pipeline, Relayout, SetKind

_TERMS_AT_ONCE = 8  # that a warp turns; with more, two of its threads would store to one bank
_USUAL_STAGES = 4


class SharedTiles:
    def __init__(self, costs: GpuCosts, tile: Tile, steps: str, room: int, is_far: Callable[[ir.Buffer], bool]) -> None:
        """`steps` is the loop over stages of terms, and `room` the bytes of shared memory that they may take."""
        self._costs, self._schedule, self._tile, self._steps, self._room = costs, costs.schedule, tile, steps, room
        self._is_far = is_far
        self.names: set[str] = set()  # of the tensors in shared memory that the terms read
        self._direct: set[str] = set()  # those of them that need not pass through registers

    def stage(self, rows: str, columns: str, terms: str) -> Kinds:
        """An operand that cannot be staged is read where it is. Gives the kinds for the nests that copy."""
        schedule, kinds, count = self._schedule, [], 0
        for side, other in ((rows, columns), (columns, rows)):
            for operand in self._operands(rows, terms, ir.Var(side), ir.Var(other)):
                with schedule.attempt():
                    if isinstance(operand, ir.Load) and not self._is_far(operand.buffer):
                        self.names.add(operand.buffer.name)
                    else:
                        kinds += self._copy(rows, operand, side, terms)
                    count += 1
        if self._tile.on_tensor_cores and count < 2:
            give_up("the tensor cores' operands cannot be staged")
        return kinds

    def _operands(self, nest: str, terms: str, along: ir.Var, across: ir.Var) -> list[ir.Expr]:
        """A test of where a term lies, as at the border of a padded image, is worked out ahead too."""
        body = self._schedule.loop(terms).body
        if self._tile.on_tensor_cores:
            operands = list(matrix_factors(body) or ())
        else:
            operands = shared_operands(self._schedule.loop(nest), body, along, across)
            operands += [branch.condition for branch in find(body, ir.If) if not touched(branch.condition)]
        return [each for each in operands if variables(each) & {along, across, ir.Var(terms)} == {along, ir.Var(terms)}]

    def _stage_bytes(self) -> float:
        return fixed_bytes(allocated(self._schedule.loop(self._steps).body))

    def _copy(self, before: str, operand: ir.Expr, side: str, terms: str) -> Kinds:
        """Neighbouring threads read neighbouring elements.

        Each row of the tile is padded by one vector, so that the eight rows of an `ldmatrix` lie in different banks.
        """
        schedule, costs = self._schedule, self._costs
        loads = [load for load in find(operand, ir.Load) if load.indices]
        down, along = (sum(costs.waste(load, ir.Var(name)) for load in loads) for name in (side, terms))
        fastest_last = (side, terms) if along < down else (terms, side)
        layout = fastest_last if self._tile.on_tensor_cores else (terms, side)
        width = self._direct_width(operand, fastest_last[-1], is_turned=layout != fastest_last)
        step = schedule.pack(before, operand, layout, f"{loads[0].buffer.name if loads else 'test'}_tile")
        schedule.apply(step)
        extents = tuple(costs.trips(schedule.loop(name)) for name in layout)
        schedule.apply(Relayout(self._steps, step.buffer, extents, (0, 1), VECTOR_BYTES // operand.dtype.size))
        if self._stage_bytes() > self._room:
            give_up("shared memory is full")
        fill = [step.twin(name) for name in fastest_last]
        schedule.reorder(fill)
        if layout != fastest_last and extents[0] > _TERMS_AT_ONCE:
            groups, fill[1] = schedule.split(fill[1], _TERMS_AT_ONCE, "group", "term")
            fill.insert(0, groups)
            schedule.reorder(fill)
        kinds = spread_cyclically(costs, fill, self._tile.threads, width)
        for each in kinds:
            if not is_constant(schedule.loop(each.loop)):
                schedule.apply(Pad(each.loop))
        self.names.add(step.buffer)
        self._direct |= {step.buffer} if width else set()
        return kinds

    def _direct_width(self, operand: ir.Expr, name: str, is_turned: bool) -> int | None:
        """The elements in each asynchronous copy, if this GPU can copy the operand so."""
        costs, loop = self._costs, self._schedule.loop(name)
        if not (
            costs.target.generation.async_copies and (copy := masked_load(operand)) and self._is_far(copy[0].buffer)
        ):
            return None
        width = 1 if is_turned or not is_constant(loop) else min(costs.copy_width(operand, loop), costs.trips(loop))
        return width if width * operand.dtype.size >= NARROWEST_ASYNC_COPY else None

    def pipeline(self, copies: Kinds) -> Kinds:
        """Gives the kinds for the nests that fetch into registers, which are those of the nests that copy.

        Registers hold only the next stage, so more than two stages serve only the copies that are asynchronous.
        """
        schedule, steps = self._schedule, self._schedule.loop(self._steps)
        nests = loops_at(steps.body)[:-1]
        most = min(self._costs.trips(steps), int(self._room // max(1, self._stage_bytes())))
        if not nests or most < 2:
            return []
        tiles = [find(nest, ir.Store)[0].buffer.name for nest in nests]
        buffers = ["" if tile in self._direct else schedule.fresh(f"{tile}_next") for tile in tiles]
        stages = schedule.choices.size(f"stages of {self._steps}", _USUAL_STAGES if self._direct else 2, most)
        step = Pipeline(self._steps, tuple(nest.name for nest in nests), tuple(buffers), stages)
        if not schedule.tries(step):
            return []
        owner = {loop.name: buffer for nest, buffer in zip(nests, buffers, strict=True) for loop in loops_in((nest,))}
        return [
            SetKind(step.twin(owner[each.loop], each.loop), each.kind, each.width)
            for each in copies
            if owner[each.loop]
        ]
