"""Ranges of scalars that are assigned more than once, such as a growing index or the ends of a binary search.

A range holds for a scalar's whole life if every store keeps to it, given that all of the ranges have held so far. So
bounds are guessed, and those that some store may break are dropped, until none is: the Houdini algorithm.
"""

from collections import defaultdict

from hybrid.analysis.bounds import proves_less
from hybrid.analysis.places import Place
from hybrid.analysis.ranges import Ranges
from hybrid.analysis.values import Range, Values, map_knowing
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import INT64
from hybrid.ir.traversal import blocks, find, statements, touched

LAST_RESORTS = 2**31, 2**56  # within the first, two scalars can be multiplied; within the second, a few can be added
_MOST_GUESSES = 4  # at each end


def scalar_ranges(program: ir.Program, followed: frozenset[ir.Buffer]) -> dict[ir.Buffer, Range]:
    """For those of the followed scalars that have one. The bounds are made of the program's sizes."""
    ranges = _guesses(program, followed)

    def weaken(stmt: ir.Stmt, place: Place, values: Values) -> ir.Stmt:
        if isinstance(stmt, ir.Store) and (guess := ranges.get(stmt.buffer)):
            place = values.knowing(place, value := values.of(stmt.value))
            lows = tuple(low for low in guess.lows if proves_less(place, low, value, or_equal=True))
            highs = tuple(high for high in guess.highs if lows and proves_less(place, value, high, or_equal=True))
            ranges[stmt.buffer] = Range(lows, highs)
            if not highs:
                del ranges[stmt.buffer]
        return stmt

    assumed: dict[ir.Buffer, Range] = {}
    while ranges and ranges != assumed:
        assumed = dict(ranges)
        map_knowing(program.body, Place(program), Values(followed, ranges), weaken)  # each loss is seen at once
    return {scalar: Range(_near(each.lows), _near(each.highs)) for scalar, each in ranges.items()}


def _near(bounds: tuple[ir.Expr, ...]) -> tuple[ir.Expr, ...]:
    """Without the last resorts, if there is anything better."""
    return tuple(end for end in bounds if not (isinstance(end, ir.Const) and abs(end.value) in LAST_RESORTS)) or bounds


def _guesses(program: ir.Program, followed: frozenset[ir.Buffer]) -> dict[ir.Buffer, Range]:
    """What is stored in each scalar, and the ends of the axes that it indexes."""
    sizes, checks = Ranges.of(program), [check for check in find(program.body, ir.Check) if check.bounds]
    writes = defaultdict[ir.Buffer, list[ir.Store | ir.Update]](list)
    for stmt in statements(program.body):
        if isinstance(stmt, ir.Store | ir.Update) and stmt.buffer in followed:
            writes[stmt.buffer].append(stmt)

    def usable(*bounds: ir.Expr) -> list[ir.Expr]:
        fixed = (
            bound for bound in dict.fromkeys(bounds) if not find(bound, ir.Check) and sizes.ceiling(bound) == bound
        )
        return [bound for bound in fixed if max(map(abs, sizes.interval(bound))) < LAST_RESORTS[-1]][:_MOST_GUESSES]

    guesses = {}
    for scalar in _initialised(program.body, followed):
        if len(writes[scalar]) > 1 and all(isinstance(write, ir.Store) for write in writes[scalar]):
            stored = [write.value for write in writes[scalar]]
            ends = [linear.sub(c.bounds[1], 1) for c in checks if c.dtype is INT64 and scalar in touched(c.value)]
            lows, highs = usable(build.ZERO, ir.Const(-1), *stored), usable(*ends, *stored)
            guesses[scalar] = Range((*lows, ir.Const(-LAST_RESORTS[-1])), (*highs, *map(ir.Const, LAST_RESORTS)))
    return guesses


def _initialised(body: ir.Block, among: frozenset[ir.Buffer]) -> list[ir.Buffer]:
    """The int64 scalars that are plainly stored before anything else is done with them."""
    found = []
    for block in (body, *(block for stmt in statements(body) for block in blocks(stmt))):
        own = (stmt.buffer for stmt in block if isinstance(stmt, ir.Allocate) and stmt.buffer in among)
        for scalar in (buffer for buffer in own if not buffer.shape and buffer.dtype is INT64):
            match next((stmt for stmt in block if scalar in touched(stmt)), None):
                case ir.Store(buffer, _, value) if buffer == scalar and scalar not in touched(value):
                    found.append(scalar)
    return found
