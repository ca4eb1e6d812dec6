"""A rewrite of the order in which a tensor's cells lie in memory."""

from dataclasses import dataclass

from hybrid.analysis.liveness import overwrites, reads_old_contents
from hybrid.ir import build
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import Names, accesses, allocated, operands, redirect, statements, touched, written
from hybrid.transforms.rewrites.step import Step, replace_loop


@dataclass(frozen=True)
class MoveAxis(Step):
    """The loop works on a copy of a tensor in which one axis has become the last. What it writes is copied back."""

    buffer: str
    axis: int
    copy: str

    def describe(self) -> str:
        return f"copy {self.buffer} to {self.copy} for {self.loop}, with its axis {self.axis} last"

    def apply(self, program: ir.Program) -> ir.Program:
        loop, place = self.editable(program, self.loop)
        self.require_new(program, self.copy)
        uses = [use for use in accesses(loop.body) if use.buffer.name == self.buffer]
        if not uses or not 0 <= self.axis < len(uses[0].buffer.shape):
            raise self.refusal("the loop uses no such tensor or axis", loop)
        old = uses[0].buffer
        if old in allocated(loop.body) or old in touched(operands(loop)):
            raise self.refusal("it is the loop's own, or gives its bounds", loop)
        new, names = ir.Buffer(self.copy, old.dtype, self._moved(old.shape)), Names(program)
        names.fresh(self.copy)

        def each_cell(back: bool) -> ir.Block:
            cell = build.counters_for(old, names)
            source, target = ir.Load(old, cell), ir.Load(new, self._moved(cell))
            source, target = (target, source) if back else (source, target)
            return build.nest(cell, old.shape, [ir.Store(target.buffer, target.indices, source)], loop.span)

        is_replaced = overwrites(place, (loop,), old) and not reads_old_contents(place, (loop,), old)
        there = () if is_replaced else each_cell(back=False)
        back = each_cell(back=True) if old in written(loop.body) else ()
        moved = replace_loop(program, self.loop, ir.Allocate(new), *there, redirect(loop, old, new, self._moved), *back)
        self.require_written(moved, list(statements(there)), loop)
        return moved

    def _moved(self, items: tuple[ir.Expr, ...]) -> tuple[ir.Expr, ...]:
        return (*items[: self.axis], *items[self.axis + 1 :], items[self.axis])
