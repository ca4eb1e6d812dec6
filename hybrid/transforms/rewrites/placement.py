"""Rewrites that decide which launch a statement or a buffer belongs to."""

from dataclasses import dataclass, replace
from itertools import count

from hybrid.ir import build
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import (
    allocated,
    calls_out,
    jumps,
    loops_in,
    map_blocks,
    may_fault,
    statements,
    touched,
    transform,
    written,
)
from hybrid.transforms.rewrites.locality import conflict
from hybrid.transforms.rewrites.step import Step, edit_block, replace_loop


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

        enclosed = replace(program, body=visit(program.body))
        self.editable(enclosed, self.loop)
        return enclosed

    def _enclosed(self, before: ir.Block, run: ir.Block, after: ir.Block) -> ir.Block:
        own = touched(run) - touched(before) - touched(after)
        declared = [stmt for stmt in before + run if isinstance(stmt, ir.Allocate)]
        inside = [stmt for stmt in declared if stmt.buffer in own]
        work = [stmt for stmt in run if not isinstance(stmt, ir.Allocate)]
        outside = [stmt for stmt in before if stmt not in inside]
        outside += [stmt for stmt in run if isinstance(stmt, ir.Allocate) and stmt not in inside]
        span = next((stmt.span for stmt in work if stmt.span), None)
        return (*outside, ir.For(ir.Var(self.loop), build.ZERO, build.ONE, (*inside, *work), span=span), *after)


@dataclass(frozen=True)
class Advance(Step):
    """The loop moves ahead of the statements before it, for as long as it has nothing to do with them."""

    def describe(self) -> str:
        return f"run {self.loop} as early as it can"

    def apply(self, program: ir.Program) -> ir.Program:
        loop, _ = self.editable(program, self.loop)
        uses = touched(loop)

        def advance(block: ir.Block, at: int) -> ir.Block:
            start = at
            while start and _independent(block[start - 1], loop):
                start -= 1
            needed = [stmt for stmt in block[start:at] if isinstance(stmt, ir.Allocate) and stmt.buffer in uses]
            passed = [stmt for stmt in block[start:at] if stmt not in needed]
            return (*block[:start], *needed, loop, *passed, *block[at + 1 :])

        return edit_block(program, self.loop, advance)


def _independent(stmt: ir.Stmt, loop: ir.For) -> bool:
    """Only what is settled may be passed: a launch, or a test that the loop's accesses may rely on, may not."""
    is_launch = any(inner.kind is not ir.LoopKind.SERIAL for inner in loops_in((stmt,)))
    stops = isinstance(stmt, ir.Assert) or jumps((stmt,)) or calls_out((stmt,))
    return not (is_launch or stops or conflict((stmt,), (loop,)))


@dataclass(frozen=True)
class Lift(Step):
    """A buffer from anywhere inside the loop is allocated at the start of its body."""

    buffer: str

    def describe(self) -> str:
        return f"allocate {self.buffer} once for each iteration of {self.loop}"

    def apply(self, program: ir.Program) -> ir.Program:
        loop, _ = self.editable(program, self.loop)
        moving = [ir.Allocate(buffer) for buffer in allocated(loop.body) if buffer.name == self.buffer]
        if not moving:
            raise self.refusal("the loop allocates no such buffer", loop)
        rest = transform(loop.body, lambda node: () if isinstance(node, ir.Allocate) and node in moving else node)
        return replace_loop(program, self.loop, replace(loop, body=(*moving, *rest)))


@dataclass(frozen=True)
class Sink(Step):
    """The branch that the loop stands in goes, and each statement of its arms makes the test for itself."""

    def describe(self) -> str:
        return f"move the test around {self.loop} inside it"

    def apply(self, program: ir.Program) -> ir.Program:
        loop, _ = self.editable(program, self.loop)
        branches = (stmt for stmt in statements(program.body) if isinstance(stmt, ir.If))
        branch = next((each for each in branches if any(stmt is loop for stmt in each.then + each.otherwise)), None)
        if branch is None:
            raise self.refusal("it does not stand in a branch", loop)
        test, arms = branch.condition, branch.then + branch.otherwise
        for inner in loops_in(arms):
            self.editable(program, inner.name)
        if may_fault(test) or touched(test) & written(arms):
            raise self.refusal("the test can fault, or its arms change it", loop)
        sunk = _tested(branch.then, test) + _tested(branch.otherwise, build.op("invert", test))

        def visit(block: ir.Block) -> ir.Block:
            return tuple(new for stmt in block for new in (sunk if stmt is branch else (map_blocks(stmt, visit),)))

        return replace(program, body=visit(program.body))


def _tested(block: ir.Block, test: ir.Expr) -> ir.Block:
    def guard(stmt: ir.Stmt) -> ir.Stmt:
        if isinstance(stmt, ir.For) and not touched((stmt.start, stmt.stop)):
            return replace(stmt, body=_tested(stmt.body, test))
        return stmt if isinstance(stmt, ir.Allocate) else ir.If(test, (stmt,))

    return tuple(map(guard, block))
