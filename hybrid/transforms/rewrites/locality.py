"""Rewrites that let two loops merge, and that collect the gain afterwards."""

from dataclasses import dataclass, replace

from hybrid.analysis.bounds import proves_less
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import (
    Access,
    accesses,
    calls_out,
    jumps,
    loops_in,
    redirect,
    substitute,
    touched,
    transform,
    written,
)
from hybrid.transforms.passes.guards import tighten_guards
from hybrid.transforms.passes.simplify import simplify
from hybrid.transforms.rewrites.step import Step, edit_block, replace_loop


@dataclass(frozen=True)
class Shift(Step):
    """The loop's counter runs `by` higher."""

    by: int

    def describe(self) -> str:
        return f"count {self.loop} from {abs(self.by)} {'higher' if self.by > 0 else 'lower'}"

    def apply(self, program: ir.Program) -> ir.Program:
        loop, place = self.editable(program, self.loop)
        moved = [ir.Op("add", (bound, ir.Const(self.by)), bound.dtype) for bound in (loop.start, loop.stop)]
        self.require_countable(loop, place, *moved)
        start, stop = map(linear.add, moved)
        body = transform(substitute(loop.body, {loop.var: linear.sub(loop.var, self.by)}), _with_folded_indices)
        return replace_loop(program, self.loop, replace(loop, start=start, stop=stop, body=body))


def _with_folded_indices(node: ir.Expr | ir.Stmt) -> ir.Expr | ir.Stmt:
    return replace(node, indices=tuple(map(linear.add, node.indices))) if isinstance(node, Access) else node


@dataclass(frozen=True)
class Widen(Step):
    """The loop takes the wider bounds of one beside it, and a test skips the iterations that it gains."""

    like: str

    def describe(self) -> str:
        return f"give {self.loop} the bounds of {self.like}"

    def apply(self, program: ir.Program) -> ir.Program:
        loop, place = self.editable(program, self.loop)
        model, beside = self.find(program, self.like)
        if list(map(id, place.path)) != list(map(id, beside.path)):
            raise self.refusal("they are not in the same block", loop)
        pairs = ((model.start, loop.start), (loop.stop, model.stop))
        if touched([bound for pair in pairs for bound in pair]):
            raise self.refusal("their bounds depend on data", loop)
        if not all(proves_less(place, low, high, or_equal=True) for low, high in pairs):
            raise self.refusal("those are not wider", loop)
        inside = build.op("and", build.op("le", loop.start, loop.var), build.op("lt", loop.var, loop.stop))
        body = (ir.If(inside, loop.body),)
        return replace_loop(program, self.loop, replace(loop, start=model.start, stop=model.stop, body=body))


@dataclass(frozen=True)
class Adjoin(Step):
    """The statements between an earlier loop and this one, if they must follow the earlier, move to after this one."""

    earlier: str

    def describe(self) -> str:
        return f"postpone what waits for {self.earlier} until after {self.loop}"

    def apply(self, program: ir.Program) -> ir.Program:
        loop, _ = self.editable(program, self.loop)
        earlier, _ = self.find(program, self.earlier)

        def postpone(block: ir.Block, at: int) -> ir.Block:
            start = next((position + 1 for position, stmt in enumerate(block[:at]) if stmt is earlier), None)
            if start is None:
                raise self.refusal(f"{self.earlier} is not an earlier loop of the same block", loop)
            between = block[start:at]
            waiting = waiting_for(earlier, between)
            moved = tuple(between[position] for position in waiting)
            if jumps(between) or calls_out(between) or (moved and conflict(moved, (loop,))):
                raise self.refusal("other work has to come between them", loop)
            staying = (stmt for position, stmt in enumerate(between) if position not in waiting)
            return (*block[:start], *staying, loop, *moved, *block[at + 1 :])

        return edit_block(program, self.loop, postpone)


def conflict(first: ir.Block, second: ir.Block) -> bool:
    return bool(written(first) & touched(second) or touched(first) & written(second))


def waiting_for(first: ir.Stmt, block: ir.Block) -> list[int]:
    """The positions of the statements that cannot move ahead of `first`, or of one another."""
    changed, used = written((first,)), touched(first)
    positions = []
    for position, stmt in enumerate(block):
        changes, uses = written((stmt,)), touched(stmt)
        if changed & uses or used & changes:
            positions.append(position)
            changed, used = changed | changes, used | uses
    return positions


@dataclass(frozen=True)
class Shrink(Step):
    """Only this loop uses a temporary, and each iteration has its own slice. Each gets a buffer of just that."""

    buffer: str

    def describe(self) -> str:
        return f"keep only one iteration's part of {self.buffer}, inside {self.loop}"

    def apply(self, program: ir.Program) -> ir.Program:
        loop, _ = self.editable(program, self.loop)
        uses = [access for access in accesses(loop.body) if access.buffer.name == self.buffer]
        columns = [set(map(linear.add, column)) for column in zip(*(use.indices for use in uses), strict=True)]
        same = {axis: column.pop() for axis, column in enumerate(columns) if len(column) == 1}
        sliced = {axis for axis, index in same.items() if isinstance(linear.sub(index, loop.var), ir.Const)}
        if not sliced:
            raise self.refusal("its iterations share cells", loop)
        old = uses[0].buffer
        kept = [a for a in range(len(old.shape)) if a not in sliced and not isinstance(same.get(a), ir.Const)]
        new = replace(old, shape=tuple(old.shape[axis] for axis in kept), strides=None)
        body = (ir.Allocate(new), *redirect(loop.body, old, new, lambda indices: tuple(indices[a] for a in kept)))

        def shrink(block: ir.Block, at: int) -> ir.Block:
            if ir.Allocate(old) not in block or old in touched((*block[:at], *block[at + 1 :], loop.start, loop.stop)):
                raise self.refusal("it is needed outside the loop", loop)
            return tuple(replace(loop, body=body) if s is loop else s for s in block if s != ir.Allocate(old))

        return edit_block(program, self.loop, shrink)


@dataclass(frozen=True)
class Tidy(Step):
    """Guards in the nest become loop bounds where they can, and indices take their normal form."""

    def describe(self) -> str:
        return f"simplify the guards and indices of {self.loop}"

    def apply(self, program: ir.Program) -> ir.Program:
        nest, _ = self.editable(program, self.loop)
        names = {loop.name for loop in loops_in((nest,))}
        return simplify(tighten_guards(program, lambda loop: loop.name in names))
