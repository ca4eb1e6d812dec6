"""Rewrites that hide the wait for memory, or spare the caches."""

from dataclasses import dataclass, replace
from typing import Any

from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import (
    accesses,
    blocks,
    loops_in,
    may_fault,
    statements,
    substitute,
    touched,
    transform,
    written,
)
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

    def describe(self) -> str:
        return f"fetch what the next iteration of {self.loop} copies into {', '.join(self.buffers)}"

    @staticmethod
    def twin(buffer: str, loop: str) -> str:
        return f"{buffer}_{loop}"

    def apply(self, program: ir.Program) -> ir.Program:
        loop, place = self.editable(program, self.loop)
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

        def fetch(node: Any) -> Any:
            if isinstance(node, ir.Store):
                return replace(node, buffer=element.buffer, indices=element.indices)
            return replace(node, var=twins[node.var]) if isinstance(node, ir.For) else node

        copy = transform(nest, lambda node: replace(node, value=element) if isinstance(node, ir.Store) else node)
        return element.buffer, substitute(transform(nest, fetch), twins), copy


@dataclass(frozen=True)
class Prefetch(Step):
    """Each vector of the buffer that the loop touches also starts to fetch the one `distance` elements further on."""

    buffer: str
    distance: int

    def describe(self) -> str:
        return f"fetch {self.buffer} {self.distance} elements ahead in {self.loop}"

    def apply(self, program: ir.Program) -> ir.Program:
        loop, _ = self.find(program, self.loop)
        if loop.kind is not ir.LoopKind.VECTOR or all(buffer.name != self.buffer for buffer in touched(loop)):
            raise self.refusal("it is not a vector loop that uses that buffer", loop)
        return replace_loop(program, self.loop, replace(loop, ahead=(*loop.ahead, (self.buffer, self.distance))))


@dataclass(frozen=True)
class NonTemporal(Step):
    """The loop's stores to a buffer go past the caches, wherever they fill whole lines."""

    buffer: str

    def describe(self) -> str:
        return f"write {self.buffer} past the caches in {self.loop}"

    def apply(self, program: ir.Program) -> ir.Program:
        loop, _ = self.find(program, self.loop)

        def streamed(node: ir.Expr | ir.Stmt) -> ir.Expr | ir.Stmt:
            if isinstance(node, ir.Store) and node.buffer.name == self.buffer:
                return replace(node, streaming=True)
            return node

        if (changed := transform(loop, streamed)) == loop:
            raise self.refusal("the loop has no such store", loop)
        return replace_loop(program, self.loop, changed)
