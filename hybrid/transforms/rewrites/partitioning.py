"""The rewrite that divides a scatter by where its terms go, so that threads can share it with no partial results."""

from dataclasses import dataclass, replace

from hybrid.analysis.bounds import stays_in_range
from hybrid.analysis.places import Place, map_nested
from hybrid.analysis.ranges import LARGEST_SIZE
from hybrid.ir import build, linear, traversal
from hybrid.ir import nodes as ir
from hybrid.ir.rebuilding import map_accesses
from hybrid.ir.traversal import accesses, find, may_fault, touched, variables
from hybrid.transforms.passes.simplify import simplify_expr
from hybrid.transforms.rewrites.step import Step, replace_loop


@dataclass(frozen=True)
class Partition(Step):
    """The loop runs once for each of several blocks of a tensor's rows, and makes only the writes to that block.

        for n in range(count):        for b in range(parts):
            y[key[n]] += x[n]             for n in range(count):
                                              if size * b <= key[n] < size * b + size:
                                                  y[size * b + key[n] % size] += x[n]

    Each element gets its writes in the same order. The new index shows analysis that the blocks are apart.
    """

    parts: int
    blocks: str
    summary = "run {loop} for each of {parts} blocks of the rows that it writes, in {blocks}"

    def rewrite(self, program: ir.Program, loop: ir.For, place: Place) -> ir.Program:
        self.require_new(program, self.blocks)
        results = traversal.results_of(loop.body)
        if len(results) != 1 or not results[0].shape or not 0 < self.parts <= LARGEST_SIZE:
            raise self.refusal("it must write one tensor and nothing else, in a positive number of parts", loop)
        target, block = results[0], ir.Var(self.blocks)
        if any(load.buffer == target for load in find(loop, ir.Load)):
            raise self.refusal(f"it reads {target.name}", loop)
        size = simplify_expr(build.op("max", linear.ceil_div(target.shape[0], self.parts), build.ONE), place.ranges)
        first = linear.mul(block, size)

        def owned(stmt: ir.Stmt, here: Place) -> ir.Stmt:
            if (row := _only_row(stmt, here, target)) is None:
                return map_nested(stmt, here, lambda body, inner: tuple(owned(each, inner) for each in body))
            index = linear.add(first, build.op("mod", row, size))
            writes = map_accesses(stmt, target, lambda write: replace(write, indices=(index, *write.indices[1:])))
            is_ours = build.op("and", build.op("le", first, row), build.op("lt", row, linear.add(first, size)))
            return ir.If(is_ours, (writes,))

        guarded = replace(loop, body=tuple(owned(stmt, place.within(loop)) for stmt in loop.body))
        blocks = ir.For(block, build.ZERO, ir.Const(self.parts), (guarded,), span=loop.span)
        return replace_loop(program, self.loop, blocks)


def _only_row(stmt: ir.Stmt, place: Place, target: ir.Buffer) -> ir.Expr | None:
    """The row, if the statement has no effect but on one that can be told beforehand."""
    rows = {use.indices[0] for use in accesses(stmt, target)}
    if len(rows) != 1 or isinstance(stmt, ir.Store | ir.Update):
        return next(iter(rows)) if len(rows) == 1 else None
    row, block = rows.pop(), (stmt,)
    moves = variables(row) & traversal.vars_of(traversal.loops_in(block)) or touched(row) & traversal.unstable(block)
    if moves or traversal.results_of(block) != [target] or may_fault(stmt) or traversal.jumps(block):
        return None
    return row if stays_in_range(place, [ir.If(row, ())]) else None
