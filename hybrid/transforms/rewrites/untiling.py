"""Rewrites that undo a schedule, so that a nest which was tiled for one machine can be planned for another."""

from dataclasses import dataclass, replace
from typing import Any

from hybrid.analysis.places import band
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import INT64
from hybrid.ir.traversal import substitute, touched, transform, variables
from hybrid.transforms.passes.simplify import simplify_expr
from hybrid.transforms.rewrites.step import Step, replace_loop


@dataclass(frozen=True)
class Release(Step):
    """The nest's loops are no longer fixed in the order that the user gave them."""

    def describe(self) -> str:
        return f"set aside the schedule of {self.loop}"

    def apply(self, program: ir.Program) -> ir.Program:
        def release(node: Any) -> Any:
            return replace(node, fixed=False, hint="") if isinstance(node, ir.For) else node

        return replace_loop(program, self.loop, transform(self.editable(program, self.loop)[0], release))


def tile_length(outer: ir.For, inner: ir.For) -> tuple[int, list[ir.Expr]] | None:
    """If `inner` is a tile and `outer` counts tiles: the length of a whole one, and where the tiles are cut short."""
    limits = linear.minimands(inner.stop)
    lengths = [int(limit.value) for limit in limits if isinstance(limit, ir.Const)]
    if len(lengths) != 1 or lengths[0] < 1 or not outer.start == inner.start == build.ZERO or touched(inner.stop):
        return None
    ends = [linear.add(limit, linear.mul(outer.var, lengths[0])) for limit in limits if not isinstance(limit, ir.Const)]
    return None if outer.var in variables(ends) else (lengths[0], ends)


@dataclass(frozen=True)
class Rejoin(Step):
    """The opposite of Split: a loop over tiles and the one loop inside it become a single loop."""

    joined: str

    def describe(self) -> str:
        return f"join the tiles of {self.loop} up again, as {self.joined}"

    def apply(self, program: ir.Program) -> ir.Program:
        outer, place = self.editable(program, self.loop)
        self.require_new(program, self.joined)
        tile = tile_length(*band(outer)[:2]) if len(band(outer)) > 1 else None
        if tile is None:
            raise self.refusal("its body is not one tile", outer)
        inner, _ = self.editable(program, band(outer)[1].name)
        length, ends = ir.Const(tile[0]), tile[1]
        stop: ir.Expr = ir.Op("mul", (outer.stop, length), INT64)
        if place.ranges.overflows(stop) or place.ranges.within(outer).overflows(inner.stop):
            raise self.refusal("the number of iterations may not fit in 64 bits", outer)
        for end in ends:
            covers = outer.stop == simplify_expr(linear.ceil_div(end, tile[0]), place.ranges)
            stop = end if covers and len(ends) == 1 else build.op("min", stop, end)
        counter = ir.Var(self.joined)
        position = {outer.var: build.op("floordiv", counter, length), inner.var: build.op("mod", counter, length)}
        joined = ir.For(counter, build.ZERO, simplify_expr(stop, place.ranges), substitute(inner.body, position))
        return replace_loop(program, self.loop, replace(joined, span=inner.span))
