"""Adds tapes to a program: tensors that keep a copy of a value, or of a slab, for each iteration of some loops."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from hybrid.analysis.places import Guard, Place, loops_on, nested
from hybrid.analysis.ranges import Ranges
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import DType
from hybrid.ir.traversal import Names, jumps, touched
from hybrid.transforms.autodiff.layout import Layout, Point, Site
from hybrid.transforms.autodiff.maps import Indices, Slab
from hybrid.transforms.autodiff.slabs import slab_of

_MOST_UNUSED = 4096  # entries that a tape may have for a loop that can end at any time


@dataclass(frozen=True)
class Endless:
    """A tape that cannot be allocated, since nothing bounds the length of one of its loops."""

    tape: ir.Buffer
    source: ir.Buffer
    loop: Point


def axis_for(place: Place, loop: ir.For) -> tuple[ir.Expr, ir.Expr] | None:
    """An index for each iteration of a loop, and an extent in terms of the program's sizes.

    Not of its scalars: a call's memory is laid out before they are known.
    """
    ranges = Ranges.of(place.program).within(*loops_on(place.path))
    start = ranges.floor(loop.start) if touched(loop.start) else loop.start
    if start is None:
        return None
    stops = linear.minimands(loop.stop)
    extents = [extent for stop in stops if (extent := ranges.ceiling(linear.sub(stop, start))) is not None]
    if jumps(loop.body):
        longest = max([_MOST_UNUSED, *(_typical(place, n) for buffer in place.program.inputs for n in buffer.shape)])
        extents = [extent for extent in extents if _typical(place, extent) <= longest]
    if not extents:
        return None
    extent = min(extents, key=lambda extent: _typical(place, extent))
    may_be_negative = ranges.interval(extent)[0] < 0
    return linear.sub(loop.var, start), build.op("max", extent, build.ZERO) if may_be_negative else extent


def _typical(place: Place, extent: ir.Expr) -> int:
    return Ranges.typical(place.program).interval(extent)[1]


def typical_cells(place: Place, shape: Sequence[ir.Expr]) -> int:
    return math.prod(_typical(place, extent) for extent in shape)


class Recorder:
    """Adds tapes to a program. `depth` is that of the block which a tape is to live for."""

    def __init__(self, layout: Layout, names: Names) -> None:
        self._layout, self._names = layout, names
        self.before: dict[Point, list[ir.Stmt]] = defaultdict(list)
        self.endless: list[Endless] = []
        self._made: dict[object, tuple[ir.Buffer, Indices]] = {}

    def axes(self, point: Point, depth: int) -> dict[Point, tuple[ir.Expr, ir.Expr] | None]:
        loops = ((outer, outer.stmt) for outer in point.outer[depth:] if isinstance(outer.stmt, ir.For))
        return {outer: axis_for(self._layout.place(outer), loop) for outer, loop in loops}

    def slab(self, site: Site, anchor: Point) -> Slab:
        """What the access can reach while one statement around it runs."""
        inner = loops_on(site.point.path[len(anchor.path) :])
        return slab_of(self._layout.place(anchor), site.access.buffer, [site.access.indices], inner)

    def copy_slab(self, slab: Slab, anchor: Point, depth: int, indices: Indices) -> ir.Load:
        """Copies a slab ahead of a statement, and gives the copy of one of its cells."""
        key = anchor, slab.whole, *slab.fixed.items()
        if key not in self._made:
            tape, entry = self._made[key] = self._new_tape(slab.whole, slab.whole.dtype, slab.shape, anchor, depth)
            cell = build.counters_for(replace(tape, shape=slab.shape), self._names)
            self.before[anchor] += build.nest(cell, slab.shape, [ir.Store(tape, entry + cell, slab.load(cell))])
        tape, entry = self._made[key]
        return ir.Load(tape, entry + slab.inside(indices))

    def copy_value(
        self, value: ir.Expr, source: ir.Buffer, guards: Sequence[Guard], anchor: Point, depth: int
    ) -> ir.Load:
        key = anchor, value, *((guard.condition, guard.holds) for guard in guards)
        if key not in self._made:
            self._made[key] = self._new_tape(source, value.dtype, (), anchor, depth)
            self.before[anchor] += nested(guards, [ir.Store(*self._made[key], value)])
        return ir.Load(*self._made[key])

    def _new_tape(
        self, source: ir.Buffer, dtype: DType, shape: Indices, anchor: Point, depth: int
    ) -> tuple[ir.Buffer, Indices]:
        axes = self.axes(anchor, depth)
        known = [axis or (build.ZERO, build.ONE) for axis in axes.values()]
        tape = ir.Buffer(self._names.fresh(f"{source.name}_tape"), dtype, (*(n for _, n in known), *shape))
        self.before[anchor.chain[depth]].append(ir.Allocate(tape))
        self.endless += [Endless(tape, source, loop) for loop, axis in axes.items() if not axis]
        return tape, tuple(index for index, _ in known)
