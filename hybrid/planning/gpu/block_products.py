"""Shares one tile of a contraction among the threads of a block.

each thread starts its accumulators
a stage of terms at a time:
    the threads start to copy a later stage's operands to shared memory
    each thread takes every term into its register tile, or each warp gives them to its tensor cores
each thread finishes its results. Those of the tensor cores pass through shared memory, to be stored as vectors
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from hybrid.analysis.contractions import is_reduction, matrix_factors
from hybrid.analysis.places import band
from hybrid.ir import nodes as ir
from hybrid.ir.nodes import LoopKind
from hybrid.ir.traversal import accesses, allocated, bounds_of, find, loops_in, results_of, touched, variables, written
from hybrid.planning.gpu.costs import GpuCosts
from hybrid.planning.gpu.nests import Kinds, collapsed_if_constant, in_registers, loops_at, names_of
from hybrid.planning.gpu.phases import spread_cyclically
from hybrid.planning.gpu.shared_tiles import SharedTiles
from hybrid.planning.gpu.tiles import Side, Tile, separable_term
from hybrid.planning.schedule import give_up
from hybrid.transforms.rewrites import PredicateLoads, Rectify, Relayout, SetKind, Skip, Split, ZeroPad
from hybrid.transforms.rewrites.kinds import MATRIX, MATRIX_BYTES
from hybrid.transforms.rewrites.plain_sums import PlainSum

_PARTS = "worker", "repeat", "element", "run"


class BlockProduct:
    """Its methods give kinds for the caller's launch. `rows` and `columns` name a perfect nest of the tile's shape."""

    def __init__(self, costs: GpuCosts, tile: Tile, holder: str, room: int, is_alone: bool = False) -> None:
        """The accumulators are allocated in the loop `holder`. The operands may take `room` bytes of shared memory.

        A block in which the product `is_alone` has no tensors of its own.
        """
        self._is_far: Callable[[ir.Buffer], bool] = (lambda buffer: bool(buffer.shape)) if is_alone else costs.is_far
        self._costs, self._schedule, self._tile, self._holder, self._room = costs, costs.schedule, tile, holder, room

    def plan(self, rows: str, columns: str) -> Kinds:
        """The statements around the reductions get nests of their own, and what passes between them becomes a tile."""
        schedule, kinds = self._schedule, []
        self._follow_edges(rows, columns)
        for loop in loops_at(schedule.loop(columns).body):
            self._make_plain(rows, columns, loop.name)
        own = allocated(schedule.loop(columns).body)
        nests = schedule.distribute_nest([rows, columns], lambda *pair: bool(loops_at(pair)))
        tiles = {each.name for each in allocated(schedule.loop(self._holder).body) if each.shape}
        lasting = sorted(tiles & {each.name for each in own})
        for nest in nests:
            down, across, *inside = schedule.band(nest)
            if inside and is_reduction(inside[0]):
                if any(self._is_far(each) and each.name not in lasting for each in results_of(inside[-1].body)):
                    give_up("its sums are in memory")
                kinds += self.reduce(down.name, across.name, names_of(inside))
            else:
                is_last = nest == nests[-1]
                kinds += (is_last and self._finish(nest, across.name, lasting)) or self.each_element(nest, across.name)
        self.to_registers(lasting, kinds)
        return kinds

    def _follow_edges(self, rows: str, columns: str) -> None:
        """A tile of a triangle takes the terms that any of its results has, and is skipped if it has no results."""
        schedule, sides = self._schedule, ({ir.Var(rows)}, {ir.Var(columns)})
        sums = loops_at(schedule.loop(columns).body)
        if variables(bounds_of(loops_in(sums))) & sides[0].union(sides[1]):
            schedule.apply(Rectify(rows))
        elif find(schedule.loop(columns), ir.If):
            schedule.tries(Skip(rows))

    def _make_plain(self, rows: str, columns: str, name: str) -> None:
        """What the sum does not start from then waits until after it, and takes no registers meanwhile."""
        schedule, loop, on_tensor_cores = self._schedule, self._schedule.loop(name), self._tile.on_tensor_cores
        before, _ = schedule.neighbours(name)
        if not (term := separable_term(loop, {ir.Var(rows)}, {ir.Var(columns)})):
            return
        starts_far = not loops_in(before) and any(buffer.shape for buffer in touched(before))
        if term.tests or (on_tensor_cores and (starts_far or not matrix_factors(band(loop)[-1].body))):
            part = schedule.fresh(f"{term.update.buffer.name}_part")
            if schedule.tries(PlainSum(name, part, on_tensor_cores)) and not loops_in(before):
                schedule.postpone(name, [at for at, stmt in enumerate(before) if not isinstance(stmt, ir.Allocate)])

    def _parts(self, name: str, side: Side, role: str) -> tuple[str, str, str]:
        """The loops over a side's workers, their repeats, and the elements of a run.

        The runs of neighbouring threads lie side by side, so that they read shared memory from different banks.
        """
        worker, repeat, element, run = (self._schedule.fresh(f"{role}_{part}") for part in _PARTS)
        self._schedule.apply(Split(name, side.workers * side.elements, repeat, run))
        self._schedule.apply(Split(run, side.elements, worker, element))
        return worker, repeat, element

    def to_registers(self, buffers: Sequence[str], kinds: Kinds) -> None:
        rows, columns = self._tile.rows, self._tile.columns
        digits = tuple(count for side in (rows, columns) for count in (side.repeats, side.workers, side.elements))
        for name in buffers:
            self._schedule.apply(Relayout(self._holder, name, digits, (1, 4, 0, 3, 2, 5)))
        body, threads = self._schedule.loop(self._holder).body, {s.loop for s in kinds if s.kind is LoopKind.THREAD}
        if not all(in_registers(body, each, threads) for each in allocated(body) if each.name in buffers):
            give_up("its results would not stay in registers")

    def _spread(
        self, rows: str, columns: str, terms: Sequence[str] = (), last: Sequence[str] = ()
    ) -> tuple[Kinds, list[str]]:
        """Gives the kinds for the threads, and each thread's own loops: two of repeats, and two of elements."""
        down, across = self._parts(rows, self._tile.rows, "row"), self._parts(columns, self._tile.columns, "column")
        workers, repeats, elements = zip(down, across, strict=True)
        several = [name for name in workers if self._costs.trips(self._schedule.loop(name)) > 1]
        self._schedule.reorder([*dict.fromkeys((*several, *workers)), *terms, *repeats, *elements, *last])
        return [SetKind(name, LoopKind.THREAD, self._tile.threads) for name in several], [*repeats, *elements]

    def _unrolled(self, names: Sequence[str]) -> Kinds:
        counts = {name: self._costs.trips(self._schedule.loop(name)) for name in names}
        return [SetKind(name, LoopKind.UNROLL, count) for name, count in counts.items() if count > 1]

    def _written_out(self, names: Sequence[str]) -> Kinds:
        *outer, last = names
        width = self._costs.trips(self._schedule.loop(last))
        return self._unrolled(outer) + [SetKind(last, LoopKind.VECTOR, width)] * (width > 1)

    def each_element(self, rows: str, columns: str) -> Kinds:
        kinds, own = self._spread(rows, columns)
        if self._tile.on_tensor_cores:
            return [*kinds, *self._unrolled(own[:2]), SetKind(own[2], LoopKind.MATRIX)]
        body = self._schedule.loop(own[-1]).body
        if loops_in(body):
            return kinds
        # NVVM unrolls these loops too, and gets through their branches many times faster than numba would.
        return kinds + self._written_out(own[-1:] if find(body, ir.If) else own)

    def _finish(self, rows: str, columns: str, lasting: list[str]) -> Kinds:
        """The results go through shared memory, as many rows at a time as fit. Gives nothing if they do not.

        A lane of the tensor cores has only pairs of neighbours. And a loop cannot be written out for every register.
        """
        schedule, costs, tile, body = self._schedule, self._costs, self._tile, self._schedule.loop(columns).body
        stores_far = any(map(self._is_far, (buffer for buffer in written(body) if buffer.name not in lasting)))
        sums = [_narrowest(body, buffer) for buffer in touched(body) if buffer.name in lasting]
        length, repeats = tile.columns.length, tile.rows.repeats
        each_repeat = tile.rows.length // repeats * (length + MATRIX[1]) * sum(value.dtype.size for value in sums)
        while repeats * each_repeat > self._room:
            repeats //= 2
        with schedule.attempt():
            if not (repeats and stores_far and (tile.on_tensor_cores or loops_in(body))):
                give_up("each thread may as well finish its own")
            height, kinds = replace(tile.rows, repeats=repeats).length, []
            if repeats < tile.rows.repeats:
                schedule.apply(part := Split(rows, height, schedule.fresh("row_part"), schedule.fresh("row")))
                rows, kinds = part.inner, self._unrolled([part.outer])
            for name in lasting:
                body = schedule.loop(columns).body
                for value in (_narrowest(body, buffer) for buffer in touched(body) if buffer.name == name):
                    schedule.apply(step := schedule.pack(rows, value, (rows, columns), f"{name}_results"))
                    schedule.apply(Relayout(self._holder, step.buffer, (height, length), (0, 1), MATRIX[1]))
                    kinds += self.each_element(step.twin(rows), step.twin(columns))
            loop = schedule.loop(columns)
            width = costs.vector_width(replace(loop, body=tuple(stmt for stmt in loop.body if not loops_in((stmt,)))))
            spread = spread_cyclically(costs, [rows, columns], tile.threads, width)
            return kinds + [each for each in spread if each.kind is not LoopKind.UNROLL]
        return []

    def reduce(self, rows: str, columns: str, reduction: list[str]) -> Kinds:
        schedule, tile = self._schedule, self._tile
        *outer, name = collapsed_if_constant(schedule, reduction)
        loop, place = schedule.find(name)
        if place.ranges.tails(loop, tile.terms) != set() and separable_term(loop, {ir.Var(rows)}, {ir.Var(columns)}):
            (schedule.apply if tile.on_tensor_cores else schedule.tries)(ZeroPad(name, tile.terms))
        if find(loop, ir.If):
            schedule.apply(PredicateLoads(name))
        steps, terms = schedule.fresh(f"{name}_step"), schedule.fresh(f"{name}_term")
        schedule.apply(Split(name, tile.terms, steps, terms))
        schedule.reorder([*outer, steps, rows, columns, terms])
        operands = SharedTiles(self._costs, tile, steps, self._room, self._is_far)
        copies = operands.stage(rows, columns, terms)
        if factors := tile.on_tensor_cores and matrix_factors(schedule.loop(terms).body):
            split = Split(terms, MATRIX_BYTES // factors[0].dtype.size, schedule.fresh("group"), schedule.fresh("term"))
            schedule.apply(split)
            kinds, own = self._spread(rows, columns, [split.outer], [split.inner])
            kinds += [*self._unrolled(own[:2]), SetKind(own[2], LoopKind.MATRIX)]
        else:
            kinds, own = self._spread(rows, columns, [terms])
            kinds += self._fragments(own, operands.names) + self._unrolled(own)
        return copies + operands.pipeline(copies) + kinds

    def _fragments(self, own: list[str], tiles: set[str]) -> Kinds:
        """For each term, a thread first reads its runs of the operands, as vectors."""
        schedule, kinds = self._schedule, []
        for load in dict.fromkeys(each for each in find(schedule.loop(own[0]), ir.Load) if each.buffer.name in tiles):
            axes = tuple(name for name in own if ir.Var(name) in variables(load))
            with schedule.attempt():
                schedule.apply(step := schedule.pack(own[0], load, axes, f"{load.buffer.name}_run"))
                kinds += self._written_out([step.twin(name) for name in axes])
        return kinds


def _narrowest(body: ir.Block, tile: ir.Buffer) -> ir.Expr:
    """A result as the body uses it: rounded, if that is all that is done with it."""
    uses = accesses(body, tile)
    casts = [cast for cast in find(body, ir.Cast) if cast.value in uses and cast.dtype.size < tile.dtype.size]
    return casts[0] if len(casts) == len(uses) == 1 else ir.Load(tile, uses[0].indices)
