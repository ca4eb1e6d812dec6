"""The rewrites between a loop that a break leaves and one that goes on under a mask, as array code writes it."""

from collections import Counter
from dataclasses import dataclass, replace
from itertools import groupby, takewhile

from hybrid.analysis.places import Place, loops_on, node_paths
from hybrid.analysis.ranges import Ranges
from hybrid.ir import build
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import BOOL
from hybrid.ir.rebuilding import map_blocks, replace_expr
from hybrid.ir.traversal import allocated, jumps, loops_in, may_fault, statements, touched, variables, written
from hybrid.transforms.passes.simplify import simplify_expr
from hybrid.transforms.rewrites.step import Step, replace_loop


@dataclass(frozen=True)
class ExitEarly(Step):
    """An iteration that fails a test changes nothing, so all that follow it would fail too.

    for n in range(100):            for n in range(100):
        active = abs(z) < 2             active = abs(z) < 2
        if active: z = z * z + c        if not active: break
        if active: count = n            z = z * z + c; count = n
    """

    summary = "leave {loop} once it has stopped changing anything"

    def rewrite(self, program: ir.Program, loop: ir.For, place: Place) -> ir.Program:
        if not (found := as_masked_iteration(loop)):
            raise self.refusal("it has no one test, the same in every iteration, without which it does nothing", loop)
        at, test = found
        rest = loop.body[at:]
        if not touched(test) & written(rest[:-1]):
            rest = tuple(each for stmt in rest for each in (stmt.then if isinstance(stmt, ir.If) else (stmt,)))
        leaving = ir.If(build.op("invert", test), (ir.Break(),))
        return replace_loop(program, self.loop, replace(loop, body=(*loop.body[:at], leaving, *rest)))


@dataclass(frozen=True)
class MaskExits(Step):
    """The opposite: the loop runs to its end, and a flag skips what a break would have.

    for k in range(n):          done = False
        if a[k] == 0: break     for k in range(n):
        f(k)                        if not done:
                                        if a[k] == 0: done = True
                                    if not done: f(k)
    """

    flag: str
    summary = "run {loop} to its end, and have {flag} skip what follows a break"
    restructures = False  # as a step that does, it would refuse any loop with a break

    def rewrite(self, program: ir.Program, loop: ir.For, place: Place) -> ir.Program:
        self.require_new(program, self.flag)
        self.most_trips(loop, place)
        has_kinds = any(each.kind is not ir.LoopKind.SERIAL for each in (*loops_on(place.path), *loops_in((loop,))))
        if has_kinds or set(map(type, jumps(loop.body))) != {ir.Break}:
            raise self.refusal("it has no break, or a continue, or is not all in order", loop)
        flag = ir.Buffer(self.flag, BOOL)

        def masked(block: ir.Block, is_tested: bool) -> ir.Block:
            """A statement that may break is tested by itself, so that the others' test stays the same throughout."""
            result: list[ir.Stmt] = [stmt for stmt in block if isinstance(stmt, ir.Allocate)]
            work = (stmt for stmt in block if not isinstance(stmt, ir.Allocate))
            for (breaks, is_idle), alike in groupby(work, lambda stmt: (bool(jumps((stmt,))), is_harmless(stmt))):
                for stretch in [(flagging(stmt),) for stmt in alike] if breaks else [tuple(alike)]:
                    result += (
                        (ir.If(build.op("invert", ir.Load(flag)), stretch),) if is_tested and not is_idle else stretch
                    )
                    is_tested |= breaks
            return tuple(result)

        def is_harmless(stmt: ir.Stmt) -> bool:
            """Without a test, it is plain that a sum has been started wherever it is read."""
            is_start = isinstance(stmt, ir.Store) and isinstance(stmt.value, ir.Const) and not stmt.indices
            return is_start and written((stmt,)) <= allocated(loop.body)

        def flagging(stmt: ir.Stmt) -> ir.Stmt:
            if isinstance(stmt, ir.Break):
                return ir.Store(flag, (), build.TRUE)
            return map_blocks(stmt, lambda arm: masked(arm, is_tested=False)) if jumps((stmt,)) else stmt

        start = ir.Allocate(flag), ir.Store(flag, (), build.FALSE)
        return replace_loop(program, self.loop, *start, replace(loop, body=masked(loop.body, is_tested=True)))


def as_masked_iteration(loop: ir.For) -> tuple[int, ir.Expr] | None:
    """How many statements of its body lead up to the test, and the test."""
    private = allocated(loop.body)
    prelude = tuple(takewhile(lambda s: isinstance(s, ir.Allocate | ir.Store) and s.buffer in private, loop.body))
    stores = Counter(stmt.buffer for stmt in statements(loop.body) if isinstance(stmt, ir.Store | ir.Update))
    if not touched(prelude or loop.body[:1]) & (written(loop.body) - private) or loop.var in variables(prelude):
        return None
    named = {buffer for buffer in written(prelude) if stores[buffer] == 1 and not buffer.shape}
    choices = (node for node, path in node_paths(loop.body) if isinstance(node, ir.If | ir.Select) and not path)
    for test in dict.fromkeys(choice.condition for choice in choices):
        is_steady = loop.var not in variables(test) and touched(test) & private <= named and not may_fault(test)
        if is_steady and _idles(loop.body, len(prelude), test, named):
            return len(prelude), test
    return None


def _idles(body: ir.Block, at: int, test: ir.Expr, named: set[ir.Buffer]) -> bool:
    """Whether the statements from `at` on do nothing where the test fails."""
    copies: dict[ir.Buffer, ir.Expr] = {}

    def value_of(expr: ir.Expr) -> ir.Expr:
        value = simplify_expr(replace_expr(expr, test, build.FALSE), Ranges({}, {}))
        return copies.get(value.buffer, value) if isinstance(value, ir.Load) else value

    def is_idle(stmt: ir.Stmt) -> bool:
        match stmt:
            case ir.If(condition, _, ()):
                return condition == test
            case ir.Store(buffer, indices, value):
                return value_of(value) == ir.Load(buffer, indices) and not (touched(indices) or may_fault(indices))
            case ir.Update(buffer, indices, value, "add") if buffer.dtype.is_integer:
                return value_of(value) == build.const(0, buffer.dtype) and not may_fault(indices)
        return isinstance(stmt, ir.Allocate)

    for stmt in body[:at]:
        if (
            isinstance(stmt, ir.Store)
            and stmt.buffer in named
            and not touched(value := value_of(stmt.value)) & allocated(body)
        ):
            copies[stmt.buffer] = value
    return all(map(is_idle, body[at:]))
