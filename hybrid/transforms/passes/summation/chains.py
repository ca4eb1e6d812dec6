"""What the summation passes share: the sums that a loop makes, their lengths, and a compensated addition."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from hybrid.analysis.bounds import proves_less
from hybrid.analysis.dependence import sole_reducer
from hybrid.analysis.places import Place
from hybrid.analysis.ranges import Ranges
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import Names, accesses, allocated, statements

Loop = ir.For | ir.While


@dataclass(frozen=True)
class Limit:
    longest: int  # a chain that is left alone
    part: int  # the terms in each part of a longer one
    plain_parts: int = 0  # that are added up with no compensation


@dataclass(frozen=True)
class Limits:
    usual: Limit = Limit(128, 64, 16)  # NumPy's pairwise sum also adds up to 128 terms in a block
    # A register tile has no room for its totals, so each part costs it a trip to memory. These are a BLAS's blocks.
    tile: Limit = Limit(256, 256, 64)
    gpu_tile: Limit = Limit(4096, 512)  # the totals double a thread's registers, so only a long sum gets them
    # Nobody knows a scatter's chains before it runs. It is left alone if its terms are few, and few for each cell.
    scattered_terms: int = 2**14
    terms_for_each_cell: int = 16


LIMITS = Limits()


def sums_of(loop: Loop) -> list[ir.Buffer]:
    """The float buffers that outlive the loop, and that it does nothing but add to."""
    updated = (stmt.buffer for stmt in statements(loop.body) if isinstance(stmt, ir.Update) and stmt.op == "add")
    private = allocated(loop.body)
    outer = (buffer for buffer in dict.fromkeys(updated) if buffer.dtype.is_float and buffer not in private)
    return [buffer for buffer in outer if sole_reducer(accesses(loop, buffer))]


def most_trips(loop: Loop, ranges: Ranges) -> float:
    if isinstance(loop, ir.While) or not ranges.can_count(loop):
        return math.inf
    extent = linear.distance(loop.start, loop.stop)
    return max(1, min(ranges.interval(each)[1] for each in (extent, ranges.ceiling(extent) or extent)))


def is_within(loop: Loop, place: Place, trips: int) -> bool:
    """For the bounds that intervals cannot relate, such as those of a triangle's corner."""
    return isinstance(loop, ir.For) and proves_less(place, loop.stop, linear.add(loop.start, trips), or_equal=True)


def zeroed(wanted: str, like: ir.Buffer, names: Names) -> tuple[ir.Buffer, ir.Block]:
    """A new scalar for part of a sum, and the statements that begin it."""
    scalar = ir.Buffer(names.fresh(f"{like.name}_{wanted}"), like.dtype)
    return scalar, (ir.Allocate(scalar), cleared(ir.Load(scalar)))


def cleared(cell: ir.Load) -> ir.Store:
    return ir.Store(cell.buffer, cell.indices, build.identity("add", cell.dtype))


def compensated(total: ir.Load, lost: ir.Load, term: ir.Expr, names: Names) -> ir.Block:
    """Adds a term, together with what the addition before it rounded away. An infinite total loses nothing."""
    steps: list[ir.Stmt] = []

    def named(wanted: str, value: ir.Expr) -> ir.Expr:
        scalar = ir.Buffer(names.fresh(wanted), value.dtype)
        steps.extend((ir.Allocate(scalar), ir.Store(scalar, (), value, span=term.span)))
        return ir.Load(scalar)

    owed = named("owed", build.op("add", term, lost))
    old = named("old", total)
    new = named("new", build.op("add", old, owed))
    error = named("error", build.op("sub", owed, build.op("sub", new, old)))
    kept = ir.Select(build.op("isfinite", error), error, build.identity("add", error.dtype))
    return *steps, ir.Store(total.buffer, total.indices, new, span=term.span), ir.Store(lost.buffer, lost.indices, kept)


def periodically(loop: Loop, period: int, work: Sequence[ir.Stmt], names: Names) -> tuple[ir.Block, ir.Block]:
    """What goes before a loop, and what goes first in its body, so that some work is done once in each period."""
    if period == 1:
        return (), tuple(work)
    before, first = list[ir.Stmt](), list[ir.Stmt]()
    if isinstance(loop, ir.For):
        count = linear.add(linear.sub(loop.var, loop.start), 1)
    else:
        counter = ir.Buffer(names.fresh("turns"), build.ONE.dtype)
        before += ir.Allocate(counter), ir.Store(counter, (), build.ZERO)
        first += (ir.Store(counter, (), linear.add(count := ir.Load(counter), 1)),)
    is_due = build.op("eq", build.op("and", count, ir.Const(period - 1)), build.ZERO)
    return tuple(before), (*first, ir.If(is_due, tuple(work)))
