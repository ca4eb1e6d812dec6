"""The rewrite for a loop that looks for the best of its iterations, as an argmax does."""

from dataclasses import dataclass, replace

from hybrid.analysis.places import Place
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import INT64
from hybrid.ir.operators import MIRRORED
from hybrid.ir.rebuilding import clone_loop
from hybrid.ir.traversal import allocated, may_fault, touched, variables, written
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
        # A strict comparison keeps the first of equal scores, and the other kind the last.
        by_score = "greater" if search.comparison in ("gt", "ge") else "lesser"
        by_position = "min" if search.comparison in ("gt", "lt") else "max"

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
