"""Rewrites that compute what a branch would have skipped: for data that no processor can predict, and for tiles."""

from dataclasses import dataclass, replace

from hybrid.analysis.bounds import is_in_range, stays_in_range
from hybrid.analysis.effects import Effects, is_known
from hybrid.analysis.places import Place, access_paths, map_nested, tests_on
from hybrid.ir import build, traversal
from hybrid.ir import nodes as ir
from hybrid.ir.rebuilding import Names
from hybrid.ir.traversal import accesses, allocated, find, is_arithmetic, may_fault, statements, touched, written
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
    """A scalar of the loop's that is only used under one test of indices is computed whatever that test says.

    for j in range(n):                      for j in range(n):
        if j <= i: s = 0                        s = 0
        for d: if j <= i: s += k[j, d]          for d: s += k[j, d]
        if j <= i: top max= s                   if j <= i: top max= s
    """

    summary = "compute the scalars of {loop} whatever its tests of indices say"

    def rewrite(self, program: ir.Program, loop: ir.For, place: Place) -> ir.Program:
        inner, results = traversal.vars_of(traversal.loops_in(loop.body)), traversal.results_of(loop.body)
        idle: dict[ir.Buffer, set[ir.Expr]] = {}  # for each scalar, the tests without which nothing uses it
        for use, path in access_paths(loop.body):
            if not use.buffer.shape and use.buffer not in results:
                tests = {test for test in tests_on(path) if traversal.variables(test).isdisjoint(inner)}
                idle[use.buffer] = idle.get(use.buffer, tests) & tests
        opened: list[ir.Stmt] = []

        def visit(block: ir.Block, place: Place) -> ir.Block:
            return tuple(new for stmt in block for new in statement(stmt, place))

        def statement(stmt: ir.Stmt, place: Place) -> ir.Block:
            if isinstance(stmt, ir.If) and not stmt.otherwise and is_arithmetic(stmt.condition):
                tests = traversal.conjuncts(stmt.condition)
                needed = [test for test in tests if any(test not in idle.get(each, ()) for each in written(stmt.then))]
                bare = (replace(stmt, condition=build.all_of(needed)),) if needed else stmt.then
                is_plain = all(isinstance(each, ir.Store | ir.Update | ir.If) for each in statements(stmt.then))
                is_safe = is_plain and not may_fault(bare) and touched(bare).isdisjoint(results)
                if needed != tests and is_safe and stays_in_range(place, bare):
                    opened.extend(statements(bare))
                    return bare
            return (map_nested(stmt, place, visit),)

        unguarded = replace_loop(program, self.loop, map_nested(loop, place, visit))
        if not opened:
            raise self.refusal("no such test guards a statement that is safe without it", loop)
        self.require_written(unguarded, opened, loop)
        return unguarded
