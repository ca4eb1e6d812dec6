"""Checkpointing: a long recurrence is taped a stretch at a time, from a state that was saved at the stretch's start.

    for t in range(n):              for stretch in range(ceil(n / 16)):
        s = f(s, t)                     s_now = s
                                        for t in the stretch:  s_now = f(s_now, t)
                                        s = s_now

The tapes of `s_now` then last for one stretch. Memory is laid out before a call's scalars are known, so a loop with no
bound cannot have a checkpoint for every stretch. It gets a table of fixed size at each of two levels. Each level costs
one more run of the loop, and only if the loop outlasts what the level below covers.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from hybrid.analysis.places import Place
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import INT64
from hybrid.ir.nodes import Indices
from hybrid.ir.powers_of_two import power_of_two_below
from hybrid.ir.rebuilding import Names, clone, renamed, replace_each, substitute
from hybrid.ir.traversal import allocated, find, results_of, touched
from hybrid.transforms.autodiff.activity import REVERSING, resolved, value_only
from hybrid.transforms.autodiff.forward import as_run
from hybrid.transforms.autodiff.pruning import pruned, writing_only
from hybrid.transforms.autodiff.tapes import typical_elements

SHORTEST_STRETCH, LONGEST_STRETCH = 16, 1024
FEWEST_SLOTS, MOST_SLOTS = 32, 512  # in a table of checkpoints
_STRETCH_BYTES = 2**18  # of tape, which stay in an L2 cache
_TABLE_BYTES = 2**25
_State = Callable[[ir.Buffer, Indices], ir.Load]  # where one copy of the state has an element of a buffer


def in_levels(program: ir.Program, loop: ir.For, taped: Collection[ir.Buffer]) -> ir.Program:
    """For a loop that has no bound, and whose backward pass needs old values of the buffers in `taped`."""
    needed = touched(pruned((resolved(loop),), taped)).intersection(results_of(loop.body))
    size = max(1, _bytes(Place(program), needed))
    length = min(max(power_of_two_below(max(1, _STRETCH_BYTES // size)), SHORTEST_STRETCH), LONGEST_STRETCH)
    slots = min(max(power_of_two_below(max(1, _TABLE_BYTES // size)), FEWEST_SLOTS), MOST_SLOTS)
    return _instead(program, loop, _Levels(program, loop, length, slots).statements())


def _bytes(place: Place, buffers: Collection[ir.Buffer]) -> int:
    return sum(typical_elements(place, buffer.shape) * buffer.dtype.size for buffer in buffers)


def _instead(program: ir.Program, loop: ir.For, block: ir.Block) -> ir.Program:
    return replace(program, body=replace_each(program.body, ir.For, lambda o: block if o.name == loop.name else o))


def _in(twins: dict[ir.Buffer, ir.Buffer], *entry: ir.Expr) -> _State:
    return lambda buffer, element: ir.Load(twins[buffer], (*entry, *element))


class _Recurrence:
    """Writes the pieces that stand in for a loop. Its state is what it both writes and reads."""

    def __init__(self, program: ir.Program, loop: ir.For) -> None:
        self.loop, self.names = loop, Names(program)
        read = {load.buffer for load in find(resolved(loop.body), ir.Load)}
        self.state = [buffer for buffer in results_of(loop.body) if buffer in read]

    def twins(self, suffix: str, *slots: ir.Expr) -> dict[ir.Buffer, ir.Buffer]:
        return {buffer: build.twin(buffer, suffix, self.names, (*slots, *buffer.shape)) for buffer in self.state}

    def copy(self, source: _State, target: _State) -> ir.Block:
        stmts: list[ir.Stmt] = []
        for buffer in self.state:
            element = build.loop_vars_for(buffer, self.names)
            to = target(buffer, element)
            stmts += build.nest(element, buffer.shape, [ir.Store(to.buffer, to.indices, source(buffer, element))])
        return tuple(stmts)

    def iterations(self, first: ir.Expr, count: ir.Expr) -> ir.For:
        loop_var = ir.Var(self.names.fresh(self.loop.name))
        body = substitute(clone(as_run(self.loop).body, self.names), {self.loop.var: linear.add(first, loop_var)})
        return ir.For(loop_var, build.ZERO, count, body, span=self.loop.span)

    def on_a_copy(self, loop: ir.For, checkpoint: _State | None = None) -> ir.Block:
        """The copy's value may come from a checkpoint. Its gradient goes to the state either way."""
        own = self.twins("_now")
        start = self.copy(ir.Load, _in(own))
        start = (ir.If(REVERSING, start, self.copy(checkpoint, _in(own))),) if checkpoint else start
        return *map(ir.Allocate, own.values()), *start, renamed(loop, own), *self.copy(_in(own), ir.Load)


class _Levels(_Recurrence):
    """A lap is as long as the two tables can cover. Only a loop with several laps is rerun from its start."""

    def __init__(self, program: ir.Program, loop: ir.For, length: int, slots: int) -> None:
        super().__init__(program, loop)
        self._spacings, self._slots = (length * slots, length), ir.Const(slots)
        self._start, self._trips = (ir.Buffer(self.names.fresh(name), INT64) for name in ("start", "trips"))

    def statements(self) -> ir.Block:
        first, start = self.twins("_first"), ir.Store(self._start, (), self.loop.start)
        count = ir.Store(self._trips, (), linear.sub(as_run(self.loop).stop, ir.Load(self._start)))
        lap = ir.Var(self.names.fresh(f"{self.loop.name}_lap"))
        laps = linear.ceil_div(ir.Load(self._trips), linear.mul(self._spacings[0], self._slots))
        body = self._level(_in(first), build.ZERO, linear.mul(lap, self._slots), self._spacings)
        # The loop itself works on a copy too, so that it can be run again to find how long it is.
        whole = (*self.on_a_copy(self.loop), count)
        return (
            *map(ir.Allocate, (self._start, self._trips, *first.values())),
            value_only(*self.copy(ir.Load, _in(first)), start),
            ir.If(REVERSING, (ir.For(lap, build.ZERO, laps, body, span=self.loop.span),), whole),
        )

    def _level(self, origin: _State, done: ir.Expr, skipped: ir.Expr, spacings: Sequence[int]) -> ir.Block:
        """A table's worth of stretches, which begin so many `skipped` after the origin."""
        spacing, *finer = spacings
        left = linear.sub(ir.Load(self._trips), linear.add(done, linear.mul(skipped, spacing)))
        count = build.op("min", self._slots, linear.ceil_div(left, spacing))
        table, stretch = self.twins("_checkpoints", self._slots), ir.Var(self.names.fresh(f"{self.loop.name}_stretch"))
        fill = self._fill(table, origin, done, linear.add(skipped, count, -1), spacing)
        done = linear.add(done, linear.mul(linear.add(skipped, stretch), spacing))
        if finer:
            body = self._level(_in(table, stretch), done, build.ZERO, finer)
        else:
            length = build.op("min", ir.Const(spacing), linear.sub(ir.Load(self._trips), done))
            body = self.on_a_copy(self.iterations(self._after(done), length), _in(table, stretch))
        stretches = ir.For(stretch, build.ZERO, count, body, span=self.loop.span)
        return *map(ir.Allocate, table.values()), value_only(*fill), stretches

    def _fill(
        self, table: dict[ir.Buffer, ir.Buffer], origin: _State, done: ir.Expr, count: ir.Expr, spacing: int
    ) -> ir.Block:
        """Runs so many stretches. The table is a ring, and is left with the checkpoints of the last lap."""
        again, stretch = self.twins("_again"), ir.Var(self.names.fresh(f"{self.loop.name}_ahead"))
        run = self.iterations(self._after(linear.add(done, linear.mul(stretch, spacing))), ir.Const(spacing))
        body = renamed(writing_only((run,), {*self.state, *allocated(run.body)}), again)
        body += self.copy(_in(again), _in(table, build.op("mod", linear.add(stretch, 1), self._slots)))
        return (
            *map(ir.Allocate, again.values()),
            *self.copy(origin, _in(again)),
            *self.copy(origin, _in(table, build.ZERO)),
            ir.For(stretch, build.ZERO, count, body, span=self.loop.span),
        )

    def _after(self, done: ir.Expr) -> ir.Expr:
        return linear.add(self.loop.start if isinstance(self.loop.start, ir.Const) else ir.Load(self._start), done)
