"""The rewrite that takes a whole sum out of the loops that it does not depend on."""

from dataclasses import dataclass, replace

from hybrid.analysis.bounds import stays_in_range
from hybrid.analysis.places import loops_on, statement_paths
from hybrid.ir import linear
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import (
    Names,
    allocated,
    blocks,
    clone,
    find,
    jumps,
    map_blocks,
    may_fault,
    operands,
    statements,
    touched,
    transform,
    variables,
    written,
)
from hybrid.transforms.rewrites.buffers import most_trips
from hybrid.transforms.rewrites.step import Step, replace_loop


def work_for(scalar: ir.Buffer, block: ir.Block) -> ir.Block:
    """The statements that write a scalar, in the loops and branches that they stand in."""
    writing = (stmt for stmt in block if scalar in written((stmt,)))
    return tuple(map_blocks(stmt, lambda inner: work_for(scalar, inner)) for stmt in writing)


def _without(scalar: ir.Buffer, block: ir.Block) -> ir.Block:
    """Everything else. A loop that is left empty goes too."""
    rest = (map_blocks(stmt, lambda inner: _without(scalar, inner)) for stmt in block)
    return tuple(
        stmt
        for stmt in rest
        if not (isinstance(stmt, ir.Allocate | ir.Store | ir.Update) and stmt.buffer == scalar)
        and not (isinstance(stmt, ir.For) and not any(blocks(stmt)))
    )


@dataclass(frozen=True)
class Precompute(Step):
    """A scalar of some loop in this nest is worked out ahead of the nest, into a table.

    The table has an axis for each loop around the scalar that it depends on.
    """

    scalar: str
    table: str

    def describe(self) -> str:
        return f"work out {self.scalar} before {self.loop}, into {self.table}"

    def apply(self, program: ir.Program) -> ir.Program:
        nest, place = self.editable(program, self.loop)
        self.require_new(program, self.table)
        scalar, around = self._home(nest)
        body = around[-1].body
        work = work_for(scalar, body)
        last = max((at for at, stmt in enumerate(body) if scalar in written((stmt,))), default=-1)
        if not work or scalar in touched(_without(scalar, body[: last + 1])):
            raise self.refusal(f"{self.scalar} is read before it is finished", nest)
        if any(jumps(inner) for stmt in statements(body[: last + 1]) for inner in ((stmt,), *blocks(stmt))):
            raise self.refusal("a break or continue may cut its work short", nest)

        axes = [loop for loop in around if loop.var in variables(work)]
        bounds = [bound for axis in axes for bound in operands(axis)]
        changing = (written((nest,)) | allocated((nest,))) - {scalar}
        if touched((*work, *bounds)) & changing or may_fault(work) or find(work, ir.While):
            raise self.refusal("the nest changes what it is made of, or it can fault", nest)
        if variables(bounds) & {loop.var for loop in around}:
            raise self.refusal("the loops that it depends on are no rectangle", nest)
        table = ir.Buffer(self.table, scalar.dtype, tuple(most_trips(self, axis, place) for axis in axes))
        cell = ir.Load(table, tuple(linear.sub(axis.var, axis.start) for axis in axes))
        fill: ir.Block = (
            ir.Allocate(scalar),
            *work,
            ir.Store(table, cell.indices, ir.Load(scalar), span=work[-1].span),
        )
        for axis in reversed(axes):
            fill = (replace(axis, body=fill),)
        names = Names(program)
        names.fresh(self.table)
        if not stays_in_range(place, fill := clone(fill, names)):
            raise self.refusal("its loads are only safe where it stands", nest)

        readers = transform(_without(scalar, (nest,)), lambda node: cell if node == ir.Load(scalar) else node)
        rewritten = replace_loop(program, self.loop, ir.Allocate(table), *fill, *readers)
        self.require_written(rewritten, list(statements(fill)), nest)
        return rewritten

    def _home(self, nest: ir.For) -> tuple[ir.Buffer, list[ir.For]]:
        """The scalar, and the loops around it."""
        for stmt, path in statement_paths((nest,)):
            if isinstance(stmt, ir.Allocate) and stmt.buffer.name == self.scalar and not stmt.buffer.shape:
                if len(around := loops_on(path)) < len(path):
                    raise self.refusal(f"not every iteration works out {self.scalar}", nest)
                return stmt.buffer, around
        raise self.refusal("it allocates no such scalar", nest)
