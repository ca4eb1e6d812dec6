"""Lets the overlapping windows of one reduction share their partial results. Terms are regrouped, never subtracted."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from hybrid.analysis.bounds import proves, stays_in_range
from hybrid.analysis.dependence import sole_reducer
from hybrid.analysis.places import Path, Place, loops_on, nested, statement_paths
from hybrid.analysis.ranges import Ranges
from hybrid.analysis.regions import stretch_of, tightest_range
from hybrid.ir import build, linear, traversal
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import INT64
from hybrid.ir.operators import may_reorder
from hybrid.ir.printer import show
from hybrid.ir.rebuilding import clone, map_blocks, map_operands, redirect, replace_expr, substitute
from hybrid.ir.traversal import Access, accesses, bounds_of, is_arithmetic, touched, unstable, variables, vars_of
from hybrid.transforms.passes.simplify import simplify_expr
from hybrid.transforms.rewrites.step import Step, replace_loop


@dataclass(frozen=True)
class ShareWindows(Step):
    """What the body of `taps` contributes is worked out once for each value of `key`, ahead of the loop.

        for i, j:                             for p, j:
            for a in range(15):                   for b in range(15): rows[p, j] max= x[p, j + b]
                for b in range(15):           for i, j:
                    m max= x[i + a, j + b]        for a in range(15): m max= rows[i + a, j]

    The body depends on the two loops through the key alone. `rows` names the new nest's outermost loop.
    """

    taps: str
    key: ir.Expr
    rows: str

    def describe(self) -> str:
        return f"share the terms of {self.taps} among the windows of {self.loop}, for each {show(self.key)}"

    def rewrite(self, program: ir.Program, position: ir.For, place: Place) -> ir.Program:
        names, (taps, inside) = self.require_new(program, self.rows), self.editable(program, self.taps)
        path, row = (*inside.path[len(place.path) :], taps), ir.Var(self.rows)
        if path[0] is not position or taps is position or len(loops_on(path)) < len(path):
            raise self.refusal(f"not every iteration comes to {self.taps}", position)
        results = self._results(program, position, taps)
        totals = [ir.Buffer(names.fresh(f"{each.buffer.name}_part"), each.buffer.dtype) for each in results]
        work = taps.body
        for result, total in zip(results, totals, strict=True):
            work = redirect(work, result.buffer, total, lambda _: ())
        work = self._in_terms_of(row, work, place, loops_on(path))
        axes = [loop for loop in loops_on(path)[1:-1] if loop.var in variables(work)]
        if touched(bounds_of(axes)) or variables(bounds_of(axes)) & vars_of(loops_on(path)):
            raise self.refusal("its loops do not make a rectangle", position)
        lengths = [self.most_trips(axis, place) for axis in axes]
        for start, stop, length in self._ranges(place, position, path):
            tables = [build.twin(total, "s", names, (length, *lengths)) for total in totals]
            at = (linear.sub(row, start), *(linear.sub(axis.var, axis.start) for axis in axes))
            body: ir.Block = work
            for result, total, table in zip(results, totals, tables, strict=True):
                first = ir.Store(total, (), build.identity(result.op, total.dtype))
                body = ir.Allocate(total), first, *body, ir.Store(table, at, ir.Load(total), span=result.span)
            fill = ir.For(row, start, stop, clone(nested(axes, body), names), span=position.span)
            if not stays_in_range(place, (fill,)):
                continue
            at = substitute(at, {row: self.key})
            reads: ir.Block = tuple(replace(u, value=ir.Load(t, at)) for u, t in zip(results, tables, strict=True))
            tests = build.op("le", start, self.key), build.op("lt", self.key, stop)
            if needed := [test for test in tests if not proves(place.within(*path), test)]:
                reads = (ir.If(build.all_of(needed), reads),)
            (readers,) = replace_loop(replace(program, body=(position,)), self.taps, replace(taps, body=reads)).body
            shared = replace_loop(program, self.loop, *(self.allocation(t, place) for t in tables), fill, readers)
            self.require_written(shared, list(traversal.statements((fill, *reads))), position)
            return shared
        raise self.refusal("its loads are only safe where they stand", position)

    def _results(self, program: ir.Program, position: ir.For, taps: ir.For) -> list[ir.Update]:
        """An update of each element that the taps accumulate into."""
        found, own = [], traversal.allocated(taps.body)
        for buffer in traversal.results_of(taps.body):
            first, *_ = uses = accesses(taps, buffer)
            moves = variables(first.indices) & vars_of(traversal.loops_in((taps,))) or not is_arithmetic(first.indices)
            if moves or not sole_reducer(uses) or any(use.indices != first.indices for use in uses):
                raise self.refusal(f"it does more than accumulate into one element of {buffer.name}", taps)
            if not may_reorder(buffer.dtype, program.strict):
                raise self.refusal("strict=True keeps the order of its terms", taps)
            assert isinstance(first, ir.Update)
            found.append(first)
        read = {load.buffer for load in traversal.find(taps.body, ir.Load)} - own
        if not found or read & unstable((position,)) or traversal.may_fault(taps) or traversal.find(taps, ir.While):
            raise self.refusal("its terms change from one window to the next, or can fault", taps)
        inside = self.find(program, self.taps)[1]
        if not stays_in_range(inside.within(taps), [replace(each, value=build.ZERO) for each in found]):
            raise self.refusal("its results are only safe to reach where they stand", taps)
        return found

    def _in_terms_of(self, row: ir.Var, work: ir.Block, place: Place, loops: list[ir.For]) -> ir.Block:
        """With the row in place of the key, which must leave neither loop's variable."""
        key, position, taps = self.key, loops[0], loops[-1]
        both = {position.var, taps.var}
        known = both | place.ranges.intervals.keys() | set(place.program.scalars)
        is_index = key.dtype is INT64 and is_arithmetic(key) and variables(key) <= known
        if is_index and not place.ranges.within(*loops).overflows(key):
            solutions = {var: linear.solved(key, var, row) for var in (taps.var, position.var)}
            exact = ({var: found[0]} for var, found in solutions.items() if found and found[1] == build.ZERO)
            solved = (_normalised(substitute(work, value)) for value in exact)
            for changed in (replace_expr(work, key, row), *solved):
                if not variables(changed) & both:
                    return changed
        raise self.refusal("its terms do not depend on the two loops through that index alone", taps)

    def _ranges(self, place: Place, position: ir.For, path: Path) -> Iterator[tuple[ir.Expr, ir.Expr, ir.Expr]]:
        """Starts, stops and lengths for the rows: all that the key can be, and then just where there are terms."""
        if whole := stretch_of(place, self.key, loops_on(path)):
            yield whole.low, linear.add(whole.high, 1), build.op("max", whole.length, build.ZERO)
        updates = (way for stmt, way in statement_paths(loops_on(path)[-1].body) if isinstance(stmt, Access))
        if tight := tightest_range(place, [(self.key, path + way) for way in updates]):
            yield *tight, self.most_trips(replace(position, start=tight[0], stop=tight[1]), place)


def _normalised(block: Sequence[ir.Stmt]) -> ir.Block:
    """With its indices in normal form, so that terms cancel. No loop or branch is taken out."""
    unknown = Ranges({}, {})
    return tuple(map_blocks(map_operands(stmt, lambda e: simplify_expr(e, unknown)), _normalised) for stmt in block)
