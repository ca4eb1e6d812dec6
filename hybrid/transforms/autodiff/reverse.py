"""Writes the backward pass of a block: what it takes to recompute the block's own buffers, then its adjoint statements.

Whatever a block reads from further out is by now either never overwritten or on a tape. So nothing is ever restored,
and an iteration's backward pass can recompute its own values without any other iteration's help.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

from hybrid.analysis.dependence import carried
from hybrid.analysis.places import Place, map_nested
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import Names, allocated, clone, map_operands, substitute
from hybrid.transforms.autodiff.activity import Activity, Source, differentiated_writes
from hybrid.transforms.autodiff.chain_rule import ChainRule, Code, cotangent_dtype
from hybrid.transforms.autodiff.exits import as_run
from hybrid.transforms.autodiff.layout import Layout, Point, Site
from hybrid.transforms.autodiff.maps import zeroed
from hybrid.transforms.autodiff.markers import REVERSING, resolved
from hybrid.transforms.autodiff.pruning import writing_only


class Reverser:
    """Its loops keep their names and still count upward: `turned_round` reverses those that need it."""

    def __init__(self, layout: Layout, activity: Activity, cotangents: dict[Source, ir.Buffer], names: Names) -> None:
        self._layout, self._activity, self._cotangents, self._names = layout, activity, dict(cotangents), names

    def block(self, points: Sequence[Point], outputs: Collection[ir.Buffer] = ()) -> ir.Block:
        """`outputs` are recomputed as if they were the block's own."""
        stmts = [point.stmt for point in points]
        own = [stmt.buffer for stmt in stmts if isinstance(stmt, ir.Allocate)]
        code = Code(self._names)
        code.stmts += map(ir.Allocate, (*outputs, *own))
        if own or outputs:
            recomputed = allocated(stmts) | set(outputs)
            work = resolved(tuple(stmt for stmt in stmts if not isinstance(stmt, ir.Allocate)), recomputed)
            code.stmts += clone(writing_only(work, recomputed), self._names)
        for buffer in own:
            if buffer in self._activity.active:
                self._cotangents[buffer] = cotangent = cotangent_for(buffer, self._names)
                code.stmts += ir.Allocate(cotangent), *zeroed(cotangent, self._names)
        for point in reversed(points):
            if point.written & self._activity.active:
                self._statement(code, point)
        return tuple(code.stmts)

    def _statement(self, code: Code, point: Point) -> None:
        match stmt := point.stmt:
            case ir.For():
                loop = as_run(stmt)
                body = self.block(point.blocks[0][: len(loop.body)])
                code.stmts.append(replace(map_operands(loop, resolved), body=body))
            case ir.If(condition) if condition == REVERSING:
                code.stmts += self.block(point.blocks[0])
            case ir.If(condition):
                code.stmts.append(ir.If(resolved(condition), *map(self.block, point.blocks), span=stmt.span))
            case ir.Store(buffer, indices) | ir.Update(buffer, indices):
                write, cell = Site(point, stmt), ir.Load(self._cotangents[buffer], resolved(indices))
                cotangent = code.variable(cell.buffer.name, cell)
                if isinstance(stmt, ir.Store) and self._replaces_an_active_value(write):
                    code.stmts.append(ir.Store(cell.buffer, cell.indices, build.const(0, cell.dtype)))
                ChainRule(self._activity, self._cotangents, write).pull_back(code, cotangent)

    def _replaces_an_active_value(self, store: Site) -> bool:
        """If not, no statement will look at the cell's cotangent again, so it need not be cleared."""
        earlier = differentiated_writes(self._layout, store.access.buffer)
        active = (write for write in earlier if self._activity.flows_through(write.value))
        return any(self._layout.may_precede(write, store) for write in active)


def cotangent_for(source: Source, names: Names) -> ir.Buffer:
    shape = source.shape if isinstance(source, ir.Buffer) else ()
    return ir.Buffer(names.fresh(f"d_{source.name}"), cotangent_dtype(source.dtype), shape)


def turned_round(program: ir.Program, adjoint_loops: Collection[str]) -> ir.Program:
    """Runs these loops from last to first, wherever the order of their iterations matters."""

    def visit(block: ir.Block, place: Place) -> ir.Block:
        return tuple(map_nested(turned(stmt, place), place, visit) for stmt in block)

    def turned(stmt: ir.Stmt, place: Place) -> ir.Stmt:
        if not (isinstance(stmt, ir.For) and stmt.name in adjoint_loops):
            return stmt
        if all(dependence.reducer for dependence in carried(place, stmt)):
            return stmt
        mirrored = linear.sub(linear.add(stmt.start, stmt.stop, -1), stmt.var)
        return replace(stmt, body=substitute(stmt.body, {stmt.var: mirrored}))

    return replace(program, body=visit(program.body, Place(replace(program, strict=False))))
