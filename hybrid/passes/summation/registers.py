"""Cuts the chains of sums that are held in scalars. Assumes that jammed loops have been written out.

    for k in range(n):            part = 0
        total += x[k]             for k in range(n):
                                      if (k + 1) % 64 == 0:
                                          total += part
                                          part = 0
                                      part += x[k]
                                  total += part

Where there may be many parts, they are added up with compensation. A loop over lanes or threads already gives each of
them a part, so it is only split, into stretches that are short enough.
"""

import math
from dataclasses import replace

from hybrid.analysis.places import Guard, Place, band, loops_on
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.nodes import LoopKind, in_register
from hybrid.ir.traversal import Names, find, loops_in, statements, transform
from hybrid.passes.summation import chains
from hybrid.passes.summation.chains import Loop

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
        if isinstance(loop, ir.For) and loop.kind in _SHARED:
            return self._shared(loop, place)
        body, inner = self.block(loop.body, place.within(loop if isinstance(loop, ir.For) else Guard()))
        loop = replace(loop, body=body)
        if not inner or any(each.kind is LoopKind.BLOCK for each in loops_in((loop,))):
            return (loop,), {}
        return self._serial(loop, place, {buffer: inner[buffer] for buffer in chains.sums_of(loop) if buffer in inner})

    def _shared(self, loop: ir.For, place: Place) -> tuple[ir.Block, _Chains]:
        """Directly nested loops over threads count as one."""
        loops = [
            each for depth, each in enumerate(band(loop)) if {o.kind for o in band(loop)[: depth + 1]} == {loop.kind}
        ]
        body, inner = self.block(loops[-1].body, place.within(*loops))
        for each in reversed(loops):
            body = (loop := replace(each, body=body),)
        if not (sums := [buffer for buffer in chains.sums_of(loop) if buffer in inner]):
            return body, {}
        ranges = place.ranges.within(*loops)
        if loop.kind is LoopKind.VECTOR and any(outer.kind in ir.GPU_KINDS for outer in loops_on(place.path)):
            return body, {buffer: inner[buffer] * loop.width for buffer in sums}  # one thread runs all of its lanes
        each_trip = max(map(inner.__getitem__, sums)) * math.prod(chains.most_trips(o, ranges) for o in loops[1:])
        once, limit = dict.fromkeys(sums, 1.0), chains.LIMITS.usual
        if each_trip * chains.most_trips(loop, ranges) <= limit.longest * loop.width:
            return body, once
        stretch = max(
            loop.width if len(loops) == 1 else 1, chains.power_of_two_within(limit.part * loop.width / each_trip)
        )
        if chains.is_within(loop, place, 2 * stretch):
            return body, once
        number = ir.Var(self._names.fresh(f"{loop.name}_stretch"))
        trips = linear.sub(build.op("max", loop.start, loop.stop), loop.start)
        start = linear.add(loop.start, linear.mul(number, stretch))
        short = replace(loop, start=start, stop=build.op("min", linear.add(start, stretch), loop.stop))
        return self._serial(
            ir.For(number, build.ZERO, linear.ceil_div(trips, stretch), (short,), span=loop.span), place, once
        )

    def _serial(self, loop: Loop, place: Place, inner: _Chains) -> tuple[ir.Block, _Chains]:
        if not inner:
            return (loop,), {}
        updates = (stmt for stmt in statements(loop.body) if isinstance(stmt, ir.Update))
        is_tile = len({each.buffer for each in updates if each.buffer in inner and find(each, ir.Load)[1:]}) >= _TILE
        limit = chains.LIMITS.tile if is_tile else chains.LIMITS.usual
        each_trip, trips = max(inner.values()), chains.most_trips(loop, place.ranges)
        if each_trip * trips > limit.longest and chains.is_within(loop, place, short := int(limit.longest / each_trip)):
            trips = short
        if each_trip * trips <= limit.longest or trips == 1:
            return (loop,), {buffer: length * trips for buffer, length in inner.items()}
        period = chains.power_of_two_within(limit.part / each_trip)
        is_plain = trips / period <= limit.plain_parts
        before, flush, after, parts = list[ir.Stmt](), list[ir.Stmt](), list[ir.Stmt](), dict[ir.Buffer, ir.Buffer]()
        for buffer in inner:
            parts[buffer], setup = chains.zeroed("part", buffer, self._names)
            part = ir.Load(parts[buffer])
            last: ir.Expr = part
            before += setup
            if is_plain:
                flush += (ir.Update(buffer, (), part, "add"),)
            else:
                (total, setup), (lost, more) = (chains.zeroed(name, buffer, self._names) for name in ("sum", "lost"))
                before += setup + more
                flush += chains.compensated(ir.Load(total), ir.Load(lost), part, self._names)
                last = build.op("add", ir.Load(total), part)
            flush += (chains.cleared(part),)
            after += (ir.Update(buffer, (), last, "add"),)

        def into_parts(node: ir.Expr | ir.Stmt) -> ir.Expr | ir.Stmt:
            return (
                replace(node, buffer=parts[node.buffer])
                if isinstance(node, ir.Update) and node.buffer in parts
                else node
            )

        counting, first = chains.periodically(loop, period, flush, self._names)
        loop = replace(loop, body=first + transform(loop.body, into_parts))
        return (*before, *counting, loop, *after), dict.fromkeys(inner, trips // period + 1 if is_plain else 1)
