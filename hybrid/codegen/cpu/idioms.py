"""Idiom recognition: patterns in a vector loop that have a faster form than lane-by-lane code. It emits nothing."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import takewhile

from hybrid.analysis.lockstep import SHUFFLED_STRIDE, Varying
from hybrid.analysis.ranges import Ranges
from hybrid.codegen.forms import unconditional_loads
from hybrid.ir import build, linear, traversal
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import INT32, INT64
from hybrid.ir.linear import Linear
from hybrid.ir.rebuilding import substitute, transform
from hybrid.ir.traversal import Access, accesses, may_fault, touched, variables, written

_FEWEST_TURNED, _MOST_TURNED = 3, 16

_DISTANCE = 16  # lookups ahead that a prefetch goes
_SMALLEST_TABLE = 1 << 20  # bytes; a smaller one is in a near cache anyway
FEWEST_COLUMNS = 4
MOST_IN_32_BITS = 2**31 - 1

_Rows = tuple[ir.Buffer, ir.Expr, ir.Expr]  # where each lane's row starts, and the step from one row to the next
_Columns = dict[int, list[ir.Load]]  # the loads at each distance along the rows


def threshold(test: ir.Op, induction_var: ir.Var, first: ir.Var, ranges: Ranges) -> tuple[ir.Expr, bool] | None:
    """A test that rises or falls with the induction variable divides the lanes at one point.

    Gives the number of lanes before it, which may be outside the vector, and whether the test holds in them.
    """
    excess = linear.as_negative(test)
    if excess is None or touched(test) or may_fault(test) or any(map(ranges.may_wrap, (*test.args, excess))):
        return None
    slope, at_first = linear.slope(excess, induction_var), substitute(excess, {induction_var: first})
    if not isinstance(slope, ir.Const) or not slope.value:
        return None
    # A falling value is negative where its complement, which rises, is not.
    shortfall = linear.sub(0, at_first) if slope.value > 0 else linear.add(at_first, 1)
    count = linear.ceil_div(shortfall, abs(int(slope.value)))
    return None if any(map(ranges.may_wrap, traversal.find(count, ir.Op))) else (count, slope.value > 0)


def fits_32_bits(expr: ir.Expr, ranges: Ranges) -> bool:
    """Whether it is an int64 that lies strictly within int32's range, whose ends can then stand for all beyond."""
    return expr.dtype is INT64 and all(abs(end) < MOST_IN_32_BITS for end in ranges.interval(expr))


def word_in_memory(expr: ir.Expr) -> ir.Load | None:
    """The load of the lowest part of an int32 that is put together from its neighbours, and so can be read whole."""
    parts = [_part(each) for each in linear.arguments("or", expr)] if expr.dtype is INT32 else []
    if not parts or not (first := parts[0]) or len(parts) * first[0].dtype.size != INT32.size:
        return None
    lowest, bits = first[0], 8 * first[0].dtype.size
    start = linear.offset(lowest.buffer, lowest.indices)
    for number, part in enumerate(parts):
        if not part or (part[0].buffer, part[1]) != (lowest.buffer, bits * number):
            return None
        if linear.sub(linear.offset(lowest.buffer, part[0].indices), start) != ir.Const(number):
            return None
    return lowest


def _part(expr: ir.Expr) -> tuple[ir.Load, int] | None:
    """A load's own bits, and how far they are shifted."""
    match expr:
        case ir.Op("lshift", (inner, ir.Const(int(shift)))) if (part := _part(inner)) and not part[1]:
            return part[0], shift
        case ir.Op(
            "and", (ir.Cast((ir.Load() as load) | ir.Op("to_bits", (ir.Load() as load,))) as cast, ir.Const(mask))
        ):
            is_whole = cast.value.dtype.is_integer and mask == 2 ** (8 * load.dtype.size) - 1
            is_plain = is_whole and not (touched(load.indices) or may_fault(load))
            return (load, 0) if is_plain else None
    return None


def in_32_bit_lanes(field: ir.Expr) -> ir.Expr | None:
    """Some bits of a narrow integer in memory, as an int32. Widened first, all its fields share that one shuffle."""
    match field:
        case ir.Op("and" | "rshift" as name, (whole, other), dtype) if dtype.is_integer and dtype.size < INT32.size:
            inner = ir.Cast(whole, INT32) if isinstance(whole, ir.Load) else in_32_bit_lanes(whole)
            return inner and ir.Op(name, (inner, build.cast(other, INT32)), INT32)
    return None


def interleaved_stores(block: ir.Block, varying: Varying) -> list[list[int]]:
    """Strided stores that together fill a stretch of memory, and so can be shuffled and stored together.

    Gives each group's positions in the block, in the order of their elements. All may wait for the last to be reached.
    Either the group fills the gaps between the lanes, or those are wide, and it gives each lane a short row.
    """
    fields: dict[tuple[ir.Buffer, ir.Expr, int], dict[int, int]] = defaultdict(dict)
    for position, stmt in enumerate(block):
        if not isinstance(stmt, ir.Store | ir.Update) or (isinstance(stmt, ir.Update) and stmt.atomic):
            continue
        if stmt.indices and not (touched(stmt.indices) or may_fault(stmt.indices)):
            offset = Linear.of(linear.offset(stmt.buffer, stmt.indices))
            start = Linear(offset.terms).expr()
            match linear.slope(start, varying.var):
                case ir.Const(int(step)) if step >= 2:
                    fields[stmt.buffer, start, step][offset.constant] = position
    groups = []
    for (_, _, step), positions in fields.items():
        while positions:
            nearby = range(min(positions), min(positions) + min(step, _MOST_TURNED))
            group = [positions.pop(element) for element in takewhile(positions.__contains__, nearby)]
            is_enough = len(group) >= (step if step <= SHUFFLED_STRIDE else _FEWEST_TURNED)
            if is_enough and _can_wait(block, group):
                groups.append(group)
    return groups


def _can_wait(block: ir.Block, group: list[int]) -> bool:
    """Whether their buffer is used in between only to read elements that the group has yet to store."""
    stores = {position: stmt for position in group if isinstance(stmt := block[position], ir.Store | ir.Update)}
    buffer = stores[group[0]].buffer
    for position in range(min(group), max(group) + 1):
        unwritten = [store.indices for at, store in stores.items() if at >= position]
        others = [use for use in accesses(block[position], buffer) if use is not stores.get(position)]
        if not all(isinstance(use, ir.Load) and use.indices in unwritten for use in others):
            return False
    return not traversal.jumps(block[min(group) : max(group) + 1])


def field_of(access: Access, step: ir.Expr | None) -> int | None:
    """Its place in a short row, such as a complex number, if the rows of the lanes lie one after another."""
    if not (isinstance(step, ir.Const) and 2 <= abs(step.value) <= SHUFFLED_STRIDE):
        return None
    match access.indices[-1], access.buffer.shape[-1], linear.strides(access.buffer)[-1]:
        case ir.Const(int(field)), ir.Const(length), ir.Const(1) if 0 <= field < length == abs(step.value):
            return field
    return None


def strided_loads(block: ir.Block, induction_var: ir.Var) -> dict[_Rows, _Columns]:
    """Those that can be made at the top of the block, grouped by the rows that they read."""
    changing = written(block)
    groups: dict[_Rows, _Columns] = defaultdict(lambda: defaultdict(list))
    for stmt in block:
        if may_fault(stmt):
            break  # an access after a check may rely on it
        for load in unconditional_loads(stmt.value) if isinstance(stmt, ir.Store | ir.Update) else ():
            if load.buffer in changing or touched(load.indices):
                continue
            offset = Linear.of(linear.offset(load.buffer, load.indices))
            start = Linear(offset.terms).expr()
            step = linear.slope(start, induction_var)
            if step is not None and not (isinstance(step, ir.Const) and abs(step.value) < FEWEST_COLUMNS):
                groups[load.buffer, start, step][offset.constant].append(load)
    return groups


def column_runs(columns: Iterable[int], longest: int) -> Iterator[range]:
    """Stretches of neighbouring columns that are worth a transpose. Each length is a power of two."""
    left = set(columns)
    while left:
        run = range(min(left), min(left) + longest)
        while not left.issuperset(run):
            run = run[: len(run) // 2]
        left.difference_update(run)
        if len(run) >= FEWEST_COLUMNS:
            yield run


def anticipated(loop: ir.For, lane: ir.Var) -> list[ir.Load]:
    """The elements that an iteration was asked to fetch, in a vector loop over `lane`. They may lie outside tensors."""
    elements = []
    for name, distance in loop.ahead:
        for use in (use for use in accesses(loop.body) if use.buffer.name == name):
            is_plain = not (touched(use.indices) or may_fault(use.indices) or traversal.loops_in(loop.body))
            if is_plain and linear.slope(linear.offset(use.buffer, use.indices), lane) == build.ONE:
                elements.append(_flat(use.buffer, linear.add(linear.offset(use.buffer, use.indices), distance)))
                break
    return elements


def _flat(buffer: ir.Buffer, offset: ir.Expr) -> ir.Load:
    return ir.Load(replace(buffer, shape=(linear.product(buffer.shape),), strides=None), (offset,))


def upcoming(program: ir.Program, load: ir.Load, varying: Varying) -> ir.Load | None:
    """What to prefetch for a lookup: the same part of the row that a later entry of the list of rows names.

    It may lie outside the table. The list is read only where the load has just read it, so it has an end to stop at.
    """
    rows = [index for index in load.indices if touched(index)]
    if load.buffer not in program.inputs or len(rows) != 1 or varying.affects(rows[0]):
        return None
    typical = Ranges.typical(program)
    if load.buffer.dtype.size * math.prod(typical.interval(n)[1] for n in load.buffer.shape) < _SMALLEST_TABLE:
        return None
    match traversal.find(row := transform(rows[0], unchecked), ir.Load):
        case [lookup] if lookup.buffer in program.inputs and lookup.buffer.strides is None and variables(lookup):
            # The list is taken as flat, so that the end of one of its rows looks into the next.
            ahead = linear.add(linear.offset(lookup.buffer, lookup.indices), _DISTANCE)
            last = linear.sub(linear.product(lookup.buffer.shape), 1)
            element = _flat(lookup.buffer, build.op("max", build.op("min", ahead, last), build.ZERO))
            later = transform(row, lambda node: element if node == lookup else node)
            return replace(load, indices=tuple(later if index is rows[0] else index for index in load.indices))
    return None


def unchecked(index: ir.Expr) -> ir.Expr:
    """Without the check and the wrapping around it."""
    match index:
        case ir.Check(value) | ir.Op("wrap", (value, _)):
            return unchecked(value)
    return index
