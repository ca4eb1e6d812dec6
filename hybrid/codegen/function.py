"""One function under construction, for any target: its statements, its names, and the intrinsics that it calls."""

import ast
import keyword
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import TypeVar

from hybrid.codegen import syntax
from hybrid.codegen.syntax import Operand
from hybrid.errors import Span
from hybrid.ir.dtypes import DType
from hybrid.ir.nodes import Fault
from hybrid.ir.rebuilding import Names

T = TypeVar("T")


@dataclass(frozen=True)
class Intrinsic:
    """A function that generated source calls: a family, and the choices that are made while compiling."""

    family: str
    parameters: tuple[DType | int | str, ...] = ()


@dataclass(frozen=True)
class Function:
    name: str
    source: str
    intrinsics: dict[str, Intrinsic]  # the source's globals


def short_name(dtype: DType, lanes: int = 1) -> str:
    letters = dtype.value.replace("float", "f").replace("uint", "u").replace("int", "i")
    return letters if lanes == 1 else f"{letters}x{lanes}"


class Writer:
    def __init__(self, name: str, faults: list[tuple[Fault, Span | None]], reserved: Iterable[str] = ()) -> None:
        self.block: list[ast.stmt] = []  # the one that is being filled
        self._faults, self._names = faults, Names()
        for taken in (*reserved, *keyword.kwlist, "range", "__debug__"):
            self._names.fresh(taken)
        self._name = self.fresh(name if name.isidentifier() else "kernel")
        self._identifiers: dict[str, str] = {}
        self._intrinsics: dict[Intrinsic, str] = {}

    def function(self, parameters: Iterable[str]) -> Function:
        source = syntax.function_source(self._name, list(parameters), self.block or [ast.Pass()])
        return Function(self._name, source, {name: intrinsic for intrinsic, name in self._intrinsics.items()})

    def fresh(self, wanted: str) -> str:
        spelling = re.sub(r"\W", "_", unicodedata.normalize("NFKC", wanted))  # as Python will read it
        return self._names.fresh(spelling if spelling.isidentifier() else "value")

    def identifier(self, name: str) -> str:
        """The Python name for one of the IR's."""
        if name not in self._identifiers:
            self._identifiers[name] = self.fresh(name)
        return self._identifiers[name]

    def declare(self, name: str) -> str:
        """A new Python name for it. A loop's body is generated again for its tail, where the types may differ."""
        self._identifiers.pop(name, None)
        return self.identifier(name)

    def named(self, value: ast.expr, wanted: str = "t") -> ast.expr:
        """The value, in a form that can be used twice."""
        if isinstance(value, ast.Name | ast.Constant):
            return value
        self.assign(name := self.fresh(wanted), value)
        return syntax.node(name)

    def call(self, family: str, parameters: tuple[DType | int | str, ...], *args: Operand, name: str = "") -> ast.expr:
        intrinsic = Intrinsic(family, parameters)
        if intrinsic not in self._intrinsics:
            parts = (short_name(part) if isinstance(part, DType) else str(part) for part in parameters)
            self._intrinsics[intrinsic] = self.fresh(name or "_".join([family, *parts]))
        return syntax.call(self._intrinsics[intrinsic], *args)

    def fault_code(self, fault: Fault, span: Span | None) -> int:
        """One more than its position in the module's list."""
        if (fault, span) not in self._faults:
            self._faults.append((fault, span))
        return self._faults.index((fault, span)) + 1

    def add(self, stmt: ast.stmt | ast.expr) -> None:
        self.block.append(ast.Expr(stmt) if isinstance(stmt, ast.expr) else stmt)

    def assign(self, target: str | Sequence[str], value: Operand) -> None:
        self.add(syntax.assignment(target, value))

    @contextmanager
    def into(self, block: list[ast.stmt]) -> Iterator[None]:
        outer, self.block = self.block, block
        yield
        self.block = outer

    @contextmanager
    def _suite(self, stmt: ast.If | ast.For | ast.While) -> Iterator[None]:
        self.add(stmt)
        with self.into(stmt.body):
            yield
        stmt.body = stmt.body or [ast.Pass()]

    def when(self, condition: Operand) -> AbstractContextManager[None]:
        return self._suite(ast.If(syntax.node(condition), [], []))

    def arms(self, condition: ast.expr, then: T, otherwise: T) -> Iterator[T]:
        """Gives each of the two in turn, while its arm of a branch is the block that is being filled."""
        with self._suite(branch := ast.If(condition, [], [])):
            yield then
        with self.into(branch.orelse):
            yield otherwise

    def loop(self, induction_var: str, iterable: ast.expr) -> AbstractContextManager[None]:
        return self._suite(ast.For(ast.Name(induction_var, ast.Store()), iterable, [], [], lineno=0))

    def repeating(self, condition: Operand = True) -> AbstractContextManager[None]:
        return self._suite(ast.While(syntax.node(condition), [], []))
