"""The rewrites for a loop that looks for the best of its iterations, as an argmax does."""

from dataclasses import dataclass, replace

from hybrid.analysis.places import Place, loops_on, statement_paths
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import INT64
from hybrid.ir.operators import MIRRORED
from hybrid.ir.rebuilding import clone, clone_loop, replace_each, without_buffers, without_checks
from hybrid.ir.traversal import (
    allocated,
    find,
    may_fault,
    results_of,
    statements,
    touched,
    variables,
    written,
)
from hybrid.transforms.passes.scalars import without_unread
from hybrid.transforms.rewrites.step import Step, replace_loop


@dataclass(frozen=True)
class Search:
    """A body of the form `<prelude>; if score > best: best = score; <other stores>`."""

    prelude: ir.Block
    score: ir.Expr
    comparison: str  # of the score with the best so far


def as_search(loop: ir.For) -> Search | None:
    """Each improvement must overwrite all that the one before it stored, so that only the last one matters."""
    match loop.body:
        case (*prelude, ir.If(ir.Op(name, (a, b)), stores, ())) if name in MIRRORED:
            pass
        case _:
            return None
    private = allocated(prelude)
    if not all(isinstance(stmt, ir.Allocate | ir.Store) and stmt.buffer in private for stmt in prelude):
        return None
    targets = [stmt for stmt in stores if isinstance(stmt, ir.Store)]
    kept, moving = written(stores), private | written(stores)
    elements = [ir.Load(store.buffer, store.indices) for store in targets]
    if len(targets) != len(stores) or kept & private or may_fault(stores):
        return None
    if any(loop.var in variables(element) or touched(element.indices) & moving for element in elements):
        return None
    for score, best, comparison in ((a, b, name), (b, a, MIRRORED[name])):
        replaces_best = any(
            element == best and store.value == score for element, store in zip(elements, targets, strict=True)
        )
        stored_once = isinstance(best, ir.Load) and sum(element.buffer == best.buffer for element in elements) == 1
        if replaces_best and stored_once and not touched((*prelude, score, *(store.value for store in targets))) & kept:
            return Search(tuple(prelude), score, comparison)
    return None


def _reducers(comparison: str) -> tuple[str, str]:
    """For the score and its position. A strict comparison keeps the first of equal scores, and another the last."""
    return "greater" if comparison in ("gt", "ge") else "lesser", "min" if comparison in ("gt", "lt") else "max"


@dataclass(frozen=True)
class Locate(Step):
    """A search becomes two reductions, for the best score and then its position. The body runs only there."""

    scoring: str
    finding: str
    summary = "find the best iteration of {loop} with two reductions, {scoring} and {finding}"

    def rewrite(self, program: ir.Program, loop: ir.For, place: Place) -> ir.Program:
        names = self.require_new(program, self.scoring, self.finding)
        search = as_search(loop)
        if search is None:
            raise self.refusal("it does more than keep what belongs to its best iteration", loop)
        dtype = search.score.dtype
        top = ir.Buffer(names.fresh(f"{loop.name}_score"), dtype)
        where = ir.Buffer(names.fresh(f"{loop.name}_at"), INT64)
        by_score, by_position = _reducers(search.comparison)

        def reduction(name: str, result: ir.Buffer, term: ir.Expr, op: str) -> ir.Block:
            terms = replace(loop, body=(*search.prelude, ir.Update(result, (), term, op)))
            first = ir.Store(result, (), build.identity(op, result.dtype))
            return ir.Allocate(result), first, clone_loop(terms, name, names)

        nowhere = build.identity(by_position, INT64)
        position = ir.Select(build.op("eq", search.score, ir.Load(top)), loop.var, nowhere)
        # Clamped to the loop's own bounds, this is one iteration, or none if every score was NaN.
        start = build.op("max", loop.start, ir.Load(where))
        stop = build.op("min", loop.stop, linear.add(build.op("min", ir.Load(where), ir.Const(2**63 - 2)), 1))
        scoring = reduction(self.scoring, top, search.score, by_score)
        finding = reduction(self.finding, where, position, by_position)
        return replace_loop(program, self.loop, *scoring, *finding, replace(loop, start=start, stop=stop))


@dataclass(frozen=True)
class Contest:
    """`if score > best[key]: best[key] = score; other[key] = value`, somewhere in a loop."""

    branch: ir.If
    score: ir.Expr
    best: ir.Load
    comparison: str


def as_contest(loop: ir.For) -> Contest | None:
    """An iteration comes to the branch once at most for each element, and nothing else uses what that stores."""
    for branch, path in statement_paths(loop.body):
        match branch:
            case ir.If(ir.Op(name, (a, b)), _, ()) if name in MIRRORED and not find(loop, ir.While):
                for score, best, comparison in ((a, b, name), (b, a, MIRRORED[name])):
                    if isinstance(best, ir.Load) and all(inner.var in best.indices for inner in loops_on(path)):
                        contest = Contest(branch, score, best, comparison)
                        if best.indices and _keeps_only_the_last(loop, contest):
                            return contest
    return None


def _keeps_only_the_last(loop: ir.For, contest: Contest) -> bool:
    branch, best = contest.branch, contest.best
    key = best.buffer.shape, *map(without_checks, best.indices)
    stores = (stmt for stmt in branch.then if isinstance(stmt, ir.Store))
    values = {
        each.buffer: each.value for each in stores if (each.buffer.shape, *map(without_checks, each.indices)) == key
    }
    if len(values) < len(branch.then) or values.get(best.buffer) != contest.score or may_fault([*values.values()]):
        return False
    others = replace_each(loop, ir.If, lambda each: () if each == branch else each)
    used = touched([others, *values.values(), *best.indices]) | allocated(loop.body)
    return list(statements(loop.body)).count(branch) == 1 and used.isdisjoint(values)


@dataclass(frozen=True)
class LocateEach(Step):
    """A search for the best iteration of each key becomes reductions, which threads can share.

        for e:                              for e: top[key[e]] max= s[e]
            if s[e] > best[key[e]]:         for e: if s[e] == top[key[e]] > best[key[e]]: at[key[e]] min= e
                best[key[e]] = s[e]         for k: if at[k] was found: best[k] = who[k] = -inf
                who[key[e]] = f(e)          for e: if at[key[e]] == e: best[key[e]] max= s[e]; who[key[e]] max= f(e)

    The winner stores by updates, since analysis cannot see that it is the only one.
    """

    summary = "find the best iteration of {loop} for each element with reductions"

    def rewrite(self, program: ir.Program, loop: ir.For, place: Place) -> ir.Program:
        names, contest = self.require_new(program), as_contest(loop)
        if contest is None:
            raise self.refusal("it keeps no best score for each of several elements", loop)
        branch, score, best, key = contest.branch, contest.score, contest.best, contest.best.indices
        by_score, by_position = _reducers(contest.comparison)
        top = build.twin(best.buffer, "_top", names)
        where = replace(build.twin(best.buffer, "_where", names), dtype=INT64)
        nowhere, results = build.identity(by_position, INT64), results_of(loop.body)

        def instead(*block: ir.Stmt) -> ir.For:
            return replace_each(loop, ir.If, lambda each: block if each == branch else each)

        def only(stmt: ir.Stmt) -> ir.Block:
            return clone(without_unread(without_buffers((instead(stmt),), results), allocated(loop.body)), names)

        scoring = only(ir.Update(top, key, score, by_score))
        # A sum could round differently the second time.
        is_steady = len(find(scoring, ir.Update)) == 1 and not touched(scoring) & {*results}
        if not is_steady or nowhere.value in place.within(loop).ranges.interval(loop.var):
            raise self.refusal("its scores or keys are sums, or depend on what it writes", loop)
        wins = build.op("and", build.op("eq", score, ir.Load(top, key)), branch.condition)
        finding = only(ir.If(wins, (ir.Update(where, key, loop.var, by_position),)))

        def cleared(at: ir.Indices) -> ir.Stmt:
            stores = (ir.Store(each, at, build.identity("max", each.dtype)) for each in results_of(branch.then))
            return ir.If(build.op("ne", ir.Load(where, at), nowhere), tuple(stores))

        updates = (ir.Update(each.buffer, key, each.value, "max", span=each.span) for each in find(branch, ir.Store))
        storing = instead(ir.If(build.op("eq", ir.Load(where, key), loop.var), tuple(updates)))
        start = build.define(top, lambda at: ir.Load(best.buffer, at), names)
        setup = ir.Allocate(top), ir.Allocate(where), *start, *build.fill(where, nowhere, names)
        block = *setup, *scoring, *finding, *build.for_each(where, names, cleared), storing
        located = replace_loop(program, self.loop, *block)
        self.require_written(located, list(statements(start)), loop)
        return located
