"""The state of one translation, and its result."""

from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from hybrid.analysis.places import Guard, Place
from hybrid.errors import CompileError, Span
from hybrid.frontends.limits import ExpressionSizes
from hybrid.frontends.tir.buffer import Buffer
from hybrid.frontends.tir.datatypes import HANDLE, element_of
from hybrid.frontends.tir.expr import Var
from hybrid.ir import build
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import INT64, DType
from hybrid.ir.rebuilding import Names
from hybrid.ir.traversal import may_fault, touched

TYPICAL_SIZE = 512


@dataclass(frozen=True, eq=False)
class Lowered:
    program: ir.Program
    params: tuple[Buffer | Var, ...]  # in the order that a call gives them
    buffers: dict[Buffer, ir.Buffer]  # the parameters, and what the body allocates
    variables: dict[Var, ir.Var]  # the program's sizes and scalars
    loops: dict[Var, str]  # each loop's name in the program


class Context:
    def __init__(self, sizes: list[Var], declared: set[Var], strict: bool) -> None:
        """`declared` are the variables that the body gives a value to. Any other is a size or a scalar argument."""
        self.strict, self.names = strict, Names()
        self.block: list[ir.Stmt] = []
        self.span: Span | None = None  # of the statement in hand
        self.sizes = {var: ir.Var(self.names.fresh(var.name)) for var in sizes}
        self.scalars: dict[Var, ir.Var] = {}
        self.values: dict[Var, ir.Expr] = dict(self.sizes)
        self._declared = declared
        self._sizes = ExpressionSizes()
        self._spilled: set[ir.Buffer] = set()  # each is written once
        typical = tuple((size, TYPICAL_SIZE) for size in self.sizes.values())
        self.place = Place(ir.Program("", (), (), (), sizes=typical, strict=strict, smallest_size=0))

    def error(self, problem: str, remedy: str, span: Span | None = None) -> CompileError:
        return CompileError(problem, span or self.span, remedy)

    def variable(self, var: Var) -> ir.Expr:
        if var not in self.values:
            if var in self._declared:
                remedy = "Keep the value in a buffer that is allocated outside that block."
                raise self.error(f"`{var.name}` is used outside the loop or `let` that defines it", remedy)
            self.add_scalar(var)
        return self.values[var]

    def add_scalar(self, var: Var) -> None:
        if var.dtype == HANDLE:
            problem = f"the pointer `{var.name}` has no shape, so accesses through it cannot be checked"
            raise self.error(problem, "Make the argument with `decl_buffer`, and index it through `buffer_ptr`.")
        scalar = self.scalars[var] = ir.Var(self.names.fresh(var.name), element_of(var.dtype))
        self.values[var] = build.cast(scalar, INT64) if scalar.dtype is DType.INT32 else scalar

    def emit(self, *stmts: ir.Stmt) -> None:
        self.block += stmts

    @contextmanager
    def nested(self, *frames: ir.For | Guard) -> Iterator[list[ir.Stmt]]:
        outer = self.block, self.place
        self.block, self.place = [], self.place.within(*frames)
        try:
            yield self.block
        finally:
            self.block, self.place = outer

    def temporary(self, name: str, dtype: DType, shape: tuple[ir.Expr, ...] = (), scope: str = "") -> ir.Buffer:
        buffer = ir.Buffer(self.names.fresh(name), dtype, shape, scope=scope)
        self.emit(ir.Allocate(buffer, span=self.span))
        return buffer

    def spill(self, value: ir.Expr, name: str = "value") -> ir.Expr:
        buffer = self.temporary(name, value.dtype)
        self.emit(ir.Store(buffer, (), value, span=self.span))
        self._spilled.add(buffer)
        return ir.Load(buffer)

    def keep(self, value: ir.Expr, name: str = "value") -> ir.Expr:
        """An expression for the value as it is now. Its faults happen here, and no later store changes it."""
        if isinstance(value, ir.Cast) and value.dtype is INT64 and value.value.dtype.is_integer:
            return replace(value, value=self.keep(value.value, name))  # so that its range stays known
        return self.spill(value, name) if touched(value) - self._spilled or may_fault(value) else value

    def bounded(self, value: ir.Expr) -> ir.Expr:
        """The value, in a temporary if its expression has grown too deep or too large for the passes."""
        return self.spill(value) if self._sizes.is_too_large(value) else value


@contextmanager
def bound(table: MutableMapping[Any, Any], key: object, value: object) -> Iterator[None]:
    """Gives a key a value for the length of a `with` block."""
    shadowed = {key: table[key]} if key in table else {}
    table[key] = value
    try:
        yield
    finally:
        del table[key]
        table.update(shadowed)
