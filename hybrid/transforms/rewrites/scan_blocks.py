"""The rewrite that regroups a scan: each block of its links is summed up as one link, and only those run in order."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial, reduce

from hybrid.analysis.dependence import carried
from hybrid.analysis.places import Place
from hybrid.analysis.scans import DELAY, LINEAR, Link, Scan, scans_of
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import FLOAT64, DType
from hybrid.ir.rebuilding import Names, clone, renamed, substitute
from hybrid.ir.traversal import allocated, find, results_of, touched, unstable
from hybrid.transforms.passes.scalars import without_unread
from hybrid.transforms.rewrites.step import Step, edit_block

_FLOOR = 2.0**-900  # that is added to a running product, to keep it from subnormal numbers, which are slow
_NEGLIGIBLE = 2.0**-800  # the floor's part in a product is less, by more than a float64's precision
_LEAST_NORMAL = {4: 2.0**-126, 8: 2.0**-1022}  # by a float's bytes

_Work = Callable[[ir.Expr, ir.Buffer], ir.Block]  # for an item, and the scalar that holds the state
_Summary = dict[str, ir.Expr]  # by the names that `_Algebra` gives its parts


@dataclass(frozen=True)
class SplitScan(Step):
    """A scan runs in blocks of `length` iterations. Those of `summaries` are independent, as are those of `blocks`.

    for i:                  for b in summaries:  total[b] = sum(x[i] for i in block b)
        h += x[i]           for b in carries:    start[b] = h;  h += total[b]
        y[i] = h            for b in blocks:     g = start[b];  for i in block b:  g += x[i];  y[i] = g

    `carries` goes through a block in order if its floats could overflow or are not finite, or a scale is over one.

    With a `fan`, that many blocks make a group, and `carries` goes by groups. The loop `folds` sums each group up
    before it, and `unfolds` finds the starts of each group's blocks after it. Their iterations are independent too.
    """

    length: int
    summaries: str
    carries: str
    blocks: str
    _: KW_ONLY
    fan: int = 1
    lean: bool = False  # for a GPU, where float64 may be slow and subnormal numbers are not
    summary = "scan {loop} in blocks of {length}: {summaries} sums each up, {carries} joins them, {blocks} runs them"

    @property
    def folds(self) -> str:
        return f"{self.summaries}_group"

    @property
    def unfolds(self) -> str:
        return f"{self.carries}_group"

    def rewrite(self, program: ir.Program, loop: ir.For, place: Place) -> ir.Program:
        names = self.require_new(program, self.summaries, self.carries, self.blocks, self.folds, self.unfolds)
        match scans_of(program, loop):
            case [Scan(link=Link() as link) as scan] if min(self.length, self.fan) > 0:
                state, ahead = scan.store.buffer, loop.body[: scan.first]
            case _:
                raise self.refusal("it does not carry just one scalar, by links that can be regrouped", loop)
        self.require_free([each for each in carried(place, loop) if each.buffer != state], loop)
        if touched((loop.start, loop.stop)):
            raise self.refusal("its bounds are data", loop)
        ahead = without_unread((*ahead, scan.store), unstable(ahead))[:-1]
        if results_of(ahead) or touched(scan.store.value) & allocated(loop.body) - allocated(ahead):
            raise self.refusal("working out its terms has other effects", loop)
        room = self.most_trips(loop, place)
        self.require_countable(loop, place, ir.Op("add", (loop.stop, ir.Const(self.length * self.fan)), loop.var.dtype))

        algebra = _Algebra(link, scan.store, self.lean)
        blocks = _Level(_Links(loop, room, ahead, algebra), self.length, algebra, names)
        top, carry = _Level(blocks, self.fan, algebra, names) if self.fan > 1 else blocks, ir.Var(self.carries)
        joining = ir.For(carry, build.ZERO, top.count, top.recording(carry, state), span=loop.span)
        body = blocks.summing(self.summaries)
        if top is blocks:
            body += (joining,)
        else:
            body += *top.summing(self.folds), joining, top.resuming(self.unfolds, blocks.recording)

        def running(at: ir.Expr, own: ir.Buffer) -> ir.Block:
            return renamed(substitute(loop.body, {loop.var: linear.add(loop.start, at)}), {state: own})

        def split(block: ir.Block, at: int) -> ir.Block:
            """If anything reads the scalar, it ends as the last iteration saw it, to the bit."""
            is_live = ir.Allocate(state) not in block or state in touched(block[at + 1 :])
            last = ir.Store(state, (), ir.Load(blocks.starts, (linear.sub(blocks.count, 1),)))
            ending = (ir.If(build.op("gt", blocks.count, build.ZERO), (last,)),) * is_live
            return *block[:at], *body, blocks.resuming(self.blocks, running, loop, is_live), *ending, *block[at + 1 :]

        return edit_block(program, self.loop, split)


class _Algebra:
    """A run of links does what one link does: its `scale` and `total`. The other parts tell whether that is safe.

    size       the sum of the terms' magnitudes
    steepest   the greatest magnitude of a scale
    peak       for a running product, the greatest magnitude on the way; `trough` is the least
    """

    def __init__(self, link: Link, store: ir.Store, lean: bool) -> None:
        self.store, self._link, self._lean = store, link, lean
        own = store.buffer.dtype
        is_rounded = own.is_float and link.op in ("add", LINEAR)
        self._dtype = link.scale.dtype if link.scale else FLOAT64 if is_rounded and not lean else own
        self.of_link: _Summary = {"scale": link.scale} if link.scale else {}
        if link.term:
            self.of_link["total"] = build.cast(link.term, self._dtype)
            self.of_link |= {"size": build.op("abs", link.term)} if is_rounded else {}
        if is_rounded and link.scale:
            parts = ("steepest", "peak", "trough") if lean and not link.term else ("steepest",)
            self.of_link |= dict.fromkeys(parts, build.op("abs", link.scale))

    def nothing(self, part: str) -> ir.Expr:
        """For no links."""
        reducers = {"scale": "mul", "size": "add", "steepest": "max", "peak": "mul", "trough": "mul"}
        op = reducers.get(part, "add" if self._link.op == LINEAR else self._link.op)
        dtype = self.of_link[part].dtype
        return build.const(0, dtype) if op == DELAY else build.identity(op, dtype)

    def appended(self, sums: dict[str, ir.Buffer], more: _Summary) -> ir.Block:
        """Takes the following links into a summary."""

        def updates(part: str) -> ir.Stmt:
            own, value = sums[part], more[part]
            match part:
                case "peak" | "trough":
                    reached = build.op("mul", build.op("abs", ir.Load(sums["scale"])), value)
                    return ir.Update(own, (), reached, "max" if part == "peak" else "min")
                case "total" if self._link.op == DELAY:
                    return ir.Store(own, (), value)
                case "scale" if self._lean or not own.dtype.is_float:
                    return ir.Update(own, (), value, "mul")
                case "scale" | "total" if self._link.scale:
                    added = value if part == "total" else build.const(_FLOOR, own.dtype)
                    return ir.Store(own, (), build.op("add", build.op("mul", ir.Load(own), more["scale"]), added))
            return ir.Update(own, (), value, {"size": "add", "steepest": "max"}.get(part, self._link.op))

        return tuple(map(updates, sorted(sums, key=lambda part: part == "scale")))

    def applied(self, state: ir.Load, summary: _Summary) -> tuple[ir.Expr, ir.Expr]:
        """Whether the summary may stand in for its links, and the state after them."""
        if self._link.op == DELAY:
            return build.TRUE, summary["total"]
        after = before = build.cast(state, self._dtype)
        if "scale" in summary:
            after = build.op("mul", after, summary["scale"])
        if "total" in summary:
            after = build.op("add" if "scale" in summary else self._link.op, after, summary["total"])
        is_exact = summary.keys() <= {"scale", "total"}
        is_safe = build.TRUE if is_exact else self._is_safe(state.dtype, before, after, summary)
        return is_safe, build.cast(after, state.dtype)

    def _is_safe(self, dtype: DType, before: ir.Expr, after: ir.Expr, summary: _Summary) -> ir.Expr:
        def holds(name: str, value: ir.Expr, limit: float) -> ir.Expr:
            return build.op(name, value, build.const(limit, self._dtype))

        height, most = build.op("abs", before), dtype.limits[1] / 2
        size = build.cast(summary["size"], self._dtype) if "size" in summary else None
        tests = [holds("lt", build.op("add", height, size) if size else height, most)]
        if "steepest" in summary:
            tests.append(holds("le", summary["steepest"], 1))
        if "steepest" in summary and dtype is FLOAT64:  # a narrower float loses what the scale does
            least = build.op("mul", height, build.const(_NEGLIGIBLE, FLOAT64))
            tests.append(build.op("le", least, build.op("abs", after)))
        cases = [build.all_of(tests)]
        if "peak" in summary:
            highest, lowest = (build.op("mul", height, summary[part]) for part in ("peak", "trough"))
            is_normal = holds("gt", lowest, 2 * _LEAST_NORMAL[dtype.size]), holds("gt", summary["trough"], _FLOOR)
            keeps_digits = build.op("or", build.all_of(is_normal), holds("eq", height, 0))
            cases.append(build.op("and", holds("lt", highest, most), keeps_digits))
        if size and "scale" not in summary:
            cases.append(build.op("and", holds("eq", height, math.inf), holds("lt", size, most)))
        if "scale" not in summary or not find(self.store.value, ir.Select):  # only a choice can get rid of a NaN
            cases.append(build.op("isnan", before))
        return reduce(partial(build.op, "or"), cases)


class _Links:
    """The loop's iterations, counted from 0, with only what takes the state on."""

    def __init__(self, loop: ir.For, room: ir.Expr, ahead: ir.Block, algebra: _Algebra) -> None:
        self.loop, self.count, self.room, self._ahead, self._algebra = loop, linear.extent(loop), room, ahead, algebra

    def adding(self, at: ir.Expr, sums: dict[str, ir.Buffer]) -> ir.Block:
        return self._at(at, self._algebra.appended(sums, self._algebra.of_link))

    def passing(self, at: ir.Expr, state: ir.Buffer) -> ir.Block:
        return self._at(at, renamed((self._algebra.store,), {self._algebra.store.buffer: state}))

    def _at(self, at: ir.Expr, block: ir.Block) -> ir.Block:
        return substitute((*self._ahead, *block), {self.loop.var: linear.add(self.loop.start, at)})


class _Level:
    """Runs of `length` items of the level below, with a table of their summaries and one of the states before them."""

    def __init__(self, below: "_Links | _Level", length: int, algebra: _Algebra, names: Names) -> None:
        self._below, self._length, self._algebra, self._names = below, length, algebra, names
        self.loop: ir.For = below.loop
        self.count: ir.Expr = linear.ceil_div(below.count, length)
        self.room: ir.Expr = linear.ceil_div(below.room, length)
        self._state = algebra.store.buffer
        self.starts = build.twin(self._state, "_starts", names, (self.room,))
        self._tables = {part: self._buffer(f"{part}s", each, (self.room,)) for part, each in algebra.of_link.items()}

    def summing(self, name: str) -> ir.Block:
        """Allocates the tables, and fills those of the summaries."""
        at, sums = ir.Var(name), {part: self._buffer(part, each) for part, each in self._algebra.of_link.items()}
        body: ir.Block = (
            *map(ir.Allocate, sums.values()),
            *(ir.Store(each, (), self._algebra.nothing(part)) for part, each in sums.items()),
            self._through(at, lambda item: self._below.adding(item, sums)),
            *(ir.Store(self._tables[part], (at,), ir.Load(each)) for part, each in sums.items()),
        )
        loop = ir.For(at, build.ZERO, self.count, body, span=self.loop.span)
        return *map(ir.Allocate, (*self._tables.values(), self.starts)), loop

    def adding(self, at: ir.Expr, sums: dict[str, ir.Buffer]) -> ir.Block:
        return self._algebra.appended(sums, self._summary(at))

    def passing(self, at: ir.Expr, state: ir.Buffer) -> ir.Block:
        is_safe, after = self._algebra.applied(ir.Load(state), self._summary(at))
        if is_safe == build.TRUE:
            return (ir.Store(state, (), after),)
        in_order = self._through(at, lambda item: self._below.passing(item, state), "_in_order")
        return (ir.If(is_safe, (ir.Store(state, (), after),), (in_order,), is_likely=True),)

    def recording(self, at: ir.Expr, state: ir.Buffer) -> ir.Block:
        return ir.Store(self.starts, (at,), ir.Load(state)), *self.passing(at, state)

    def resuming(self, name: str, work: _Work, inner: ir.For | None = None, records_end: bool = False) -> ir.For:
        """Each run does the work of its items, from its recorded state, in the loop `inner` or else in a new one."""
        at, state = ir.Var(name), build.twin(self._state, "_own", self._names)

        def on_own(item: ir.Expr) -> ir.Block:
            return work(item, state)

        run = self._run(at, inner, on_own) if inner else self._through(at, on_own)
        start, end = ir.Store(state, (), ir.Load(self.starts, (at,))), ir.Store(self.starts, (at,), ir.Load(state))
        body: ir.Block = ir.Allocate(state), start, run, *[end] * records_end
        return ir.For(at, build.ZERO, self.count, body, span=self.loop.span)

    def _summary(self, at: ir.Expr) -> _Summary:
        return {part: ir.Load(table, (at,)) for part, table in self._tables.items()}

    def _through(self, at: ir.Expr, work: Callable[[ir.Expr], ir.Block], suffix: str = "") -> ir.For:
        loop = replace(self.loop, var=ir.Var(self._names.fresh(self.loop.name + suffix)))
        return self._run(at, loop, lambda item: clone(work(item), self._names))

    def _run(self, at: ir.Expr, loop: ir.For, work: Callable[[ir.Expr], ir.Block]) -> ir.For:
        first, count, stop = linear.mul(at, self._length), self._below.count, ir.Const(self._length)
        is_whole = isinstance(count, ir.Const) and count.value % self._length == 0
        end = stop if is_whole else build.op("min", stop, linear.sub(count, first))
        return replace(loop, start=build.ZERO, stop=end, body=work(linear.add(first, loop.var)))

    def _buffer(self, part: str, like: ir.Expr, shape: ir.Indices = ()) -> ir.Buffer:
        return ir.Buffer(self._names.fresh(f"{self._state.name}_{part}"), like.dtype, shape)
