"""Lets the gradient of a running min or max go straight to the term that won, which is the earliest of its equals.

The winner is known by its position. Its value would not do: a term that is computed twice may round differently.
Afterwards the only float Updates that get differentiated are sums.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from hybrid.analysis.dependence import sole_reducer
from hybrid.analysis.places import Place, loops_on, map_nested, statement_paths
from hybrid.analysis.regions import Slab
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import INT64
from hybrid.ir.traversal import Names, accesses, allocated, clone, find, loops_in, map_accesses, replace_each, written
from hybrid.transforms.autodiff.activity import BEATS, REVERSING, gradient_only, saved, value_only
from hybrid.transforms.autodiff.versions import as_store, slab_of

_NOWHERE = ir.Const(-(2**62))


def with_winners(program: ir.Program) -> ir.Program:
    """For a program whose loops have single exits."""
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
                return visit(_Contest.of(place, stmt, running, names).statements(), place)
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


@dataclass(frozen=True)
class _Contest:
    loop: ir.For
    slab: Slab  # the elements that the loop updates
    best: ir.Buffer
    records: tuple[ir.Buffer, ...]  # for each element, the parts of its winner's position
    positions: list[tuple[ir.Expr, ...]]  # for each update
    names: Names

    @staticmethod
    def of(place: Place, loop: ir.For, buffer: ir.Buffer, names: Names) -> "_Contest":
        updates = [(s, path) for s, path in statement_paths((loop,)) if isinstance(s, ir.Update) and s.buffer == buffer]
        slab = slab_of(place, buffer, [update.indices for update, _ in updates], loops_in((loop,)))
        positions: list[tuple[ir.Expr, ...]] = []
        for number, (update, path) in enumerate(updates):
            loop_vars = [each.var for each in loops_on(path) if each.var not in update.indices]
            positions.append((ir.Const(number), *loop_vars) if len(updates) > 1 else tuple(loop_vars))
        parts = range(max(map(len, positions)))
        records = tuple(ir.Buffer(names.fresh(f"{buffer.name}_at"), INT64, slab.shape) for _ in parts)
        best = build.twin(buffer, "_best", names, slab.shape)
        return _Contest(loop, slab, best, records, positions, names)

    def statements(self) -> ir.Block:
        names, buffer = self.names, self.slab.whole
        setup: list[ir.Stmt] = [*map(ir.Allocate, (self.best, *self.records))]
        setup.append(value_only(*build.define(self.best, self.slab.load, names)))
        setup += [stmt for record in self.records for stmt in build.fill(record, _NOWHERE, names)]
        element = build.counters_for(self.best, names)
        forget = ir.Store(buffer, self.slab.outside(element), build.const(0, buffer.dtype))
        beaten = ir.If(build.op("ne", _final(self.records[0], element), _NOWHERE), (forget,))
        setup.append(gradient_only(*build.nest(element, self.slab.shape, [beaten])))
        if self._is_only_a_search():
            search = clone((self._with(self._search),), names)
            return (*setup, ir.If(REVERSING, clone((self._at_the_winner(),), names), (*search, self.loop)))
        return (*setup, self._with(lambda *site: (value_only(*self._search(*site), site[0]), self._if_it_won(*site))))

    def _is_only_a_search(self) -> bool:
        """Whether there is one winner, and no other iteration has any effect on it or on anything else."""
        if len(self.positions) > 1 or self.slab.shape or find(self.loop, ir.Break):
            return False
        around = (loop for loop in loops_in((self.loop,)) if loop.var in self.positions[0])
        return all(written(loop.body) - allocated(loop.body) == {self.slab.whole} for loop in around)

    def _with(self, instead: Callable[[ir.Update, tuple[ir.Expr, ...]], ir.Block]) -> ir.For:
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
