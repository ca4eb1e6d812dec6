"""Rewrites that hide the wait for memory, or spare the caches."""

from dataclasses import dataclass, replace

from hybrid.analysis.dependence import carried
from hybrid.analysis.places import Place, loops_on
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import INT64
from hybrid.ir.rebuilding import Names, map_operands, redirect, replace_each, substitute, with_loop_vars
from hybrid.ir.traversal import (
    accesses,
    blocks,
    bounds_of,
    find,
    loops_in,
    may_fault,
    statements,
    touched,
    unstable,
    written,
)
from hybrid.transforms.rewrites.step import Step, replace_loop


@dataclass(frozen=True)
class Pipeline(Step):
    """Software pipelining: the nests that start the loop's body, and only fill tiles, run ahead of the rest of it.

        for s in range(n):             tile = allocate(3, m)
            tile = allocate(m)         for s in range(n + 2):
            fill(tile, s)                  if s < n: fill(tile[s % 3], s)
            use(tile, s)                   if s >= 2: use(tile[(s + 1) % 3], s - 2)

    The stores of such a nest are asynchronous. A nest that has a name in `buffers` is cut in two instead. Its twin,
    whose loops are `<buffer>_<loop>`, only loads, before the rest of the body. The nest computes and stores after it.
    """

    nests: tuple[str, ...]
    buffers: tuple[str, ...]  # in which each nest's loads wait, or ""
    stages: int = 2
    summary = "pipeline {loop} in {stages} stages, with {nests} running ahead"

    @staticmethod
    def twin(buffer: str, loop: str) -> str:
        return f"{buffer}_{loop}"

    def rewrite(self, program: ir.Program, loop: ir.For, place: Place) -> ir.Program:
        work = [stmt for stmt in loop.body if not isinstance(stmt, ir.Allocate)]
        nests = [stmt for stmt in work[: len(self.nests)] if isinstance(stmt, ir.For) and stmt.name in self.nests]
        if not 0 < len(nests) == len(self.nests) == len(self.buffers) or touched((loop.start, loop.stop)):
            raise self.refusal("the body does not start with those nests", loop)
        if (lag := self.stages - 1) < 1:
            raise self.refusal("it takes at least two", loop)
        self.require_countable(
            loop, place, *(ir.Op("add", (end, ir.Const(lag + 1)), INT64) for end in bounds_of([loop]))
        )
        tiles = [self._tile(loop, nest, place) for nest in nests]
        rings = {tile: replace(tile, shape=(ir.Const(self.stages), *tile.shape)) for tile in tiles}

        def in_stage(block: ir.Block, ahead: int) -> ir.Block:
            stage = build.op("mod", linear.add(loop.var, ahead), ir.Const(self.stages))
            for tile, ring in rings.items():
                block = redirect(block, tile, ring, lambda at: (stage, *at))
            return block

        names = self.require_new(program, *filter(None, self.buffers))
        early, late, waiting = ir.Block(), ir.Block(), list[ir.Buffer]()
        for nest in nests:
            if name := self.buffers[self.nests.index(nest.name)]:
                held, fetch, rest = self._separated(nest, name, names)
                early, late, waiting = (*early, fetch), (*late, rest), waiting + held
            else:
                early += (replace_each(nest, ir.Store, lambda store: replace(store, asynchronous=True)),)
        use = substitute(tuple(work[len(nests) :]), {loop.var: linear.sub(loop.var, lag)})
        is_filled = build.op("lt", loop.var, loop.stop)
        body: ir.Block = (
            *(stmt for stmt in loop.body if isinstance(stmt, ir.Allocate) and stmt.buffer not in rings),
            *map(ir.Allocate, waiting),
            ir.If(is_filled, in_stage(early, 0)),
            ir.If(build.op("ge", loop.var, linear.add(loop.start, lag)), in_stage(use, 1)),
            *([ir.If(is_filled, in_stage(late, 0))] if late else []),
        )
        longer = replace(loop, stop=linear.add(loop.stop, lag), body=body)
        return replace_loop(program, self.loop, *(self.allocation(ring, place) for ring in rings.values()), longer)

    def _tile(self, loop: ir.For, nest: ir.For, place: Place) -> ir.Buffer:
        """What the nest fills. Nothing else writes that, and the nest writes no element twice."""
        loops = loops_in((nest,))
        stores = [stmt for stmt in statements((nest,)) if not isinstance(stmt, ir.For | ir.If)]
        is_constant = all(each.start == build.ZERO and isinstance(each.stop, ir.Const) for each in loops)
        store = stores[0] if len(stores) == 1 else None
        is_single_path = all(len([s for block in blocks(stmt) for s in block]) <= 1 for stmt in statements((nest,)))
        if not (isinstance(store, ir.Store) and is_single_path and is_constant) or may_fault(nest):
            raise self.refusal(f"{nest.name} is not a copy of constant size", nest)
        if any(isinstance(use, ir.Load) and use.buffer in unstable(loop.body) for use in accesses(nest)):
            raise self.refusal(f"the loop changes what {nest.name} reads", nest)
        tile, others = store.buffer, [stmt for stmt in loop.body if stmt is not nest]
        if ir.Allocate(tile) not in loop.body or tile in written(others) or tile.strides or not tile.shape:
            raise self.refusal(f"{tile.name} is not a tile that only {nest.name} fills, for one iteration", nest)
        if any(carried(self.find(place.program, each.name)[1], each) for each in loops):
            raise self.refusal(f"{nest.name} may write an element twice", nest)
        return tile

    def _separated(self, nest: ir.For, name: str, names: Names) -> tuple[list[ir.Buffer], ir.For, ir.For]:
        """The buffers in which the loads wait, the twin that fills them, and the nest reading from them."""
        loops, (store,) = loops_in((nest,)), find(nest, ir.Store)
        twins = {each.var: ir.Var(self.twin(name, each.name)) for each in loops}
        for twin in twins.values():
            if names.fresh(twin.name) != twin.name:
                raise self.refusal(f"the name {twin.name} is taken")
        extents, indices = tuple(each.stop for each in loops), tuple(each.var for each in loops)
        held: dict[ir.Expr, ir.Buffer] = {}

        def fetched(value: ir.Expr) -> ir.Expr:
            if not (isinstance(value, ir.Load | ir.Select) and touched(value)):
                return map_operands(value, fetched)
            if value not in held:
                held[value] = ir.Buffer(names.fresh(name) if held else name, value.dtype, extents)
            return ir.Load(held[value], indices)

        rest = replace_each(nest, ir.Store, lambda _: replace(store, value=fetched(store.value)))
        loads = tuple(ir.Store(buffer, indices, value, span=store.span) for value, buffer in held.items())
        return list(held.values()), with_loop_vars(replace_each(nest, ir.Store, lambda _: loads), twins), rest


@dataclass(frozen=True)
class Prefetch(Step):
    """Each vector of the buffer that the loop touches also starts to fetch the one `distance` elements further on."""

    buffer: str
    distance: int
    summary = "fetch {buffer} {distance} elements ahead in {loop}"
    restructures = False

    def rewrite(self, program: ir.Program, loop: ir.For, place: Place) -> ir.Program:
        in_lanes = any(each.kind is ir.LoopKind.VECTOR for each in (*loops_on(place.path), loop))
        if not in_lanes or all(buffer.name != self.buffer for buffer in touched(loop)):
            raise self.refusal("it is not a vector loop, or a loop in one, that uses that buffer", loop)
        return replace_loop(program, self.loop, replace(loop, ahead=(*loop.ahead, (self.buffer, self.distance))))


@dataclass(frozen=True)
class NonTemporal(Step):
    """The loop's stores to a buffer go past the caches, wherever they fill whole lines."""

    buffer: str
    summary = "write {buffer} past the caches in {loop}"
    restructures = False

    def rewrite(self, program: ir.Program, loop: ir.For, place: Place) -> ir.Program:

        name = self.buffer
        changed = replace_each(loop, ir.Store, lambda s: replace(s, streaming=True) if s.buffer.name == name else s)
        if changed == loop:
            raise self.refusal("the loop has no such store", loop)
        return replace_loop(program, self.loop, changed)
