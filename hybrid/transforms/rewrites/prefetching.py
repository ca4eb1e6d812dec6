"""Rewrites that hide the wait for memory, or spare the caches."""

from dataclasses import dataclass, replace

from hybrid.analysis.places import Place, loops_on
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.rebuilding import replace_each, substitute, with_loop_vars
from hybrid.ir.traversal import accesses, blocks, loops_in, may_fault, statements, touched, written
from hybrid.transforms.rewrites.step import Step, replace_loop


@dataclass(frozen=True)
class Pipeline(Step):
    """The nests that start the loop's body, and only copy, have their values fetched an iteration ahead.

    Each of `nests` gets a twin, whose loops are `<buffer>_<loop>`, that fills one of `buffers`. The twins run after the
    nests and before the rest of the body, so that its work hides their wait.
    The loop gains a first iteration, which only fetches.
    """

    nests: tuple[str, ...]
    buffers: tuple[str, ...]
    summary = "fetch what the next iteration of {loop} copies into {buffers}"

    @staticmethod
    def twin(buffer: str, loop: str) -> str:
        return f"{buffer}_{loop}"

    def rewrite(self, program: ir.Program, loop: ir.For, place: Place) -> ir.Program:
        allocations = [stmt for stmt in loop.body if isinstance(stmt, ir.Allocate)]
        work = [stmt for stmt in loop.body if not isinstance(stmt, ir.Allocate)]
        nests = [stmt for stmt in work[: len(self.nests)] if isinstance(stmt, ir.For) and stmt.name in self.nests]
        if not 0 < len(nests) == len(self.nests) == len(self.buffers) or touched((loop.start, loop.stop)):
            raise self.refusal("the body does not start with those nests", loop)
        self.require_countable(loop, place, ir.Op("add", (loop.stop, build.ONE), loop.var.dtype))
        by_name = dict(zip(self.nests, self.buffers, strict=True))
        parts = [self._separate(program, loop, nest, by_name[nest.name]) for nest in nests]
        waiting, fetches, copies = zip(*parts, strict=True)
        started, previous = build.op("gt", loop.var, loop.start), {loop.var: linear.sub(loop.var, 1)}
        body: ir.Block = (
            *allocations,
            ir.If(started, substitute(copies, previous)),
            ir.If(build.op("lt", loop.var, loop.stop), fetches),
            ir.If(started, substitute(tuple(work[len(nests) :]), previous)),
        )
        longer = replace(loop, stop=linear.add(loop.stop, 1), body=body)
        return replace_loop(program, self.loop, *map(ir.Allocate, waiting), longer)

    def _separate(self, program: ir.Program, loop: ir.For, nest: ir.For, name: str) -> tuple[ir.Buffer, ir.For, ir.For]:
        """The buffer in which the values wait, the twin that fills it, and the nest reading from it."""
        loops = loops_in((nest,))
        stores = [stmt for stmt in statements((nest,)) if not isinstance(stmt, ir.For | ir.If)]
        extents = [each.stop for each in loops if each.start == build.ZERO and isinstance(each.stop, ir.Const)]
        store = stores[0] if len(stores) == 1 else None
        is_single_path = all(len([s for block in blocks(stmt) for s in block]) <= 1 for stmt in statements((nest,)))
        if not (isinstance(store, ir.Store) and is_single_path and len(extents) == len(loops)) or may_fault(nest):
            raise self.refusal(f"{nest.name} is not a copy of constant size", nest)
        if any(isinstance(use, ir.Load) and use.buffer in written(loop.body) for use in accesses(nest)):
            raise self.refusal(f"the loop changes what {nest.name} reads", nest)
        twins = {each.var: ir.Var(self.twin(name, each.name)) for each in loops}
        self.require_new(program, name, *(twin.name for twin in twins.values()))
        element = ir.Load(ir.Buffer(name, store.value.dtype, tuple(extents)), tuple(each.var for each in loops))
        fetch = replace_each(nest, ir.Store, lambda old: replace(old, buffer=element.buffer, indices=element.indices))
        copy = replace_each(nest, ir.Store, lambda store: replace(store, value=element))
        return element.buffer, with_loop_vars(fetch, twins), copy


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
