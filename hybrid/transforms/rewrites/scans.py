"""Rewrites for scans. The first two bring a loop to the form that `analysis.scans` recognises, and keep every bit."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from graphlib import CycleError, TopologicalSorter

from hybrid.analysis.bounds import is_in_range, stays_in_range
from hybrid.analysis.dependence import carried, disturbs
from hybrid.analysis.effects import Effects, is_known, parted
from hybrid.analysis.places import Place
from hybrid.analysis.scans import DELAY, LINEAR, Link, Scan, carried_scalars, previous_element, scans_of
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import FLOAT64
from hybrid.ir.rebuilding import Names, clone, clone_loop, map_operands, renamed, replace_expr, substitute
from hybrid.ir.traversal import allocated, find, is_arithmetic, may_fault, results_of, touched, unstable, variables
from hybrid.transforms.passes.scalars import without_unread
from hybrid.transforms.rewrites.step import Step, replace_loop

_FLOOR = 2.0**-900  # that is added to a running product, to keep it from subnormal numbers, which are slow
_NEGLIGIBLE = 2.0**-800  # the floor's part in a product is less, by more than a float64's precision


@dataclass(frozen=True)
class Carry(Step):
    """An element that one iteration leaves for the next is carried in a scalar.

    for i in range(1, n):               last = y[0]
        y[i] = y[i - 1] + x[i]          for i in range(1, n):
                                            y[i] = last + x[i]
                                            last = y[i]
    """

    buffer: str
    scalar: str
    summary = "carry the last element of {buffer} through {loop} in {scalar}"

    def rewrite(self, program: ir.Program, loop: ir.For, place: Place) -> ir.Program:
        self.require_new(program, self.scalar)
        old = previous_element(loop, self.buffer)
        if old is None:
            raise self.refusal("no iteration reads the element that the one before wrote", loop)
        new, inside = substitute(old, {loop.var: linear.add(loop.var, 1)}), place.within(loop)
        new = replace(new, indices=tuple(map(linear.add, new.indices)))
        reader = max(at for at, stmt in enumerate(loop.body) if old in find(stmt, ir.Load))
        earlier = loop.body[: reader + (not isinstance(loop.body[reader], ir.Store | ir.Update))]
        scalar = ir.Buffer(self.scalar, old.dtype)
        if disturbs(inside, earlier, [ir.Store(scalar, (), old)]) or not is_in_range(inside, new):
            raise self.refusal("the element may be out of range, or change before it is read", loop)
        first, tests = substitute(old, {loop.var: loop.start}), [build.op("lt", loop.start, loop.stop)]
        first = replace(first, indices=tuple(map(linear.add, first.indices)))
        for index, extent in zip(first.indices, old.buffer.shape, strict=True) if not is_in_range(inside, old) else ():
            tests += build.op("le", build.ZERO, index), build.op("lt", index, extent)
        start = ir.Store(scalar, (), build.select(build.all_of(tests), first, build.const(0, old.dtype)))
        end = ir.Store(scalar, (), new, span=loop.span)
        body = (*replace_expr(loop.body, old, ir.Load(scalar)), end)
        rewritten = replace_loop(program, self.loop, ir.Allocate(scalar), start, replace(loop, body=body))
        self.require_written(rewritten, (start, end), loop)
        return rewritten


@dataclass(frozen=True)
class Isolate(Step):
    """Each scalar that the loop carries is assigned once, from scalars. The statements that used it use a copy.

    for i:                  for i:
        y[i] = h                a, b, now = g[i], x[i], h
        h *= g[i]               h = h * a + b
        h += x[i]               y[i] = now
    """

    summary = "give each scalar that {loop} carries one assignment"

    def rewrite(self, program: ir.Program, loop: ir.For, place: Place) -> ir.Program:
        state, names = carried_scalars(program, loop), Names(program)
        ahead, rest = parted(loop.body, state)
        values = {each: _unchecked(Effects().after(rest).value(ir.Load(each)), state) for each in state}
        if not state or not is_known([*values.values()]) or touched([*values.values()]) & allocated(rest):
            raise self.refusal("it carries no scalar, or one whose next value is no expression", loop)
        needs = {each: [other for other in state if other != each and other in touched(values[each])] for each in state}
        try:
            order = list(TopologicalSorter(needs).static_order())
        except CycleError:
            raise self.refusal("the scalars that it carries depend on one another", loop) from None
        copies = {each: build.twin(each, "_now", names) for each in state}
        links = _Links(place.within(loop), loop, names, lambda reason: self.refusal(reason, loop))
        for at, each in enumerate(order):
            value = renamed(values[each], {other: copies[other] for other in order[:at]})
            for other in order[:at]:
                if isinstance(after := renamed(values[other], copies), ir.Op):
                    value = replace_expr(value, after, ir.Load(other))
            value = links.of_scalars(value, each)
            links.block += ir.Allocate(copies[each]), ir.Store(copies[each], (), ir.Load(each))
            links.block.append(ir.Store(each, (), value, span=loop.span))
        if may_fault(rest) and not stays_in_range(place.within(loop), links.block):
            raise self.refusal("an operand may rely on a check that comes later", loop)
        body = (*ahead, *links.block, *_on_copies(rest, copies, values))
        return replace_loop(program, self.loop, replace(loop, body=without_unread(body, allocated(body))))


def _on_copies(
    block: ir.Block, copies: dict[ir.Buffer, ir.Buffer], values: dict[ir.Buffer, ir.Expr]
) -> Iterator[ir.Stmt]:
    """Whatever gets a scalar's next value takes it from the scalar, so that the two agree however it is regrouped."""
    so_far = Effects()
    for stmt in block:
        so_far, own = so_far.after((stmt,)), renamed(stmt, copies)
        finals = {
            target: each for target in results_of((stmt,)) for each in values if so_far.holds(target, values[each])
        }
        if isinstance(own, ir.Store | ir.Update) and finals and not may_fault(own):
            yield ir.Store(own.buffer, own.indices, ir.Load(next(iter(finals.values()))), span=own.span)
        else:
            yield own
            yield from (
                ir.Store(copies[target], (), ir.Load(each)) for target, each in finals.items() if target in copies
            )


def _unchecked(value: ir.Expr, state: list[ir.Buffer]) -> ir.Expr:
    """The statements that it came from stay, and make these checks. So does an index keep its own."""
    if isinstance(value, ir.Load) or touched(value).isdisjoint(state):
        return value
    value = map_operands(value, lambda operand: _unchecked(operand, state))
    return value.value if isinstance(value, ir.Check) else value


class _Links:
    def __init__(self, place: Place, loop: ir.For, names: Names, refusal: Callable[[str], Exception]) -> None:
        self._place, self._loop, self._names, self._refusal = place, loop, names, refusal
        self._named: dict[ir.Expr, ir.Load] = {}
        self.block: list[ir.Stmt] = []

    def of_scalars(self, value: ir.Expr, state: ir.Buffer, tests: tuple[ir.Expr, ...] = ()) -> ir.Expr:
        """With a new scalar for each part that does not use the state. `tests` hold where it is evaluated."""
        if state not in touched(value):
            return self._operand(value, state, tests)
        match value:
            case ir.Load(indices=indices) if indices:
                raise self._refusal(f"{state.name} chooses an element")
            case ir.Select(test, then, otherwise):
                test = self.of_scalars(test, state, tests)
                then = self.of_scalars(then, state, (*tests, test))
                return ir.Select(test, then, self.of_scalars(otherwise, state, (*tests, build.op("invert", test))))
        return map_operands(value, lambda operand: self.of_scalars(operand, state, tests))

    def _operand(self, value: ir.Expr, state: ir.Buffer, tests: tuple[ir.Expr, ...]) -> ir.Expr:
        if is_arithmetic(value) and self._loop.var not in variables(value):
            return value
        if value in self._named:
            return self._named[value]
        scalar = ir.Buffer(self._names.fresh(f"{state.name}_operand"), value.dtype)
        if tests and not self._is_safe(ir.Store(scalar, (), value)):
            if state in touched(tests):
                raise self._refusal(f"{state.name} decides whether an operand can be read")
            value = ir.Select(build.all_of(tests), value, build.const(0, value.dtype))
        self.block += ir.Allocate(scalar), ir.Store(scalar, (), value, span=self._loop.span)
        return self._named.setdefault(value, ir.Load(scalar))

    def _is_safe(self, store: ir.Store) -> bool:
        program, unsure = self._place.program, touched(store.value) - {*self._place.program.inputs}
        is_set = all(ir.in_register(program, each) for each in unsure)
        return is_set and not may_fault(store) and stays_in_range(self._place, (store,))


@dataclass(frozen=True)
class SplitScan(Step):
    """A scan runs in blocks of `length` iterations. Those of `summaries` are independent, as are those of `blocks`.

    for i:                  for b in summaries:  total[b] = sum(x[i] for i in block b)
        h += x[i]           for b in carries:    start[b] = h;  h += total[b]
        y[i] = h            for b in blocks:     g = start[b];  for i in block b:  g += x[i];  y[i] = g

    `carries` goes through a block in order if its floats could overflow or are not finite, or a scale is over one.
    """

    length: int
    summaries: str
    carries: str
    blocks: str
    summary = "scan {loop} in blocks of {length}: {summaries} sums each up, {carries} joins them, {blocks} runs them"

    def rewrite(self, program: ir.Program, loop: ir.For, place: Place) -> ir.Program:
        names = self.require_new(program, self.summaries, self.carries, self.blocks)
        match scans_of(program, loop):
            case [Scan(link=Link(op=op) as link) as scan] if op != DELAY and self.length > 0:
                state, ahead = scan.store.buffer, loop.body[: scan.first]
            case _:
                raise self.refusal("it does not carry just one scalar, by links that can be regrouped", loop)
        self.require_free([each for each in carried(place, loop) if each.buffer != state], loop)
        if touched((loop.start, loop.stop)):
            raise self.refusal("its bounds are data", loop)
        ahead = without_unread((*ahead, scan.store), unstable(ahead))[:-1]
        if results_of(ahead) or touched(scan.store.value) & allocated(loop.body) - allocated(ahead):
            raise self.refusal("working out its terms has other effects", loop)
        room = linear.ceil_div(self.most_trips(loop, place), self.length)
        self.require_countable(loop, place, ir.Op("add", (loop.stop, ir.Const(self.length)), loop.var.dtype))
        count = linear.ceil_div(linear.extent(loop), self.length)
        first, second, third = map(ir.Var, (self.summaries, self.carries, self.blocks))

        def in_block(number: ir.Var, body: ir.Block) -> ir.For:
            start = linear.add(loop.start, linear.mul(number, self.length))
            stop = build.op("min", ir.Const(self.length), linear.sub(loop.stop, start))
            return replace(
                loop, start=build.ZERO, stop=stop, body=substitute(body, {loop.var: linear.add(start, loop.var)})
            )

        summary = _Summary(link, state, names)
        tables = {each: build.twin(each, "s", names, (room,)) for each in summary.starts}
        summing = (
            *(
                stmt
                for each, start in summary.starts.items()
                for stmt in (ir.Allocate(each), ir.Store(each, (), start))
            ),
            *clone((in_block(first, (*ahead, *summary.updates)),), names),
            *(ir.Store(table, (first,), ir.Load(each)) for each, table in tables.items()),
        )
        starts, own = build.twin(state, "_starts", names, (room,)), build.twin(state, "_own", names)
        is_safe, after = summary.joined({each: ir.Load(table, (second,)) for each, table in tables.items()})
        joining: ir.Stmt = ir.Store(state, (), after)
        if is_safe != build.TRUE:
            in_order = clone_loop(in_block(second, (*ahead, scan.store)), names.fresh(f"{loop.name}_in_order"), names)
            joining = ir.If(is_safe, (joining,), (in_order,), is_likely=True)
        running: ir.Block = ir.Allocate(own), ir.Store(own, (), ir.Load(starts, (third,)))
        running = (
            *running,
            in_block(third, renamed(loop.body, {state: own})),
            ir.Store(starts, (third,), ir.Load(own)),
        )
        bodies = summing, (ir.Store(starts, (second,), ir.Load(state)), joining), running
        passes = (
            ir.For(var, build.ZERO, count, body, span=loop.span)
            for var, body in zip((first, second, third), bodies, strict=True)
        )
        # The scalar ends as the last iteration saw it, to the bit.
        last = ir.If(
            build.op("gt", count, build.ZERO), (ir.Store(state, (), ir.Load(starts, (linear.sub(count, 1),))),)
        )
        return replace_loop(program, self.loop, *map(ir.Allocate, (*tables.values(), starts)), *passes, last)


class _Summary:
    """The one link that does what a block's links do, with what it takes to tell whether that is safe."""

    def __init__(self, link: Link, state: ir.Buffer, names: Names) -> None:
        self._link, self._state, self._names = link, ir.Load(state), names
        self.starts: dict[ir.Buffer, ir.Expr] = {}
        self.updates: list[ir.Stmt] = []
        self._is_rounded = state.dtype.is_float and link.op in ("add", LINEAR)
        dtype = FLOAT64 if self._is_rounded else state.dtype
        term = build.cast(link.term or build.identity("add", dtype), dtype)
        if link.scale:
            self._scale, self._total = (
                self._scalar("scale", build.const(1, dtype)),
                self._scalar("total", build.const(0, dtype)),
            )
            for each, added in ((self._scale, build.const(_FLOOR * dtype.is_float, dtype)), (self._total, term)):
                self.updates.append(
                    ir.Store(each, (), build.op("add", build.op("mul", ir.Load(each), link.scale), added))
                )
        else:
            self._total = self._reduction("total", link.op, term)
        if self._is_rounded:
            self._size = self._reduction("size", "add", build.op("abs", link.term or term))
            self._steepest = link.scale and self._reduction("steepest", "max", build.op("abs", link.scale))

    def _scalar(self, name: str, start: ir.Expr) -> ir.Buffer:
        scalar = ir.Buffer(self._names.fresh(f"{self._state.buffer.name}_{name}"), start.dtype)
        self.starts[scalar] = start
        return scalar

    def _reduction(self, name: str, op: str, term: ir.Expr) -> ir.Buffer:
        scalar = self._scalar(name, build.identity(op, term.dtype))
        self.updates.append(ir.Update(scalar, (), term, op))
        return scalar

    def joined(self, found: dict[ir.Buffer, ir.Load]) -> tuple[ir.Expr, ir.Expr]:
        """Whether the block's summary may stand in for it, and the state after it."""
        link, dtype, total = self._link, self._state.dtype, found[self._total]
        before = build.cast(self._state, total.dtype)
        after = (
            build.op("add", build.op("mul", before, found[self._scale]), total)
            if link.scale
            else build.op(link.op, before, total)
        )
        if not self._is_rounded:
            return build.TRUE, after
        most = build.op("add", build.op("abs", before), build.cast(found[self._size], FLOAT64))
        tests = [build.op("lt", most, build.const(dtype.limits[1] / 2, FLOAT64))]
        if self._steepest:
            least = build.op("mul", build.op("abs", before), build.const(_NEGLIGIBLE, FLOAT64))
            tests += (
                build.op("le", found[self._steepest], build.const(1, FLOAT64)),
                build.op("le", least, build.op("abs", after)),
            )
        is_lost = build.FALSE if link.scale else build.op("isnan", before)  # a sum that is NaN stays so
        return build.op("or", build.all_of(tests), is_lost), build.cast(after, dtype)
