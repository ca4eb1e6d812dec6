"""Rewrites that compute what a branch would have skipped: for data that no processor can predict, and for tiles."""

from dataclasses import dataclass, replace

from hybrid.analysis.bounds import is_in_range, stays_in_range
from hybrid.analysis.effects import Effects, is_known
from hybrid.analysis.places import Place, map_nested, statement_paths, tests_on
from hybrid.ir import build, traversal
from hybrid.ir import nodes as ir
from hybrid.ir.rebuilding import Names
from hybrid.ir.traversal import accesses, allocated, find, is_arithmetic, may_fault, statements, touched, written
from hybrid.transforms.rewrites.guards import is_work
from hybrid.transforms.rewrites.step import Step, replace_loop


@dataclass(frozen=True)
class ConvertIfs(Step):
    """Both arms of a branch on data are computed, and selects choose between their results.

        if a[i] == b[j]:                  same = d[i - 1, j - 1]
            d[i, j] = d[i - 1, j - 1]     other = d[i, j - 1] + 1
        else:                             d[i, j] = same if a[i] == b[j] else other
            d[i, j] = d[i, j - 1] + 1

    A branch stays if it guards a load that may be out of range, or if it may leave an element of a tensor unwritten.
    """

    summary = "compute both arms of the branches in {loop}"

    def rewrite(self, program: ir.Program, loop: ir.For, place: Place) -> ir.Program:
        names, readers = Names(program), list[ir.Stmt]()

        def visit(block: ir.Block, place: Place) -> ir.Block:
            result = list[ir.Stmt]()
            for stmt in block:
                flat = _flattened(stmt, names) if _chooses_by_data(stmt) and _is_harmless(stmt, place) else ()
                readers.extend(flat)
                result += flat or (map_nested(stmt, place, visit),)
            return tuple(result)

        converted = replace_loop(program, self.loop, map_nested(loop, place, visit))
        if not readers:
            raise self.refusal("it has no branch on data whose arms are both safe to compute", loop)
        self.require_written(converted, readers, loop)
        return converted


def _chooses_by_data(stmt: ir.Stmt) -> bool:
    if isinstance(stmt, ir.If):
        return bool(touched(stmt.condition))
    choices = (choice for choice in find(stmt, ir.Select) if touched(choice.condition))
    return any(buffer.shape for choice in choices for buffer in touched((choice.then, choice.otherwise)))


def _is_harmless(stmt: ir.Stmt, place: Place) -> bool:
    """Whether all of it can run, and it stores to each of its tensors on every way through."""
    inside = list(statements((stmt,)))
    if may_fault(stmt) or not all(isinstance(each, ir.Allocate | ir.Store | ir.If) for each in inside):
        return False
    if any(buffer.shape for buffer in allocated((stmt,))) or not all(is_arithmetic(u.indices) for u in accesses(stmt)):
        return False
    tensors = {buffer for buffer in written((stmt,)) if not ir.in_register(place.program, buffer)}
    elements = {ir.Load(use.buffer, use.indices) for use in accesses(stmt)}
    return tensors <= _always_written((stmt,)) and all(is_in_range(place, element) for element in elements)


def _always_written(block: ir.Block) -> set[ir.Buffer]:
    branches = (
        _always_written(each.then) & _always_written(each.otherwise) for each in block if isinstance(each, ir.If)
    )
    return {each.buffer for each in block if isinstance(each, ir.Store)}.union(*branches)


def _flattened(stmt: ir.Stmt, names: Names) -> ir.Block:
    """Each value gets a scalar of its own, and the stores come last. Nothing, if two spellings may be one element."""
    flat: list[ir.Stmt] = []

    def named(value: ir.Expr, name: str) -> ir.Load:
        scalar = ir.Buffer(names.fresh(name), value.dtype)
        flat.extend((ir.Allocate(scalar), ir.Store(scalar, (), value, span=stmt.span)))
        return ir.Load(scalar)

    def eager(expr: ir.Expr) -> ir.Expr:
        if not isinstance(expr, ir.Select):
            return expr
        then, otherwise = (named(arm, "arm") if touched(arm) else arm for arm in (expr.then, expr.otherwise))
        return replace(expr, then=then, otherwise=otherwise)

    effects = Effects(eager, named).after((stmt,))
    for buffer, element in effects.elements.items():
        if element is None:
            return ()
        flat.append(ir.Store(buffer, element.indices, effects.values[buffer], span=stmt.span))
    return tuple(flat) if is_known(flat) else ()


@dataclass(frozen=True)
class Unguard(Step):
    """Where all of an iteration's work stands under one test of indices, its own scalars are computed regardless.

    for j in range(n):                      for j in range(n):
        if j <= i: s = 0                        s = 0
        for d: if j <= i: s += k[j, d]          for d: s += k[j, d]
        if j <= i: top max= s                   if j <= i: top max= s
    """

    summary = "compute the scalars of {loop} whatever its tests of indices say"

    def rewrite(self, program: ir.Program, loop: ir.For, place: Place) -> ir.Program:
        paths = [tests_on(path) for stmt, path in statement_paths(loop.body) if is_work(stmt)]
        inner = traversal.vars_of(traversal.loops_in(loop.body))
        common = {test for test in set.intersection(*map(set, paths or [[]])) if not traversal.variables(test) & inner}
        scalars, results = {each for each in allocated(loop.body) if not each.shape}, traversal.results_of(loop.body)
        opened: list[ir.Stmt] = []

        def visit(block: ir.Block, place: Place) -> ir.Block:
            return tuple(new for stmt in block for new in statement(stmt, place))

        def statement(stmt: ir.Stmt, place: Place) -> ir.Block:
            if isinstance(stmt, ir.If) and not stmt.otherwise and common & {*traversal.conjuncts(stmt.condition)}:
                rest = build.all_of(test for test in traversal.conjuncts(stmt.condition) if test not in common)
                bare = stmt.then if rest == build.TRUE else (replace(stmt, condition=rest),)
                is_own = written(bare) <= scalars and touched(bare).isdisjoint(results) and not may_fault(bare)
                ends = not (find(bare, ir.While) or find(bare, ir.Break) or find(bare, ir.Continue))
                if is_own and ends and stays_in_range(place, bare):
                    opened.extend(statements(bare))
                    return bare
                return (stmt,)
            return (map_nested(stmt, place, visit),)

        unguarded = replace_loop(program, self.loop, map_nested(loop, place, visit))
        if not opened:
            raise self.refusal("no such test guards a statement that is safe without it", loop)
        self.require_written(unguarded, opened, loop)
        return unguarded
