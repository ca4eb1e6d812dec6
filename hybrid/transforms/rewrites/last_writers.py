"""The rewrite for stores to elements that data chooses, of which the last to each element must stay."""

from dataclasses import dataclass

from hybrid.analysis.places import Path, Place, access_paths, loops_on
from hybrid.ir import build
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import INT64
from hybrid.ir.operators import may_reorder
from hybrid.ir.rebuilding import clone, replace_expr, transform, without_buffers
from hybrid.ir.traversal import allocated, find, operands, results_of, statements, touched, variables, written
from hybrid.transforms.passes.scalars import without_unread
from hybrid.transforms.rewrites.step import Step, replace_loop


@dataclass(frozen=True)
class LocateLast(Step):
    """Reductions find the last iteration that stores to each element. Then the iterations can run in any order.

        for i:                  for i: last[p[i]] max= i
            y[p[i]] = f(i)      for k: if last[k] was found: y[k] = -inf
                                for i: if last[p[i]] == i: y[p[i]] max= f(i)

    Each loop around the store takes one such search, unless its variable is one of the indices. Whole rows share
    theirs. The winner stores by an update, since analysis cannot see that it is the only one.

    The gradient of such a store is `g[i] = y[p[i]]; y[p[i]] = 0`. There the search is for the first iteration, since
    all later ones read the constant.
    """

    buffer: str
    summary = "find the last iteration of {loop} that stores to each element of {buffer}"

    def rewrite(self, program: ir.Program, loop: ir.For, place: Place) -> ir.Program:
        names, results, private = self.require_new(program), results_of(loop.body), allocated(loop.body)
        match [site for each in results if each.name == self.buffer for site in access_paths((loop,), each)]:
            case [*reads, (ir.Store(target, (_, *_) as indices) as store, path)] if loop.var not in indices:
                (row, key), op = _whole_row(store, path), "min" if reads else "max"
            case _:
                raise self.refusal("it does not store to that tensor last, at an index that may repeat", loop)
        if reads and (reads != [(ir.Load(target, indices), path)] or not _resets(loop, store)):
            raise self.refusal("it has more than just one store, or than one load of an element that it resets", loop)
        nowhere = build.identity(op, INT64)
        if find(loop, ir.While) or place.within(loop).ranges.interval(loop.var)[0] == nowhere.value:
            raise self.refusal("it has a `while` loop, or may count from the least integer", loop)
        if not reads and (target.dtype.is_half or not may_reorder(target.dtype, program.strict)):
            raise self.refusal("updates of that tensor would have to keep their order too", loop)

        searches, wins, tables = list[ir.Stmt](), list[ir.Expr](), list[ir.Buffer]()
        for level in (each.var for each in loops_on(path) if each.var not in indices):
            tables.append(last := ir.Buffer(names.fresh(f"{target.name}_last"), INT64, target.shape[: len(key)]))
            finding = _replaced(loop, row, ir.If(build.all_of(wins), (ir.Update(last, key, level, op),)))
            search = without_unread(without_buffers((finding,), results), private, faults_elsewhere=private)
            may_round = any(each.buffer.dtype.is_float for each in find(search, ir.Update))  # differently each time
            if may_round or touched(search) & {*results}:
                raise self.refusal("its indices or tests are sums, or depend on what it writes", loop)
            searches += ir.Allocate(last), *build.fill(last, nowhere, names), *clone(search, names)
            wins.append(build.op("eq", ir.Load(last, key), level))

        def cleared(at: ir.Indices) -> ir.Stmt:
            is_found = build.op("ne", ir.Load(tables[0], at[: len(key)]), nowhere)
            return ir.If(is_found, (ir.Store(target, at, store.value if reads else build.identity(op, target.dtype)),))

        clearing = build.for_each(target, names, cleared)
        if reads:
            taken = ir.Select(build.all_of(wins), element := ir.Load(target, indices), store.value)
            taking = replace_expr(_replaced(loop, store), element, taken)
            return replace_loop(program, self.loop, *searches, taking, *clearing)
        value = build.twin(target, "_value", names, ())  # so that a loser faults as it would have
        winning = ir.If(build.all_of(wins), (ir.Update(target, indices, ir.Load(value), "max", span=store.span),))
        storing = _replaced(loop, store, ir.Allocate(value), ir.Store(value, (), store.value, span=store.span), winning)
        return replace_loop(program, self.loop, *searches, *clearing, storing)


def _resets(loop: ir.For, store: ir.Store) -> bool:
    """Whether it stores a constant, and nothing changes its indices between the loop's load and it."""
    inside = list(statements(loop.body))
    uses = [at for at, stmt in enumerate(inside) if stmt is store or store.buffer in touched(operands(stmt))]
    return isinstance(store.value, ir.Const) and not written(inside[uses[0] : uses[-1]]) & touched(store.indices)


def _whole_row(store: ir.Store, path: Path) -> tuple[ir.Stmt, ir.Indices]:
    """The nest in which the store covers all of its last axes, and the indices of the others."""
    row: ir.Stmt = store
    key = store.indices
    for frame in reversed(path):
        if not (isinstance(frame, ir.For) and key[1:] and frame.body == (row,)) or frame.var in variables(key[:-1]):
            break
        if (frame.var, frame.start, frame.stop) != (key[-1], build.ZERO, store.buffer.shape[len(key) - 1]):
            break
        row, key = frame, key[:-1]
    return row, key


def _replaced(loop: ir.For, old: ir.Stmt, *new: ir.Stmt) -> ir.For:
    return transform(loop, lambda node: new if node is old else node)
