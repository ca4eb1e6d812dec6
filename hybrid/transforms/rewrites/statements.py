"""Rewrites that change which statements share a loop, or their order."""

from dataclasses import dataclass, replace

from hybrid.analysis.dependence import backward
from hybrid.ir.nodes import Allocate, Block, Expr, Load, Op, Program, Stmt, Store, Update, Var
from hybrid.ir.traversal import calls_out, jumps, substitute, touched, written
from hybrid.transforms.rewrites.step import Step, edit_block, replace_loop


@dataclass(frozen=True)
class Fission(Step):
    """The statements from position `at` onwards get a loop of their own, named `second`."""

    at: int
    second: str

    def describe(self) -> str:
        return f"give the statements of {self.loop} from number {self.at} their own loop, {self.second}"

    def apply(self, program: Program) -> Program:
        loop, place = self.editable(program, self.loop)
        self.require_new(program, self.second)
        if not 0 < self.at < len(loop.body):
            raise self.refusal(f"it has {len(loop.body)} statements", loop)
        head, tail = loop.body[: self.at], loop.body[self.at :]
        in_head, in_tail = touched(head), touched(tail)
        moving = tuple(stmt for stmt in head if isinstance(stmt, Allocate) and stmt.buffer in in_tail)
        for allocation in moving:
            if allocation.buffer in in_head:
                raise self.refusal(f"both parts use {allocation.buffer.name}, which belongs to one iteration", loop)
        head, tail = tuple(stmt for stmt in head if stmt not in moving), moving + tail
        self.require_free(backward(place, loop, head, tail), loop)
        counter = Var(self.second)
        second = replace(loop, var=counter, body=substitute(tail, {loop.var: counter}))
        return replace_loop(program, self.loop, replace(loop, body=head), second)


@dataclass(frozen=True)
class Merge(Step):
    """The body of an earlier loop with the same bounds, in the same block, moves to the start of this loop's."""

    earlier: str

    def describe(self) -> str:
        return f"merge {self.earlier} into {self.loop}"

    def apply(self, program: Program) -> Program:
        loop, place = self.editable(program, self.loop)
        earlier, _ = self.editable(program, self.earlier)
        if (earlier.start, earlier.stop) != (loop.start, loop.stop):
            raise self.refusal("their bounds differ", loop)
        moved = substitute(earlier.body, {earlier.var: loop.var})

        def merge(block: Block, at: int) -> Block:
            start = next((position for position, stmt in enumerate(block[:at]) if stmt is earlier), None)
            if start is None:
                raise self.refusal(f"{self.earlier} is not an earlier loop of the same block", loop)
            between = block[start + 1 : at]
            if not _commute(earlier, between):
                raise self.refusal("the statements between them use the same data", loop)
            self.require_free(backward(place, loop, moved, loop.body), loop)
            merged = replace(loop, body=moved + loop.body, span=loop.span or earlier.span)
            return (*block[:start], *between, merged, *block[at + 1 :])

        return edit_block(program, self.loop, merge)


@dataclass(frozen=True)
class Postpone(Step):
    """The loop moves to the end of its block."""

    def describe(self) -> str:
        return f"run {self.loop} after the statements that follow it"

    def apply(self, program: Program) -> Program:
        loop, _ = self.editable(program, self.loop)

        def postpone(block: Block, at: int) -> Block:
            if not _commute(loop, block[at + 1 :]):
                raise self.refusal("they use the same data", loop)
            return (*block[:at], *block[at + 1 :], loop)

        return edit_block(program, self.loop, postpone)


def as_rescaling(store: Store) -> tuple[Expr, Expr] | None:
    """For `cell = cell * scale + term`, the scale and the term."""
    cell, value = Load(store.buffer, store.indices), store.value
    for product, term in (value.args, value.args[::-1]) if isinstance(value, Op) and value.name == "add" else ():
        if isinstance(product, Op) and product.name == "mul" and cell in product.args:
            scale = product.args[product.args[0] == cell]
            return None if store.buffer in touched((scale, term, *store.indices)) else (scale, term)
    return None


@dataclass(frozen=True)
class Unfold(Step):
    """In the loop's body, `cell = cell * scale + term` becomes two updates, which can keep the cell in a register."""

    def describe(self) -> str:
        return f"write the rescaled sums of {self.loop} as updates"

    def apply(self, program: Program) -> Program:
        loop, _ = self.editable(program, self.loop)

        def unfolded(stmt: Stmt) -> Block:
            if not (isinstance(stmt, Store) and (parts := as_rescaling(stmt))):
                return (stmt,)
            pairs = zip(parts, ("mul", "add"), strict=True)
            return tuple(Update(stmt.buffer, stmt.indices, part, op, span=stmt.span) for part, op in pairs)

        body = tuple(new for stmt in loop.body for new in unfolded(stmt))
        if len(body) == len(loop.body):
            raise self.refusal("it has none", loop)
        return replace_loop(program, self.loop, replace(loop, body=body))


def _commute(stmt: Stmt, block: Block) -> bool:
    shared = written((stmt,)) & touched(block) or touched(stmt) & written(block)
    return not (shared or jumps(block) or calls_out(block))
