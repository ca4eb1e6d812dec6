"""Cuts the chains of sums that are held in scalars. Assumes that jammed loops have been written out.

    for k in range(n):            for first in range(0, n, 64):
        total += x[k]                 part = 0
                                      for k in range(first, min(first + 64, n)):
                                          part += x[k]
                                      total += part

Where there may be many parts, they are added up with compensation. A loop that cannot be split, such as a `while`,
counts its iterations instead. In a loop over lanes or threads, each of those has a part already.
"""

import math
from dataclasses import replace
from itertools import takewhile

from hybrid.analysis.places import Guard, Place, band, loops_on
from hybrid.analysis.ranges import Ranges
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import INT64
from hybrid.ir.nodes import LoopKind, in_register
from hybrid.ir.powers_of_two import power_of_two_below
from hybrid.ir.rebuilding import Names, renamed
from hybrid.ir.traversal import accesses, find, jumps, loops_in, statements
from hybrid.transforms.passes.summation import chains
from hybrid.transforms.passes.summation.chains import Loop, Sum

_ENDLESS = 2**62  # iterations
_Chains = dict[ir.Buffer, float]
_TILE = 6  # sums of several operands, in one loop
_SHARED = (LoopKind.VECTOR, LoopKind.THREAD)


def add_in_parts(program: ir.Program) -> ir.Program:
    if program.strict:
        return program
    return replace(program, body=_Cutter(program).block(program.body, Place(program))[0])


class _Cutter:
    def __init__(self, program: ir.Program) -> None:
        self._program, self._names = program, Names(program)

    def block(self, block: ir.Block, place: Place) -> tuple[ir.Block, _Chains]:
        """Also gives the chain that one run of the block adds to each scalar."""
        result, lengths = list[ir.Stmt](), _Chains()
        for stmt in block:
            new: ir.Block = (stmt,)
            added: _Chains = {}
            match stmt:
                case ir.Update(buffer, op="add", atomic=False) if in_register(self._program, buffer):
                    added = {buffer: 1}
                case ir.For() | ir.While():
                    new, added = self._loop(stmt, place)
                case ir.If(_, then, otherwise):
                    (then, one), (otherwise, other) = (self.block(arm, place) for arm in (then, otherwise))
                    new = (replace(stmt, then=then, otherwise=otherwise),)
                    added = {buffer: max(one.get(buffer, 0), other.get(buffer, 0)) for buffer in one | other}
            result += new
            lengths |= {buffer: lengths.get(buffer, 0) + length for buffer, length in added.items()}
        return tuple(result), lengths

    def _loop(self, loop: Loop, place: Place) -> tuple[ir.Block, _Chains]:
        original, loops = loop, _run_together(loop)
        inside = place.within(*(each if isinstance(each, ir.For) else Guard() for each in loops))
        body, inner = self.block(loops[-1].body, inside)
        for each in reversed(loops):
            body = (loop := replace(each, body=body),)
        if not inner or any(each.kind is LoopKind.BLOCK for each in loops_in(body)):
            return body, {}
        others = math.prod(chains.most_trips(each, inside.ranges) for each in loops[1:])
        inner = {buffer: inner[buffer] * others for buffer in chains.sums_of(loop) if buffer in inner}
        if not inner:
            return body, {}
        is_in_a_thread = any(outer.kind in ir.GPU_KINDS for outer in loops_on(place.path))
        if isinstance(loop, ir.For) and loop.kind is LoopKind.VECTOR and is_in_a_thread:
            return body, {buffer: length * loop.width for buffer, length in inner.items()}
        cut, added = self._cut(loop, place, inner)
        if cut == (original,) or not _may_stay(original, inner):
            return cut, added
        lanes, worst = _lanes(loop), max(inner, key=lambda buffer: len(accesses(original, buffer)))
        longest = _limit_for(loop, inner).longest
        in_all_lanes = longest * (1 if loops_in(loop.body) else lanes)
        versions = Sum(original, place, worst).unless_short(cut, in_all_lanes, self._names)
        return versions, added if versions is cut or lanes > 1 else dict.fromkeys(added, longest)

    def _cut(self, loop: Loop, place: Place, inner: _Chains) -> tuple[ir.Block, _Chains]:
        """`inner` has the chains of one iteration."""
        lanes = _lanes(loop)
        limit, each_trip = _limit_for(loop, inner), max(inner.values())
        short, trips = max(1, int(limit.longest * lanes / each_trip)), chains.most_trips(loop, place.ranges)

        def after(count: float) -> _Chains:
            return {buffer: 1 if lanes > 1 else length * count for buffer, length in inner.items()}

        if trips <= short or chains.is_within(loop, place, short):
            return (loop,), after(min(trips, short))
        period = power_of_two_below(limit.part * lanes / each_trip)
        period = max(period, lanes) if isinstance(loop, ir.For) and loop.kind is LoopKind.VECTOR else period
        is_plain = trips / period <= limit.plain_parts
        parts = _Parts(list(inner), is_plain, self._names)
        added = dict.fromkeys(inner, trips // period + 1 if is_plain else 1)
        if not isinstance(loop, ir.For) or jumps(loop.body):
            return self._counted(loop, parts, period), added
        return self._split(loop, place.ranges, parts, period), added

    def _split(self, loop: ir.For, ranges: Ranges, parts: "_Parts", period: int) -> ir.Block:
        body = renamed(loop.body, parts.of)
        if period == 1 and loop.kind is LoopKind.SERIAL:
            return *parts.before, replace(loop, body=(*parts.begin, *body, *parts.add())), *parts.after
        number = ir.Var(self._names.fresh(f"{loop.name}_stretch"))
        trips = linear.sub(build.op("max", loop.start, loop.stop), loop.start)
        start, count = linear.add(loop.start, linear.mul(number, period)), linear.ceil_div(trips, period)
        is_even = isinstance(trips, ir.Const) and trips.value % period == 0
        stop = linear.add(start, period) if is_even else build.op("min", linear.add(start, period), loop.stop)
        if ranges.overflows(ir.Op("add", (loop.stop, ir.Const(period)), INT64)) or not ranges.can_count(loop):
            # Bounds from data may lie near the ends of int64. A longer loop than this would never finish.
            longest = ir.Const(_ENDLESS)
            is_endless = build.op("or", build.op("lt", trips, build.ZERO), build.op("gt", trips, longest))
            trips = build.select(is_endless, longest, trips)
            count = linear.ceil_div(trips, period)
            stop = linear.add(start, build.op("min", ir.Const(period), linear.sub(trips, linear.mul(number, period))))
        body = *parts.begin, replace(loop, start=start, stop=stop, body=body), *parts.add()
        stretches = ir.For(number, build.ZERO, count, body, span=loop.span)
        return *parts.before, stretches, *parts.after

    def _counted(self, loop: Loop, parts: "_Parts", period: int) -> ir.Block:
        clear = [stmt for stmt in parts.begin if isinstance(stmt, ir.Store)]
        counting, first = chains.periodically(loop, period, [*parts.add(), *clear], self._names)
        counted = replace(loop, body=first + renamed(loop.body, parts.of))
        return *parts.before, *parts.begin, *counting, counted, *parts.add(), *parts.after


class _Parts:
    """The scalars for the parts of some sums, and the statements that use them."""

    def __init__(self, sums: list[ir.Buffer], is_plain: bool, names: Names) -> None:
        self._names, self.of = names, dict[ir.Buffer, ir.Buffer]()
        self._totals: dict[ir.Buffer, tuple[ir.Load, ir.Load]] = {}
        self.before, self.begin, self.after = list[ir.Stmt](), list[ir.Stmt](), list[ir.Stmt]()
        for buffer in sums:
            self.of[buffer], setup = chains.zeroed("part", buffer, names)
            self.begin += setup
            if not is_plain:  # lanes and threads may add to the sum itself, but not read it
                (total, setup), (lost, more) = (chains.zeroed(name, buffer, names) for name in ("sum", "lost"))
                self._totals[buffer] = ir.Load(total), ir.Load(lost)
                self.before += setup + more
                self.after += (ir.Update(buffer, (), ir.Load(total), "add"),)

    def add(self) -> ir.Block:
        steps = list[ir.Stmt]()
        for buffer, part in self.of.items():
            if buffer in self._totals:
                steps += chains.compensated(*self._totals[buffer], ir.Load(part), self._names)
            else:
                steps += (ir.Update(buffer, (), ir.Load(part), "add"),)
        return tuple(steps)


def _run_together(loop: Loop) -> list[Loop]:
    """Directly nested loops over threads count as one."""
    if isinstance(loop, ir.For) and loop.kind is LoopKind.THREAD:
        return [*takewhile(lambda each: each.kind is LoopKind.THREAD, band(loop))]
    return [loop]


def _limit_for(loop: Loop, sums: _Chains) -> chains.Limit:
    updates = (stmt for stmt in statements(loop.body) if isinstance(stmt, ir.Update) and stmt.buffer in sums)
    is_tile = len({each.buffer for each in updates if find(each, ir.Load)[1:]}) >= _TILE
    return chains.LIMITS.tile if is_tile else chains.LIMITS.usual


def _lanes(loop: Loop) -> int:
    return loop.width if isinstance(loop, ir.For) and loop.kind in _SHARED else 1


def _may_stay(loop: Loop, sums: _Chains) -> bool:
    """Whether the loop would be right as it is, if its own sums were short."""
    updates = (stmt for stmt in statements(loop.body) if isinstance(stmt, ir.Update) and stmt.buffer.dtype.is_float)
    has_others = loops_in(loop.body) and any(each.buffer not in sums and each.op == "add" for each in updates)
    return not has_others and not any(each.kind is LoopKind.THREAD for each in loops_in((loop,)))
