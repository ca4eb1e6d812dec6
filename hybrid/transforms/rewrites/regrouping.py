"""Rewrites that sort the executions of a whole nest's statements into groups, each in the order that it had.

The nest need not be perfect or rectangular. A step gives one expression for each of the nest's `leaves`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from hybrid.analysis.bounds import proves_between
from hybrid.analysis.dependence import overtaken
from hybrid.analysis.places import Path, Place, loops_on, nested_blocks, statement_paths
from hybrid.analysis.ranges import LARGEST_SIZE
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import BOOL, INT64, DType
from hybrid.ir.printer import show
from hybrid.ir.traversal import Names, clone, jumps, loops_in, map_blocks, may_fault, substitute, touched, variables
from hybrid.transforms.passes.narrowing import narrowed
from hybrid.transforms.rewrites.step import Step, replace_loop


def leaves(block: ir.Block, path: Path = ()) -> Iterator[tuple[ir.Stmt, Path]]:
    """The statements that move whole: all but loops, allocations, and tests on counters that have loops in them."""
    for stmt in block:
        if _is_frame(stmt):
            for inner, frame in nested_blocks(stmt):
                yield from leaves(inner, (*path, frame))
        elif not isinstance(stmt, ir.Allocate):
            yield stmt, path


def _is_frame(stmt: ir.Stmt) -> bool:
    if isinstance(stmt, ir.If):
        return bool(loops_in((stmt,))) and not (touched(stmt.condition) or may_fault(stmt.condition))
    return isinstance(stmt, ir.For)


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

    def _nest(self, program: ir.Program, dtype: DType) -> tuple[ir.For, Place]:
        nest, place = self.editable(program, self.loop)
        for stmt, path in statement_paths((nest,)):
            if isinstance(stmt, ir.For):
                if jumps(stmt.body):
                    raise self.refusal(f"a break or continue leaves {stmt.name}", stmt)
                self._require_index(place.within(*path), stmt.start, stmt.stop)
        paths = [path for _, path in leaves((nest,))]
        if len(paths) != len(self.keys) or any(key.dtype is not dtype for key in self.keys):
            raise self.refusal(f"it has {len(paths)} statements, and each needs a key of type {dtype.value}", nest)
        for key, path in zip(self.keys, paths, strict=True):
            self._require_index(place.within(*path), key)
        for buffer, _ in torn_buffers(nest, self.keys):
            raise self.refusal(f"several groups use {buffer.name}, which belongs to one iteration", nest)
        return nest, place

    def _require_index(self, place: Place, *exprs: ir.Expr) -> None:
        for expr in exprs:
            is_known = variables(expr) <= place.ranges.intervals.keys() and not (touched(expr) or may_fault(expr))
            if not is_known or place.ranges.may_wrap(expr) or max(map(abs, place.ranges.interval(expr))) > 2**56:
                raise self.refusal(f"{show(expr)} is not made of sizes and counters, or is too large")

    def _require_order(self, nest: ir.For, place: Place, ranks: Sequence[ir.Expr]) -> None:
        if buffer := overtaken(place, nest, list(zip(leaves((nest,)), ranks, strict=True))):
            raise self.refusal(f"that would change the order in which a cell of {buffer.name} is used", nest)


def _only(nest: ir.For, conditions: Sequence[ir.Expr]) -> ir.For:
    """The nest, with each leaf under its condition."""
    remaining = iter(conditions)

    def guard(block: ir.Block) -> Iterator[ir.Stmt]:
        for stmt in block:
            if _is_frame(stmt):
                yield map_blocks(stmt, lambda inner: tuple(guard(inner)))
            else:
                yield stmt if isinstance(stmt, ir.Allocate) else ir.If(next(remaining), (stmt,))

    return replace(nest, body=tuple(guard(nest.body)))


@dataclass(frozen=True)
class Group(_Regrouping):
    """A new loop, `outer`, goes from `start` to `stop` by `size`, and runs the executions whose keys are in each block.

    Where the keys are the rows of the cells that the statements compute, this tiles the nest by rows of its results.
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

    def apply(self, program: ir.Program) -> ir.Program:
        nest, place = self._nest(program, INT64)
        self.require_new(program, self.outer)
        self._require_index(place, self.start, self.stop)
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

    def apply(self, program: ir.Program) -> ir.Program:
        nest, place = self._nest(program, BOOL)
        self.require_new(program, self.second)
        self._require_order(nest, place, [build.select(key, build.ZERO, build.ONE) for key in self.keys])
        names, counter = Names(program), ir.Var(self.second)
        names.fresh(self.second)
        rest = _only(nest, [build.op("invert", key) for key in self.keys])
        rest = replace(rest, var=counter, body=substitute(clone(rest.body, names), {nest.var: counter}))
        return replace_loop(program, self.loop, *narrowed(place, _only(nest, self.keys)), *narrowed(place, rest))
