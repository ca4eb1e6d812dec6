"""Checkpointing: a long recurrence is taped a stretch at a time, from the state that it had at the stretch's start.

    for t in range(n):              for stretch in range(ceil(n / 16)):
        s = f(s, t)                     s_now = s
                                        for t in the stretch:  s_now = f(s_now, t)
                                        s = s_now

The tapes of `s_now` then last for one stretch, and the tape of `s` holds the checkpoints.

Memory is laid out before a call's scalars are known, so a loop with no bound cannot have a checkpoint for every
stretch. It gets a table of fixed size at each of two levels. A level costs one more run of the loop, and only if the
loop outlasts what the level below covers.

Stretches are counted from the loop's end, so the first is the short one. That keeps their indices simple.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from hybrid.analysis.places import Place
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import INT64
from hybrid.ir.nodes import Indices
from hybrid.ir.powers_of_two import power_of_two_below
from hybrid.ir.rebuilding import Names, clone, renamed, replace_each, substitute, without_buffers
from hybrid.ir.traversal import find, is_arithmetic, jumps, results_of
from hybrid.transforms.autodiff.activity import REVERSING, resolved, value_only
from hybrid.transforms.autodiff.forward import as_run
from hybrid.transforms.autodiff.layout import Point
from hybrid.transforms.autodiff.pruning import pruned
from hybrid.transforms.autodiff.residuals import BYTE_PRICE, MOST_BYTES, work_of
from hybrid.transforms.autodiff.tapes import TapeAxis, typical_elements

LONGEST_STRETCH = 1024
_FEWEST_SLOTS, MOST_SLOTS = 32, 512  # in a table of checkpoints
_TABLE_BYTES = 2**25
_STRETCH_BYTES = 2**19  # of tape, which stay in an L2 cache
_CACHED_BYTES = 2**22  # of tape, that are quicker to read back than to make again
_FEWEST_STATES = 16  # that a stretch's tapes come to, so that copying the state costs little beside them
_LEAST_SAVING = 4  # times less memory
_LEAST_STEP = 256  # work, in the time that a step waits for the one before
_State = Callable[[ir.Buffer, Indices], ir.Load]  # where one copy of the state has an element of a buffer


def checkpointed(program: ir.Program, axes: Sequence[TapeAxis]) -> ir.Program | None:
    """Cuts the first loop that needs stretches, or gains by them. `axes` are those of the tapes that are read."""
    place = Place(program)
    for point in sorted({axis.loop for axis in axes}, key=lambda point: point.number):
        own = [axis for axis in axes if axis.loop is point]
        step = max(1, sum(typical_elements(place, axis.entry) * axis.tape.dtype.size for axis in own))
        if not (extent := own[0].extent):
            return _instead(program, point, _Levels(program, point).statements(step))
        assert isinstance(point.stmt, ir.For)
        is_plain = not jumps(point.stmt.body) and is_arithmetic(point.stmt.start)
        if is_plain and (length := paying_length(program, point, typical_elements(place, [extent]), step)):
            return _instead(program, point, (_Recurrence(program, point).in_stretches(length),))
    return None


def paying_length(program: ir.Program, point: Point, trips: int, step: int) -> int | None:
    """Of the stretches of a loop with a bound, whose tapes grow by `step` bytes in each iteration."""
    if trips * step <= _CACHED_BYTES:
        return None
    recurrence = _Recurrence(program, point)
    loop, state, length = recurrence.loop, recurrence.size, recurrence.stretch_length(step)
    if length * step > _STRETCH_BYTES:  # no cache will hold it, so take the least memory
        length = max(1, math.isqrt(trips * state // step))
    if _LEAST_SAVING * (length * step + trips // length * state) > trips * step:
        return None
    again = work_of(replace(program, body=(replace(loop, body=pruned(resolved(loop.body), recurrence.state)),)))
    is_cheap = max(again / trips, _LEAST_STEP) < BYTE_PRICE * step
    return length if is_cheap or trips * step > MOST_BYTES else None


def _instead(program: ir.Program, point: Point, block: ir.Block) -> ir.Program:
    assert isinstance(point.stmt, ir.For)
    name = point.stmt.name
    return replace(program, body=replace_each(program.body, ir.For, lambda loop: block if loop.name == name else loop))


def _in(twins: dict[ir.Buffer, ir.Buffer], *slot: ir.Expr) -> _State:
    return lambda buffer, element: ir.Load(twins[buffer], (*slot, *element))


def _allocations(*buffers: Iterable[ir.Buffer]) -> ir.Block:
    return tuple(ir.Allocate(buffer) for some in buffers for buffer in some)


class _Recurrence:
    """Writes the pieces that stand in for a loop. Its state is what it both writes and reads."""

    def __init__(self, program: ir.Program, point: Point) -> None:
        assert isinstance(point.stmt, ir.For)
        self.loop, self._names = point.stmt, Names(program)
        read = {load.buffer for load in find(resolved(self.loop.body), ir.Load)}
        self.state = [buffer for buffer in results_of(self.loop.body) if buffer in read]
        self.size = sum(typical_elements(Place(program), each.shape) * each.dtype.size for each in self.state)

    def stretch_length(self, step: int) -> int:
        return min(power_of_two_below(max(_STRETCH_BYTES, _FEWEST_STATES * self.size) / step), LONGEST_STRETCH)

    def in_stretches(self, length: int) -> ir.For:
        loop = self.loop
        count = linear.ceil_div(linear.distance(loop.start, loop.stop), length)

        def stretch(later: ir.Expr) -> ir.Block:
            return self._on_a_copy(self._stretch(loop.start, linear.sub(loop.stop, linear.mul(later, length)), length))

        return self._counting_down("stretch", count, stretch)

    def _counting_down(self, name: str, count: ir.Expr, body: Callable[[ir.Expr], ir.Block]) -> ir.For:
        """A loop that ends at zero. `body` is given the number of iterations that are still to come."""
        loop_var = ir.Var(self._names.fresh(f"{self.loop.name}_{name}"))
        return ir.For(loop_var, linear.sub(1, count), build.ONE, body(linear.sub(0, loop_var)), span=self.loop.span)

    def _stretch(self, start: ir.Expr, end: ir.Expr, length: int) -> ir.For:
        """The last so many iterations before `end`."""
        count = build.op("min", ir.Const(length), linear.sub(end, start))
        loop_var = ir.Var(self._names.fresh(self.loop.name))
        body = self._iteration(linear.add(linear.sub(end, count), loop_var))
        return ir.For(loop_var, build.ZERO, count, body, span=self.loop.span)

    def _iteration(self, at: ir.Expr) -> ir.Block:
        return substitute(clone(as_run(self.loop).body, self._names), {self.loop.var: at})

    def _on_a_copy(self, loop: ir.For, checkpoint: _State | None = None) -> ir.Block:
        """The copy's value may come from a checkpoint. Its gradient goes to the state either way."""
        own = self._twins("_now")
        start = self._copy(ir.Load, _in(own))
        start = (ir.If(REVERSING, start, self._copy(checkpoint, _in(own))),) if checkpoint else start
        return *_allocations(own.values()), *start, renamed(loop, own), *self._copy(_in(own), ir.Load)

    def _twins(self, suffix: str, *slots: ir.Expr) -> dict[ir.Buffer, ir.Buffer]:
        return {buffer: build.twin(buffer, suffix, self._names, (*slots, *buffer.shape)) for buffer in self.state}

    def _copy(self, source: _State, target: _State) -> ir.Block:
        stmts: list[ir.Stmt] = []
        for buffer in self.state:
            element = build.loop_vars_for(buffer, self._names)
            to = target(buffer, element)
            stmts += build.nest(element, buffer.shape, [ir.Store(to.buffer, to.indices, source(buffer, element))])
        return tuple(stmts)


class _Levels(_Recurrence):
    """A lap is as long as the two tables cover. A loop that has several is run again from its start for each."""

    def __init__(self, program: ir.Program, point: Point) -> None:
        super().__init__(program, point)
        self._slots = min(max(power_of_two_below(_TABLE_BYTES / max(1, self.size)), _FEWEST_SLOTS), MOST_SLOTS)
        self._start, self._stop = (ir.Buffer(self._names.fresh(name), INT64) for name in ("start", "stop"))

    def statements(self, step: int) -> ir.Block:
        first, length = self._twins("_first"), self.stretch_length(step)
        start, stop, lap = ir.Load(self._start), ir.Load(self._stop), length * self._slots**2

        def levels(later: ir.Expr) -> ir.Block:
            end = linear.sub(stop, linear.mul(later, lap))
            return self._level(_in(first), start, end, (length * self._slots, length))

        laps = self._counting_down("lap", linear.ceil_div(linear.sub(stop, start), lap), levels)
        # The loop itself works on a copy too, so that it can be run again to find how long it is.
        whole = (*self._on_a_copy(self.loop), ir.Store(self._stop, (), as_run(self.loop).stop))
        return (
            *_allocations((self._start, self._stop), first.values()),
            value_only(*self._copy(ir.Load, _in(first)), ir.Store(self._start, (), self.loop.start)),
            ir.If(REVERSING, (laps,), whole),
        )

    def _level(self, origin: _State, begin: ir.Expr, end: ir.Expr, spacings: Sequence[int]) -> ir.Block:
        """The stretches before `end` that one table covers. `origin` has the state as it was at `begin`."""
        spacing, *finer = spacings
        start, table = ir.Load(self._start), self._twins("_checkpoints", ir.Const(self._slots))
        count = build.op("min", ir.Const(self._slots), linear.ceil_div(linear.sub(end, start), spacing))

        def stretch(later: ir.Expr) -> ir.Block:
            own_end, checkpoint = linear.sub(end, linear.mul(later, spacing)), _in(table, later)
            if finer:
                return self._level(checkpoint, build.op("max", start, linear.sub(own_end, spacing)), own_end, finer)
            return self._on_a_copy(self._stretch(start, own_end, spacing), checkpoint)

        fill = (*self._copy(origin, _in(table, linear.sub(count, 1))), *self._fill(table, origin, begin, end, spacing))
        return *_allocations(table.values()), value_only(*fill), self._counting_down("stretch", count, stretch)

    def _fill(
        self, table: dict[ir.Buffer, ir.Buffer], origin: _State, begin: ir.Expr, end: ir.Expr, spacing: int
    ) -> ir.Block:
        """Runs on to the start of the last stretch. The states of earlier laps pass through the table's last slot."""
        again, at = self._twins("_again"), ir.Var(self._names.fresh(self.loop.name))
        body, stop = self._iteration(at), linear.sub(end, spacing)
        left = linear.sub(stop, linear.add(at, 1))
        slot = build.op("min", build.op("floordiv", left, ir.Const(spacing)), ir.Const(self._slots - 1))
        is_due = build.op("eq", build.op("mod", left, ir.Const(spacing)), build.ZERO)
        body = renamed(without_buffers(body, {*results_of(body)} - {*self.state}), again)
        body += (ir.If(is_due, self._copy(_in(again), _in(table, slot))),)
        run = ir.For(at, begin, stop, body, span=self.loop.span)
        return *_allocations(again.values()), *self._copy(origin, _in(again)), run
