"""Differentiates a recurrence whose length nothing bounds, such as a while loop, with tapes of a fixed length.

The backward pass takes the iterations a stretch at a time. It gets the state at the start of a stretch by running the
loop again from the beginning, so only a loop that outlasts one stretch pays anything.
"""

from collections.abc import Collection
from dataclasses import replace

from hybrid.analysis.places import Place
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import INT64
from hybrid.ir.traversal import Names, clone, renamed, replace_each, results_of, substitute
from hybrid.transforms.autodiff.activity import REVERSING, value_only
from hybrid.transforms.autodiff.forward import as_run
from hybrid.transforms.autodiff.layout import copy
from hybrid.transforms.autodiff.tapes import typical_elements

SHORTEST_STRETCH, LONGEST_STRETCH = 64, 4096
_STRETCH_BYTES = 2**18
_Twins = dict[ir.Buffer, ir.Buffer]


def in_stretches(program: ir.Program, loop: ir.For, taped: Collection[ir.Buffer]) -> ir.Program:
    """Afterwards the loop overwrites only copies of the buffers in `taped`."""
    instead = _Stretches(program, loop, taped).statements()

    return replace(program, body=replace_each(program.body, ir.For, lambda o: instead if o.name == loop.name else o))


class _Stretches:
    def __init__(self, program: ir.Program, loop: ir.For, taped: Collection[ir.Buffer]) -> None:
        self._loop, self._run, self._names = loop, as_run(loop), Names(program)
        self._state = results_of(loop.body)
        self._taped = [buffer for buffer in self._state if buffer in taped]
        self._first = self._twins(self._state, "_first")
        self._start, self._trips = (ir.Buffer(self._names.fresh(name), INT64) for name in ("start", "trips"))
        size = sum(typical_elements(Place(program), buffer.shape) * buffer.dtype.size for buffer in taped)
        self._length = min(max(_STRETCH_BYTES // max(size, 1), SHORTEST_STRETCH), LONGEST_STRETCH)

    def statements(self) -> ir.Block:
        # The loop itself works on copies too, so that it can be run again to find how long it is.
        own, start = self._twins(self._taped, "_now"), ir.Store(self._start, (), self._loop.start)
        count = ir.Store(self._trips, (), linear.sub(self._run.stop, ir.Load(self._start)))
        whole = (*map(ir.Allocate, own.values()), *self._copy_in(own), renamed(self._loop, own), *self._copy_out(own))
        return (
            *map(ir.Allocate, (self._start, self._trips, *self._first.values())),
            value_only(*self._copy_in(self._first), start),
            ir.If(REVERSING, (self._stretches(),), (*whole, count)),
        )

    def _stretches(self) -> ir.For:
        own, again = self._twins(self._taped, "_now"), self._twins(self._state, "_again")
        stretch, trips = ir.Var(self._names.fresh(f"{self._loop.name}_stretch")), ir.Load(self._trips)
        done = linear.mul(stretch, self._length)
        catch_up = (
            *map(ir.Allocate, again.values()),
            *self._copy_in({self._first[buffer]: again[buffer] for buffer in again}),
            self._iterations(build.ZERO, done, again),
            *self._copy_in({again[buffer]: own[buffer] for buffer in own}),
        )
        body = (
            *map(ir.Allocate, own.values()),
            ir.If(REVERSING, self._copy_in(own), catch_up),
            self._iterations(done, build.op("min", ir.Const(self._length), linear.sub(trips, done)), own),
            *self._copy_out(own),
        )
        return ir.For(stretch, build.ZERO, linear.ceil_div(trips, self._length), body, span=self._loop.span)

    def _iterations(self, skipped: ir.Expr, count: ir.Expr, twins: _Twins) -> ir.Stmt:
        loop, loop_var = self._loop, ir.Var(self._names.fresh(self._loop.name))
        at = linear.add(loop.start if isinstance(loop.start, ir.Const) else ir.Load(self._start), skipped, loop_var)
        body = substitute(clone(self._run.body, self._names), {loop.var: at})
        return renamed(ir.For(loop_var, build.ZERO, count, body, span=loop.span), twins)

    def _twins(self, buffers: list[ir.Buffer], suffix: str) -> _Twins:
        return {buffer: build.twin(buffer, suffix, self._names) for buffer in buffers}

    def _copy_in(self, twins: _Twins) -> ir.Block:
        return tuple(stmt for source, target in twins.items() for stmt in copy(source, target, self._names))

    def _copy_out(self, twins: _Twins) -> ir.Block:
        return self._copy_in({own: buffer for buffer, own in twins.items()})
