"""Sends the gradient of a min or a max to the one term that won.

The forward program finds the winner's position beside the result, and is differentiated as if that term were added.
Along one loop, the search is two reductions, so that it runs in vectors:

    for j:  m max= term(j)          for j:  m max= term(j);  best greater= term(j)
                                    for j:  at min= j if term(j) == best else n
"""

from collections.abc import Callable
from dataclasses import replace

from hybrid.analysis.dependence import sole_reducer
from hybrid.analysis.places import Place, access_paths, loops_on, map_nested
from hybrid.analysis.ranges import Ranges
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import INT64
from hybrid.ir.nodes import Indices
from hybrid.ir.operators import COSTLY, OPERATORS
from hybrid.ir.rebuilding import Names, clone, map_accesses, replace_each
from hybrid.ir.traversal import accesses, allocated, find, loops_in, may_fault, touched, unstable, written
from hybrid.transforms.autodiff.activity import BEATS, REVERSING, gradient_only, saved, value_only
from hybrid.transforms.autodiff.versions import as_store, slab_of

_NOWHERE = ir.Const(2**62)
_SHORTEST = 16  # terms that pay for a second loop
_MOST_KEPT = 2**16  # terms
_Instead = Callable[[ir.Update, Indices], ir.Block]  # of an update, given its position


def with_winners(program: ir.Program) -> ir.Program:
    """Lets the gradient of a running min or max go straight to the term that won, the earliest of its equals.

    The winner is known by its position, since a term that is computed twice may round differently.
    """
    names = Names(program)

    def visit(block: ir.Block, place: Place) -> ir.Block:
        return tuple(new for stmt in block for new in statement(stmt, place))

    def statement(stmt: ir.Stmt, place: Place) -> ir.Block:
        match stmt:
            case ir.If(condition, then) if condition == REVERSING:
                return (replace(stmt, then=visit(then, place)),)
            case ir.Update(buffer, op=op) if buffer.dtype.is_float and op != "add":
                return (as_store(stmt),)
            case ir.For() if running := _running_extremum(stmt):
                return visit(_Contest(place, stmt, running, names).statements(), place)
        return (map_nested(stmt, place, visit),)

    return replace(program, body=visit(program.body, Place(program)))


def _running_extremum(loop: ir.For) -> ir.Buffer | None:
    """A buffer that the loop only folds terms into, by min or by max, coming back to the same elements."""
    private = allocated(loop.body)
    for update in find(loop, ir.Update):
        if update.op in BEATS and update.buffer.dtype.is_float and update.buffer not in private:
            uses = accesses(loop, update.buffer)
            if sole_reducer(uses) and any(loop.var not in use.indices for use in uses):
                return update.buffer
    return None


class _Contest:
    def __init__(self, place: Place, loop: ir.For, buffer: ir.Buffer, names: Names) -> None:
        self.place, self.loop, self.names, updates = place, loop, names, access_paths((loop,), buffer)
        self.slab = slab_of(place, buffer, [update.indices for update, _ in updates], loops_in((loop,)))
        self.positions: list[Indices] = []  # for each update
        for number, (update, path) in enumerate(updates):
            loop_vars = [each.var for each in loops_on(path) if each.var not in update.indices]
            self.positions.append((ir.Const(number), *loop_vars) if len(updates) > 1 else tuple(loop_vars))
        parts = range(max(map(len, self.positions)))  # of the winner's position, which each element records
        self.records = tuple(ir.Buffer(names.fresh(f"{buffer.name}_at"), INT64, self.slab.shape) for _ in parts)
        self.best = build.twin(buffer, "_best", names, self.slab.shape)

    def statements(self) -> ir.Block:
        names, buffer = self.names, self.slab.whole
        setup: list[ir.Stmt] = [*map(ir.Allocate, (self.best, *self.records))]
        setup.append(value_only(*build.define(self.best, self.slab.load, names)))
        setup += [stmt for record in self.records for stmt in build.fill(record, _NOWHERE, names)]
        element = build.loop_vars_for(self.best, names)
        forget = ir.Store(buffer, self.slab.outside(element), build.const(0, buffer.dtype))
        beaten = ir.If(build.op("ne", _final(self.records[0], element), _NOWHERE), (forget,))
        setup.append(gradient_only(*build.nest(element, self.slab.shape, [beaten])))
        scoring, before, after = self._in_two_reductions() or (None, (), ())
        if self._is_only_a_search():
            search = (self._with(scoring),) if scoring else (*clone((self._with(self._search),), names), self.loop)
            return (*setup, ir.If(REVERSING, clone((self._at_the_winner(),), names), (*before, *search, *after)))
        search_at = scoring or (lambda update, position: (*self._search(update, position), update))
        loop = self._with(lambda *site: (value_only(*search_at(*site)), self._if_it_won(*site)))
        return (*setup, *before, loop, *after)

    def _in_two_reductions(self) -> tuple[_Instead, ir.Block, ir.Block] | None:
        """For one long run of terms: what stands in for the update, and what comes before and after the loop."""
        loop, names, place = self.loop, self.names, self.place
        updates = [stmt for stmt in loop.body if isinstance(stmt, ir.Update) and stmt.buffer == self.slab.whole]
        if len(self.positions) > 1 or self.slab.shape or not updates or find(loop, ir.Break):
            return None
        term, op = updates[0].value, "lesser" if BEATS[updates[0].op] == "lt" else "greater"
        room = place.ranges.ceiling(linear.extent(loop)) if place.ranges.can_count(loop) else None
        most = Ranges.typical(place.program).interval(room)[1] if room else _MOST_KEPT + 1
        if most < _SHORTEST or place.ranges.interval(loop.stop)[1] > _NOWHERE.value:
            return None
        top, at = build.twin(self.best, "", names), self.records[0]
        before: ir.Block = (ir.Allocate(top), value_only(ir.Store(top, (), build.identity(op, top.dtype))))
        keep: ir.Block = ()
        # Any other term could round differently if it were computed again.
        is_exact = all(OPERATORS[each.name].cost < COSTLY for each in find(term, ir.Op))
        if touched(term) & unstable((loop,)) or may_fault(term) or not is_exact:
            if room is None or most > _MOST_KEPT:
                return None
            terms = build.twin(self.slab.whole, "_terms", names, (build.op("max", room, build.ZERO),))
            keep = (ir.Store(terms, (offset := linear.sub(loop.var, loop.start),), term),)
            before, term = (*before, ir.Allocate(terms)), ir.Load(terms, (offset,))
        beyond = ir.Const(place.ranges.interval(loop.stop)[1])  # narrow enough, as a rule, for lanes of int32
        position = ir.Select(build.op("eq", term, ir.Load(top)), loop.var, beyond)
        finding = clone((replace(loop, body=(ir.Update(at, (), position, "min"),)),), names)
        beats = build.op(BEATS[op], ir.Load(top), ir.Load(self.best))
        after = value_only(*finding, ir.Store(at, (), ir.Select(beats, ir.Load(at), _NOWHERE)))
        return lambda update, _: (*keep, ir.Update(top, (), term, op), replace(update, value=term)), before, (after,)

    def _is_only_a_search(self) -> bool:
        """Whether there is one winner, and no other iteration has any effect on it or on anything else."""
        if len(self.positions) > 1 or self.slab.shape or find(self.loop, ir.Break):
            return False
        around = (loop for loop in loops_in((self.loop,)) if loop.var in self.positions[0])
        return all(written(loop.body) - allocated(loop.body) == {self.slab.whole} for loop in around)

    def _with(self, instead: _Instead) -> ir.For:
        positions = iter(self.positions)
        return map_accesses(self.loop, self.slab.whole, lambda update: instead(update, next(positions)))

    def _search(self, update: ir.Update, position: tuple[ir.Expr, ...]) -> ir.Block:
        element = self.slab.inside(update.indices)
        record = [ir.Store(record, element, part) for record, part in zip(self.records, position, strict=False)]
        beats = build.op(BEATS[update.op], update.value, ir.Load(self.best, element))
        return (ir.If(beats, (ir.Store(self.best, element, update.value), *record)),)

    def _if_it_won(self, update: ir.Update, position: tuple[ir.Expr, ...]) -> ir.Stmt:
        element = self.slab.inside(update.indices)
        parts = zip(self.records, position, strict=False)
        won = build.all_of(build.op("eq", _final(record, element), part) for record, part in parts)
        term = ir.Select(won, update.value, build.const(0, update.value.dtype))
        return gradient_only(replace(update, value=term, op="add"))

    def _at_the_winner(self) -> ir.For:
        """The loop, with only the iteration that won."""
        winners = dict(zip(self.positions[0], map(ir.Load, self.records), strict=True))

        def narrow(loop: ir.For) -> ir.For:
            if not (at := winners.get(loop.var)):
                return loop
            start, stop = build.op("max", loop.start, at), build.op("min", loop.stop, linear.add(at, 1))
            return replace(loop, start=start, stop=stop)

        return replace_each(self._with(lambda update, _: (replace(update, op="add"),)), ir.For, narrow)


def _final(record: ir.Buffer, element: tuple[ir.Expr, ...]) -> ir.Expr:
    """What a record holds when the loop has ended."""
    return saved(ir.Load(record, element), ir.Load(record, element))
