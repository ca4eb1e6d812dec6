"""Rewrites of the tests in a nest: bounds become guards and guards bounds, and tests move or are eliminated.

With them a triangular or guarded nest can be tiled as a rectangle, and then be given its skipped work back.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from hybrid.analysis.bounds import is_in_range, proves, proves_less, stays_in_range
from hybrid.analysis.dependence import disturbs
from hybrid.analysis.places import Guard, Place, loops_on, map_statements, statement_paths, tests_on
from hybrid.analysis.regions import Stretch, stretch_of
from hybrid.ir import build, linear, traversal
from hybrid.ir import nodes as ir
from hybrid.ir.rebuilding import Names, map_blocks, map_operands, redirect, replace_each
from hybrid.ir.traversal import bounds_of, conjuncts, is_arithmetic, loops_in, may_fault, statements, touched, variables
from hybrid.transforms.passes.guards import guarded, tighten_guards, without_decided
from hybrid.transforms.passes.simplify import simplify
from hybrid.transforms.rewrites.step import Step, replace_loop


def is_ragged(nest: ir.For) -> bool:
    """Whether loop variables decide a loop's bounds, or whether a statement runs."""
    return bool(
        variables([*bounds_of(loops_in(nest.body)), *index_tests(nest.body)]) & traversal.vars_of(loops_in((nest,)))
    )


def index_tests(block: ir.Block) -> list[ir.Expr]:
    """The tests in a block that need no data, and have no other arm."""
    branches = (stmt for stmt in statements(block) if isinstance(stmt, ir.If) and not stmt.otherwise)
    return [test for branch in branches if is_arithmetic(branch.condition) for test in conjuncts(branch.condition)]


@dataclass(frozen=True)
class Rectify(Step):
    """Each loop of the nest covers all that it ever does, and index tests stand inside the innermost loops."""

    by_data: bool = False  # a loop that stops at the least of some data and an index always goes as far as the index
    summary = "treat the nest at {loop} as a rectangle, with tests for its edges"

    def rewrite(self, program: ir.Program, nest: ir.For, place: Place) -> ir.Program:

        def visit(block: ir.Block, around: tuple[ir.For, ...]) -> Iterator[ir.Stmt]:
            for stmt in block:
                match stmt:
                    case ir.For():
                        inner = replace(stmt, body=tuple(visit(stmt.body, (*around, stmt))))
                        yield _widened(_to_fixed_stop(inner) if self.by_data else inner, place, around)
                    case ir.If(condition, then, ()) if is_arithmetic(condition):
                        yield from guarded(tuple(visit(then, around)), condition)
                    case _:
                        yield stmt

        return replace_loop(program, self.loop, *visit((nest,), ()))


def _to_fixed_stop(loop: ir.For) -> ir.For:
    fixed = [stop for stop in linear.arguments("min", loop.stop) if not touched(stop)]
    if not fixed or not touched(loop.stop):
        return loop
    return replace(
        loop, stop=linear.extreme("min", fixed), body=guarded(loop.body, build.op("lt", loop.var, loop.stop))
    )


def _widened(loop: ir.For, place: Place, around: Sequence[ir.For]) -> ir.For:
    """A bound that reads data, or that has no known limit, stays as it is."""

    def reach(bound: ir.Expr) -> Stretch | None:
        follows = variables(bound) & {outer.var for outer in around}
        return stretch_of(place, bound, around) if follows and not touched(bound) else None

    if first := reach(loop.start):
        loop = replace(loop, start=first.low, body=guarded(loop.body, build.op("ge", loop.var, loop.start)))
    if last := reach(loop.stop):
        loop = replace(loop, stop=last.high, body=guarded(loop.body, build.op("lt", loop.var, loop.stop)))
    return loop


@dataclass(frozen=True)
class Tighten(Step):
    """In this nest, a test that guards a loop's whole body becomes one of its bounds, or moves out of it.

    With `lanes`, the named loop is going to be a vector, so no bound takes a test of its variable. Neighbours in its
    body that have the same test then share it.
    """

    lanes: bool = False
    summary = "turn the tests in {loop} into loop bounds"

    def rewrite(self, program: ir.Program, nest: ir.For, place: Place) -> ir.Program:
        names = {loop.name for loop in loops_in(nest.body if self.lanes else (nest,))}
        tightened = tighten_guards(program, lambda loop: loop.name in names, [nest.var] if self.lanes else [])
        if not self.lanes:
            return tightened
        return replace_loop(tightened, self.loop, map_blocks(self.find(tightened, self.loop)[0], _sharing_tests))


def _sharing_tests(block: ir.Block) -> ir.Block:
    work: list[ir.Stmt] = []
    for stmt in block:
        match work[-1:], stmt:
            case _, ir.Allocate():
                pass
            case [ir.If(test, first, ()) as last], ir.If(same, second, ()) if test == same and is_arithmetic(test):
                work[-1] = replace(last, then=first + second)
            case _:
                work.append(stmt)
    return *(stmt for stmt in block if isinstance(stmt, ir.Allocate)), *work


def _relaxed(place: Place, tests: Sequence[ir.Expr], loops: Sequence[ir.For]) -> list[ir.Expr]:
    """Tests that do not use the loops' variables, and that hold if the given ones do in any of their iterations."""
    found = []
    for test in tests:
        excess = linear.as_negative(test)
        if not variables(test) & {loop.var for loop in loops}:
            found.append(test)
        elif excess and not place.ranges.within(*loops).overflows(test) and (all_ := stretch_of(place, excess, loops)):
            found.append(build.op("lt", all_.low, build.ZERO))
    return found


def is_work(stmt: ir.Stmt) -> bool:
    """Whether the statement itself, without those inside it, has to run."""
    if isinstance(stmt, ir.If):
        return not is_arithmetic(stmt.condition)
    return not isinstance(stmt, ir.Allocate | ir.For)


@dataclass(frozen=True)
class Skip(Step):
    """The nest runs only if some iteration can pass the tests that all of its work stands under."""

    summary = "skip {loop} where all of it is outside the edges"

    def rewrite(self, program: ir.Program, nest: ir.For, place: Place) -> ir.Program:
        own = traversal.allocated(nest.body)

        def is_unseen(stmt: ir.Stmt) -> bool:
            return isinstance(stmt, ir.Store | ir.Update) and stmt.buffer in own and not may_fault(stmt)

        paths = (path for stmt, path in statement_paths((nest,)) if is_work(stmt) and not is_unseen(stmt))
        work = [_relaxed(place, tests_on(path), loops_on(path)) for path in paths]
        common = [test for test in dict.fromkeys(work[0] if work else ()) if all(test in own for own in work)]
        if not (needed := [test for test in common if not proves(place, test)]):
            raise self.refusal("some of it always runs", nest)
        return replace_loop(program, self.loop, ir.If(build.all_of(needed), (nest,)))


@dataclass(frozen=True)
class Speculate(Step):
    """A loop that stands under a test runs for every iteration of the `tile` loops around it, or for none.

    It works on copies of the scalars that it updates, and only the iterations that pass the test keep theirs.
    """

    tile: tuple[str, ...]
    summary = "run {loop} on whole tiles, and drop the results outside the edges"

    def rewrite(self, program: ir.Program, loop: ir.For, place: Place) -> ir.Program:
        tile, test = self._surroundings(loop, place)
        self.editable(program, tile[-1].name)
        results = traversal.results_of(loop.body)
        if (
            may_fault(loop)
            or traversal.find(loop, ir.While)
            or not all(ir.in_register(program, each) for each in results)
        ):
            raise self.refusal("it does more than compute scalars", loop)
        if touched(bounds_of(loops_in((loop,)))):
            raise self.refusal("data decides its length", loop)
        any_passes = build.all_of(_relaxed(Place(program, place.path[: -1 - len(tile)]), conjuncts(test), tile))
        if not stays_in_range(Place(program, (*place.path[:-1], Guard(any_passes))), (loop,)):
            raise self.refusal("its loads are only safe under the test", loop)
        copying, on_copies, keeping = _with_copies(loop, results, test, Names(program))

        def opened(stmt: ir.Stmt) -> ir.Block:
            """The branch that holds the loop closes before it, and opens again after it."""
            if not (isinstance(stmt, ir.If) and loop in stmt.then):
                return (stmt,)
            if stmt.otherwise:
                raise self.refusal("the test has another arm", loop)
            at = stmt.then.index(loop)
            shared = [inner for inner in stmt.then[:at] if isinstance(inner, ir.Allocate)]
            before = ir.If(test, tuple(inner for inner in stmt.then[:at] if not isinstance(inner, ir.Allocate)))
            after = ir.If(test, (*keeping, *stmt.then[at + 1 :]))
            return *shared, before, *copying, ir.If(any_passes, (on_copies,)), after

        body = tuple(new for stmt in tile[-1].body for new in opened(stmt))
        speculated = replace_loop(program, tile[-1].name, replace(tile[-1], body=body))
        readers = [*copying, *statements((self.find(speculated, self.loop)[0],))]
        self.require_written(speculated, readers, loop)
        return speculated

    def _surroundings(self, loop: ir.For, place: Place) -> tuple[list[ir.For], ir.Expr]:
        """The tile's loops, and the test between them and the loop."""
        *outside, guard = place.path or (None,)
        if not (isinstance(guard, Guard) and guard.holds and guard.condition and is_arithmetic(guard.condition)):
            raise self.refusal("it does not stand directly under a test of loop variables", loop)
        tile = [frame for frame in outside if isinstance(frame, ir.For) and frame.name in self.tile]
        if not tile or outside[-len(tile) :] != tile:
            raise self.refusal("the test does not stand directly in those loops", loop)
        return tile, guard.condition


def _with_copies(
    loop: ir.For, scalars: Sequence[ir.Buffer], test: ir.Expr, names: Names
) -> tuple[ir.Block, ir.For, ir.Block]:
    """What copies the scalars where the test holds, the loop on the copies, and what copies them back."""
    copying, keeping = ir.Block(), ir.Block()
    for scalar in scalars:
        copy = replace(scalar, name=names.fresh(f"{scalar.name}_tried"))
        start = ir.Select(test, ir.Load(scalar), build.const(0, scalar.dtype))
        copying += ir.Allocate(copy), ir.Store(copy, (), start)
        keeping += (ir.Store(scalar, (), ir.Load(copy)),)
        loop = redirect(loop, scalar, copy)
    return copying, loop, keeping


@dataclass(frozen=True)
class EliminateGuards(Step):
    """Each clamp, wrap and test of the loop variable that is proved always to go one way is replaced by its outcome."""

    summary = "drop the clamps and tests that the range of {loop} decides"

    def rewrite(self, program: ir.Program, loop: ir.For, place: Place) -> ir.Program:

        def decided(stmt: ir.Stmt, here: Place) -> ir.Stmt:
            def less(a: ir.Expr, b: ir.Expr) -> bool | None:
                if here.ranges.may_wrap(a) or here.ranges.may_wrap(b):
                    return None
                if proves_less(here, a, b):
                    return True
                return False if proves_less(here, b, a, or_equal=True) else None

            return map_operands(stmt, lambda operand: without_decided(operand, loop.var, less))

        body = map_statements(loop.body, place.within(loop), decided)
        if body == loop.body:
            raise self.refusal("it decides none", loop)
        return replace_loop(program, self.loop, replace(loop, body=body))


@dataclass(frozen=True)
class Simplify(Tighten):
    """Guards in the nest become loop bounds where they can, and indices take their normal form."""

    summary = "simplify the guards and indices of {loop}"

    def rewrite(self, program: ir.Program, nest: ir.For, place: Place) -> ir.Program:
        return simplify(super().rewrite(program, nest, place))


@dataclass(frozen=True)
class Sink(Step):
    """The branch that the loop stands in goes, and each statement of its arms makes the test for itself."""

    summary = "move the test around {loop} inside it"

    def rewrite(self, program: ir.Program, loop: ir.For, place: Place) -> ir.Program:
        branches = (stmt for stmt in statements(program.body) if isinstance(stmt, ir.If))
        branch = next((each for each in branches if any(stmt is loop for stmt in each.then + each.otherwise)), None)
        if branch is None:
            raise self.refusal("it does not stand in a branch", loop)
        test, arms = branch.condition, branch.then + branch.otherwise
        for inner in loops_in(arms):
            self.editable(program, inner.name)
        if may_fault(test) or disturbs(Place(program, place.path[:-1]), arms, [ir.If(test, ())]):
            raise self.refusal("the test can fault, or its arms change it", loop)
        sunk = _tested(branch.then, test) + _tested(branch.otherwise, build.op("invert", test))
        return replace(program, body=replace_each(program.body, ir.If, lambda each: sunk if each == branch else each))


def _tested(block: ir.Block, test: ir.Expr) -> ir.Block:
    def guard(stmt: ir.Stmt) -> ir.Stmt:
        if isinstance(stmt, ir.For) and not touched((stmt.start, stmt.stop)):
            return replace(stmt, body=_tested(stmt.body, test))
        return stmt if isinstance(stmt, ir.Allocate) else ir.If(test, (stmt,))

    return tuple(map(guard, block))


@dataclass(frozen=True)
class PredicateLoads(Step):
    """Each load that is safe only because of the tests around it in the loop repeats them. Then it can be packed."""

    summary = "let the loads of {loop} carry their own tests"

    def rewrite(self, program: ir.Program, loop: ir.For, outside: Place) -> ir.Program:
        def predicated(stmt: ir.Stmt, place: Place) -> ir.Stmt:
            frames = place.path[len(outside.path) :]
            guards = [f for f in frames if isinstance(f, Guard) and f.condition and not touched(f.condition)]
            tests = [g.condition if g.holds else build.op("invert", g.condition) for g in guards if g.condition]
            bare = outside.within(*(frame for frame in frames if frame not in guards))

            def shield(load: ir.Load) -> ir.Expr:
                zero = build.const(0, load.dtype)
                return load if is_in_range(bare, load) else ir.Select(build.all_of(tests), load, zero)

            is_tested = tests and not may_fault(tests)
            return map_operands(stmt, lambda operand: replace_each(operand, ir.Load, shield)) if is_tested else stmt

        return replace_loop(program, self.loop, *map_statements((loop,), outside, predicated))
