"""Rewrites that sort the executions of a whole nest's statements into groups, each in the order that it had.

The nest need not be perfect or rectangular. A step gives one expression for each of the nest's `leaves`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from hybrid.analysis import places
from hybrid.analysis.bounds import greatest, least, proves, proves_between
from hybrid.analysis.dependence import overtaken
from hybrid.analysis.places import Guard, Path, Place, is_frame, leaves, loops_on, map_nested, statement_paths
from hybrid.analysis.ranges import LARGEST_SIZE
from hybrid.analysis.regions import limits
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import BOOL, INT64, DType
from hybrid.ir.linear import Linear
from hybrid.ir.printer import show
from hybrid.ir.rebuilding import clone_loop, map_blocks, map_operands, replace_each, substitute
from hybrid.ir.traversal import conjuncts, jumps, may_fault, touched, variables, vars_of
from hybrid.transforms.passes.simplify import simplify_expr
from hybrid.transforms.rewrites.step import Step, replace_loop


def torn_buffers(nest: ir.For, keys: Sequence[ir.Expr]) -> list[tuple[ir.Buffer, Path]]:
    """The nest's own buffers whose uses in one lifetime may have different keys, and where each is allocated."""
    keyed = [(touched(stmt), key, path) for (stmt, path), key in zip(leaves((nest,)), keys, strict=True)]
    torn = []
    for stmt, path in statement_paths((nest,)):
        if isinstance(stmt, ir.Allocate):
            uses = [(key, at) for buffers, key, at in keyed if stmt.buffer in buffers]
            inner = {loop.var for _, at in uses for loop in loops_on(at[len(path) :])}
            if len({key for key, _ in uses}) > 1 or variables([key for key, _ in uses]) & inner:
                torn.append((stmt.buffer, path))
    return torn


@dataclass(frozen=True)
class _Regrouping(Step):
    keys: tuple[ir.Expr, ...]

    def _spelled(self) -> str:
        return " or ".join(dict.fromkeys(show(key) for key in self.keys if not isinstance(key, ir.Const)))

    def _require_keys(self, nest: ir.For, place: Place, dtype: DType) -> None:
        for stmt, path in statement_paths((nest,)):
            if isinstance(stmt, ir.For):
                if jumps(stmt.body):
                    raise self.refusal(f"a break or continue leaves {stmt.name}", stmt)
                self.require_index(place.within(*path), stmt.start, stmt.stop)
        paths = [path for _, path in leaves((nest,))]
        if len(paths) != len(self.keys) or any(key.dtype is not dtype for key in self.keys):
            raise self.refusal(f"it has {len(paths)} statements, and each needs a key of type {dtype.value}", nest)
        for key, path in zip(self.keys, paths, strict=True):
            self.require_index(place.within(*path), key)
        for buffer, _ in torn_buffers(nest, self.keys):
            raise self.refusal(f"several groups use {buffer.name}, which belongs to one iteration", nest)

    def _require_order(self, nest: ir.For, place: Place, ranks: Sequence[ir.Expr]) -> None:
        if buffer := overtaken(place, nest, list(zip(leaves((nest,)), ranks, strict=True))):
            raise self.refusal(f"that would change the order in which an element of {buffer.name} is used", nest)


def _only(nest: ir.For, conditions: Sequence[ir.Expr]) -> ir.For:
    """The nest, with each leaf under its condition."""
    remaining = iter(conditions)

    def guard(block: ir.Block) -> Iterator[ir.Stmt]:
        for stmt in block:
            if is_frame(stmt):
                yield map_blocks(stmt, lambda inner: tuple(guard(inner)))
            else:
                yield stmt if isinstance(stmt, ir.Allocate) else ir.If(next(remaining), (stmt,))

    return replace(nest, body=tuple(guard(nest.body)))


@dataclass(frozen=True)
class Group(_Regrouping):
    """A new loop, `outer`, goes from `start` to `stop` by `size`, and runs the executions whose keys are in each block.

    Where the keys are the rows of the elements that the statements compute, this tiles the nest by rows of its results.
    """

    start: ir.Expr
    stop: ir.Expr
    size: int
    outer: str

    def describe(self) -> str:
        return f"run the nest of {self.loop} in blocks of {self.size} by {self._spelled()}, as {self.outer}"

    @property
    def corner(self) -> ir.Expr:
        """The least key of a block."""
        return linear.add(self.start, linear.mul(ir.Var(self.outer), self.size))

    def rewrite(self, program: ir.Program, nest: ir.For, place: Place) -> ir.Program:
        self._require_keys(nest, place, INT64)
        self.require_new(program, self.outer)
        self.require_index(place, self.start, self.stop)
        if not 0 < self.size <= LARGEST_SIZE:
            raise self.refusal(f"the size must be positive, and at most {LARGEST_SIZE}", nest)
        for (_, path), key in zip(leaves((nest,)), self.keys, strict=True):
            if not proves_between(place.within(*path), self.start, key, self.stop):
                raise self.refusal(f"{show(key)} may lie outside the blocks", nest)
        size, end = ir.Const(self.size), linear.add(self.corner, self.size)
        self._require_order(nest, place, [build.op("floordiv", linear.sub(key, self.start), size) for key in self.keys])
        inside = [build.op("and", build.op("le", self.corner, key), build.op("lt", key, end)) for key in self.keys]
        count = linear.ceil_div(linear.distance(self.start, self.stop), self.size)
        blocks = ir.For(ir.Var(self.outer), build.ZERO, count, (), span=nest.span)
        body = narrowed(place.within(blocks), _only(nest, inside))
        return replace_loop(program, self.loop, replace(blocks, body=body))


@dataclass(frozen=True)
class Separate(_Regrouping):
    """The keys are tests. The executions that fail theirs wait until after the others, in a nest named `second`.

    A nest that would do nothing is left out.
    """

    second: str

    def describe(self) -> str:
        return f"run the part of {self.loop} where {self._spelled()} first, and the rest as {self.second}"

    def rewrite(self, program: ir.Program, nest: ir.For, place: Place) -> ir.Program:
        self._require_keys(nest, place, BOOL)
        names = self.require_new(program, self.second)
        self._require_order(nest, place, [build.select(key, build.ZERO, build.ONE) for key in self.keys])
        rest = clone_loop(_only(nest, [build.op("invert", key) for key in self.keys]), self.second, names)
        return replace_loop(program, self.loop, *narrowed(place, _only(nest, self.keys)), *narrowed(place, rest))


@dataclass(frozen=True)
class Narrow(_Regrouping):
    """One group of everything: the nest only loses its empty iterations, and the limits and tests that are decided."""

    keys: tuple[ir.Expr, ...] = ()

    def describe(self) -> str:
        return f"narrow the loops of {self.loop} to the iterations that do something"

    def rewrite(self, program: ir.Program, nest: ir.For, place: Place) -> ir.Program:
        replace(self, keys=tuple(build.TRUE for _ in leaves((nest,))))._require_keys(nest, place, BOOL)
        return replace_loop(program, self.loop, *narrowed(place, nest))


def narrowed(place: Place, nest: ir.For) -> ir.Block:
    """Narrows each loop to the iterations in which something happens, and drops the tests that this decides.

    Each loop then counts from the corner of its tile, so that interval arithmetic can see how short it is. The nest
    must have no jumps, and bounds that neither load nor overflow.
    """
    nests = tuple(_narrowed_loop(each, place) for each in _reached((nest,), place) if isinstance(each, ir.For))
    return places.map_statements(nests, place, partial(_from_corner, outer=vars_of(loops_on(place.path))))


def _reached(block: ir.Block, place: Place) -> ir.Block:
    """Without the statements that never run, and the loops and buffers that only they needed."""
    kept: list[ir.Stmt] = []
    for stmt in (map_nested(stmt, place, _reached) for stmt in block):
        match stmt:
            case ir.For(body=()):
                pass
            case ir.If(condition, (), ()) if not may_fault(condition):
                pass
            case _ if isinstance(stmt, ir.For | ir.Allocate) or not proves(place, build.FALSE):
                kept.append(stmt)
    used = touched(kept)
    return tuple(stmt for stmt in kept if not isinstance(stmt, ir.Allocate) or stmt.buffer in used)


def _effects(loop: ir.For) -> list[Path]:
    return [
        path
        for stmt, path in statement_paths((loop,))
        if not isinstance(stmt, ir.For | ir.Allocate) and (not isinstance(stmt, ir.If) or may_fault(stmt.condition))
    ]


def _narrowed_block(block: ir.Block, place: Place) -> ir.Block:
    return tuple(new for stmt in block for new in _narrowed_stmt(stmt, place))


def _narrowed_stmt(stmt: ir.Stmt, place: Place) -> ir.Block:
    match stmt:
        case ir.For():
            loop = _narrowed_loop(stmt, place)
            return substitute(loop.body, {loop.var: loop.start}) if linear.extent(loop) == build.ONE else (loop,)
        case ir.If(condition, then, otherwise):
            test = _undecided(condition, place)
            if isinstance(test, ir.Const):
                return _narrowed_block(then if test.value else otherwise, place)
            return (map_nested(replace(stmt, condition=test), place, _narrowed_block),)
    return (map_operands(stmt, lambda operand: _narrowed_value(operand, place)),)


def _narrowed_loop(loop: ir.For, place: Place) -> ir.For:
    starts, stops = limits(place, [(loop.var, path) for path in _effects(loop)])
    # To skip an empty iteration at the very start of a nest is not worth making every tile's start uneven.
    starts = [start for start in starts if not isinstance(start, ir.Const)] or starts
    loop = replace(loop, start=greatest(place, loop.start, *starts), stop=least(place, loop.stop, *stops))
    return replace(loop, body=_narrowed_block(loop.body, place.within(loop)))


def _narrowed_value(expr: ir.Expr, place: Place) -> ir.Expr:
    if not isinstance(expr, ir.Select):
        return map_operands(expr, lambda operand: _narrowed_value(operand, place))
    arms = ((expr.then, True), (expr.otherwise, False))
    then, otherwise = (_narrowed_value(arm, place.within(Guard(expr.condition, holds))) for arm, holds in arms)
    return build.select(_undecided(expr.condition, place), then, otherwise)


def _undecided(condition: ir.Expr, place: Place) -> ir.Expr:
    if may_fault(condition):
        return condition
    if proves(place, build.op("invert", condition)):
        return build.FALSE
    return build.all_of(test for test in conjuncts(condition) if not proves(place, test))


def _from_corner(stmt: ir.Stmt, place: Place, outer: set[ir.Var]) -> ir.Stmt:
    if not isinstance(stmt, ir.For):
        return stmt
    terms: dict[ir.Expr, int] = {term: factor for term, factor in Linear.of(stmt.start).terms.items() if term in outer}
    if not terms:
        return stmt
    corner = stmt.start if variables(stmt.start) & vars_of(loops_on(place.path)) <= outer else Linear(terms).expr()
    loop = replace(stmt, start=linear.sub(stmt.start, corner), stop=linear.distance(corner, stmt.stop))
    body, ranges = substitute(stmt.body, {stmt.var: linear.add(corner, stmt.var)}), place.ranges.within(loop)
    return replace(loop, body=replace_each(body, ir.Op, lambda op: simplify_expr(op, ranges)))
