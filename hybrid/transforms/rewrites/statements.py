"""Rewrites that change which statements share a loop, or their order."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count

from hybrid.analysis.dependence import backward
from hybrid.analysis.places import Place, operand_paths
from hybrid.ir import build
from hybrid.ir import nodes as ir
from hybrid.ir.printer import show
from hybrid.ir.rebuilding import map_blocks, replace_expr, substitute, with_loop_vars
from hybrid.ir.traversal import allocated, calls_out, conflict, jumps, may_fault, touched, written
from hybrid.transforms.rewrites.step import Step, edit_block, replace_loop


@dataclass(frozen=True)
class Fission(Step):
    """The statements from position `at` onwards get a loop of their own, named `second`."""

    at: int
    second: str
    summary = "give the statements of {loop} from number {at} their own loop, {second}"

    def rewrite(self, program: ir.Program, loop: ir.For, place: Place) -> ir.Program:
        self.require_new(program, self.second)
        if not 0 < self.at < len(loop.body):
            raise self.refusal(f"it has {len(loop.body)} statements", loop)
        head, tail = loop.body[: self.at], loop.body[self.at :]
        in_head, in_tail = touched(head), touched(tail)
        moving = tuple(stmt for stmt in head if isinstance(stmt, ir.Allocate) and stmt.buffer in in_tail)
        for allocation in moving:
            if allocation.buffer in in_head:
                raise self.refusal(f"both parts use {allocation.buffer.name}, which belongs to one iteration", loop)
        head, tail = tuple(stmt for stmt in head if stmt not in moving), moving + tail
        self.require_free(backward(place, loop, head, tail), loop)
        second = with_loop_vars(replace(loop, body=tail), {loop.var: ir.Var(self.second)})
        return replace_loop(program, self.loop, replace(loop, body=head), second)


@dataclass(frozen=True)
class NameValue(Step):
    """Node splitting: a value that statement `at` of the body uses is computed as early as it can be, as `scalar`.

    for i in range(n):              for i in range(n):
        v[i] = v[i] + v[i + 1]          scalar = v[i] + v[i + 1]
                                        v[i] = scalar

    Fission can then part it from the statement.
    """

    at: int
    value: ir.Expr
    scalar: str

    def describe(self) -> str:
        return f"compute {show(self.value)} ahead of its use in {self.loop}, as {self.scalar}"

    def rewrite(self, program: ir.Program, loop: ir.For, place: Place) -> ir.Program:
        self.require_new(program, self.scalar)
        body, at, reads = loop.body, self.at, touched(self.value)
        store = body[at] if 0 <= at < len(body) else None
        if not isinstance(store, ir.Store | ir.Update) or (self.value, ()) not in operand_paths(store):
            raise self.refusal("the statement is not a store that always computes it", loop)
        if may_fault(loop):
            raise self.refusal("a check in the loop may be what makes it safe", loop)
        waits = (n + 1 for n, stmt in enumerate(body[:at]) if reads & (written((stmt,)) | allocated((stmt,))))
        first, scalar = max(waits, default=0), ir.Buffer(self.scalar, self.value.dtype)
        named = ir.Allocate(scalar), ir.Store(scalar, (), self.value, span=store.span)
        rest = *body[first:at], replace_expr(store, self.value, ir.Load(scalar)), *body[at + 1 :]
        return replace_loop(program, self.loop, replace(loop, body=(*body[:first], *named, *rest)))


@dataclass(frozen=True)
class Fuse(Step):
    """The body of an earlier loop with the same bounds, in the same block, moves to the start of this loop's."""

    earlier: str
    summary = "fuse {earlier} into {loop}"

    def rewrite(self, program: ir.Program, loop: ir.For, place: Place) -> ir.Program:
        earlier, _ = self.editable(program, self.earlier)
        if (earlier.start, earlier.stop) != (loop.start, loop.stop):
            raise self.refusal("their bounds differ", loop)
        moved = substitute(earlier.body, {earlier.var: loop.var})

        def merge(block: ir.Block, at: int) -> ir.Block:
            start = next((position for position, stmt in enumerate(block[:at]) if stmt is earlier), None)
            if start is None:
                raise self.refusal(f"{self.earlier} is not an earlier loop of the same block", loop)
            between = block[start + 1 : at]
            if conflict((earlier,), between) or jumps(between) or calls_out(between):
                raise self.refusal("the statements between them use the same data", loop)
            self.require_free(backward(place, loop, moved, loop.body), loop)
            merged = replace(loop, body=moved + loop.body, span=loop.span or earlier.span)
            return (*block[:start], *between, merged, *block[at + 1 :])

        return edit_block(program, self.loop, merge)


@dataclass(frozen=True)
class Move(Step):
    """The statements of the loop's block take another order. `order` lists their old positions."""

    order: tuple[int, ...]
    summary = "move the statements around {loop}"

    def rewrite(self, program: ir.Program, loop: ir.For, place: Place) -> ir.Program:

        def move(block: ir.Block, _: int) -> ir.Block:
            if sorted(self.order) != list(range(len(block))):
                raise self.refusal(f"its block has {len(block)} statements", loop)
            for rank, position in enumerate(self.order):
                passed = [block[other] for other in self.order[rank:] if other < position]
                if passed and not may_overtake(block[position], passed):
                    raise self.refusal("they use the same data, or one of them may stop the others", loop)
            return tuple(block[position] for position in self.order)

        return edit_block(program, self.loop, move)


def may_overtake(stmt: ir.Stmt, earlier: Sequence[ir.Stmt]) -> bool:
    """Whether it may run before these. An assertion is never passed, since an access may rely on it."""
    both = (*earlier, stmt)
    stops = jumps(both) or calls_out(both) or any(isinstance(each, ir.Assert) for each in earlier)
    return not (stops or conflict(earlier, (stmt,)) or allocated(earlier) & touched(stmt))


def as_rescaling(store: ir.Store) -> tuple[ir.Expr, ir.Expr] | None:
    """For `element = element * scale + term`, the scale and the term."""
    element, value = ir.Load(store.buffer, store.indices), store.value
    for product, term in (value.args, value.args[::-1]) if isinstance(value, ir.Op) and value.name == "add" else ():
        if isinstance(product, ir.Op) and product.name == "mul" and element in product.args:
            scale = product.args[product.args[0] == element]
            return None if store.buffer in touched((scale, term, *store.indices)) else (scale, term)
    return None


@dataclass(frozen=True)
class Unfold(Step):
    """In the loop's body, `y[j] = y[j] * scale + term` becomes two updates, which can keep `y[j]` in a register."""

    summary = "write the rescaled sums of {loop} as updates"

    def rewrite(self, program: ir.Program, loop: ir.For, place: Place) -> ir.Program:

        def unfolded(stmt: ir.Stmt) -> ir.Block:
            if not (isinstance(stmt, ir.Store) and (parts := as_rescaling(stmt))):
                return (stmt,)
            pairs = zip(parts, ("mul", "add"), strict=True)
            return tuple(ir.Update(stmt.buffer, stmt.indices, part, op, span=stmt.span) for part, op in pairs)

        body = tuple(new for stmt in loop.body for new in unfolded(stmt))
        if len(body) == len(loop.body):
            raise self.refusal("it has none", loop)
        return replace_loop(program, self.loop, replace(loop, body=body))


@dataclass(frozen=True)
class Enclose(Step):
    """`length` statements of one block become the body of `loop`, a new loop of one iteration.

    `first` is the number of the first among all of the program's statements. Buffers that only they use go with them.
    """

    first: int
    length: int

    def describe(self) -> str:
        return f"gather {self.length} statement{'s' * (self.length != 1)} in {self.loop}"

    def apply(self, program: ir.Program) -> ir.Program:
        self.require_new(program, self.loop)
        numbers = count()

        def visit(block: ir.Block) -> ir.Block:
            result = []
            for at, stmt in enumerate(block):
                if next(numbers) == self.first:
                    return self._enclosed(block[:at], block[at : at + self.length], block[at + self.length :])
                result.append(map_blocks(stmt, visit))
            return tuple(result)

        return super().apply(replace(program, body=visit(program.body)))

    def rewrite(self, program: ir.Program, loop: ir.For, place: Place) -> ir.Program:
        return program

    def _enclosed(self, before: ir.Block, run: ir.Block, after: ir.Block) -> ir.Block:
        own = touched(run) - touched(before) - touched(after)
        declared = [stmt for stmt in before + run if isinstance(stmt, ir.Allocate)]
        inside = [stmt for stmt in declared if stmt.buffer in own]
        work = [stmt for stmt in run if not isinstance(stmt, ir.Allocate)]
        outside = [stmt for stmt in before if stmt not in inside]
        outside += [stmt for stmt in run if isinstance(stmt, ir.Allocate) and stmt not in inside]
        span = next((stmt.span for stmt in work if stmt.span), None)
        return (*outside, ir.For(ir.Var(self.loop), build.ZERO, build.ONE, (*inside, *work), span=span), *after)
