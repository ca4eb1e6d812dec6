"""The rewrite for a loop whose length is data, as in `for t in range(lengths[n])`, and whose counter is an index."""

from dataclasses import dataclass, replace
from functools import partial, reduce

from hybrid.analysis.bounds import is_always_reached, stays_in_range
from hybrid.analysis.places import Place, node_paths
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import INT64
from hybrid.ir.traversal import allocated, find, substitute, touched, variables, written
from hybrid.transforms.passes.checks import without_proved_checks
from hybrid.transforms.rewrites.step import Step, replace_loop


@dataclass(frozen=True)
class Limit(Step):
    """The loop stops short of the first iteration that would run off the end of an axis, so its checks can go.

    Its length is read into the scalar `length`, outside the loops that do not change it. If it was longer than the
    limit, the checks that would have failed do so after those loops.
    """

    length: str

    def describe(self) -> str:
        return f"check the length of {self.loop} once, and not each index"

    def apply(self, program: ir.Program) -> ir.Program:
        loop, place = self.editable(program, self.loop)
        self.require_new(program, self.length)
        ends = self._ends(loop, place)
        if not ends or not isinstance(loop.start, ir.Const):
            raise self.refusal("no iteration is sure to index an axis by its counter", loop)
        length, limit = ir.Buffer(self.length, INT64), reduce(partial(build.op, "min"), dict.fromkeys(ends.values()))
        stop = build.op("min", build.op("max", ir.Load(length), loop.start), limit)  # so that no count can overflow
        (limited,) = without_proved_checks((replace(loop, stop=stop),), place)
        if len(find(limited, ir.Check)) >= len(find(loop, ir.Check)):
            raise self.refusal("its checks would stay", loop)

        first = build.op("max", loop.start, limit)
        failing = (ir.Store(length, (), substitute(check, {loop.var: first}), span=check.span) for check in ends)
        reading = ir.Store(length, (), loop.stop, span=loop.span)
        outermost = self._outermost(loop, place, reading)
        rewritten = replace_loop(program, self.loop, limited)
        nest, afterwards = (
            self.find(rewritten, outermost)[0],
            ir.If(build.op("gt", ir.Load(length), first), tuple(failing)),
        )
        return replace_loop(rewritten, outermost, ir.Allocate(length), reading, nest, afterwards)

    def _ends(self, loop: ir.For, place: Place) -> dict[ir.Check, ir.Expr]:
        """The checks that every iteration makes of its counter, each with the counter's first value that fails."""
        inside, ends = place.within(loop), {}
        for node, path in node_paths(loop.body):
            match node:
                case ir.Check(value, (low, high)) if value.dtype is INT64 and not touched(node):
                    shift = linear.sub(value, loop.var)
                    is_fixed = place.ranges.ceiling(high) == high and place.ranges.ceiling(low) == low
                    is_near = isinstance(shift, ir.Const) and abs(shift.value) < 2**32
                    if is_near and is_fixed and is_always_reached(inside, path):
                        ends[node] = linear.sub(high, shift)
        return ends

    def _outermost(self, loop: ir.For, place: Place, reading: ir.Store) -> str:
        """The outermost loop ahead of which the length can be read."""
        name = loop.name
        for depth in reversed(range(len(place.path))):
            outer, outside = place.path[depth], Place(place.program, place.path[:depth])
            if not (isinstance(outer, ir.For) and is_always_reached(outside, (outer,))):
                break
            changes = outer.var in variables(loop.stop) or touched(loop.stop) & (
                written((outer,)) | allocated((outer,))
            )
            if changes or not stays_in_range(outside, (reading,)):
                break
            name = outer.name
        return name
