"""One of the CPU's functions under construction."""

import ast
import copy
import keyword
import math
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from itertools import groupby

from hybrid.codegen import syntax
from hybrid.codegen.cpu import abi
from hybrid.codegen.function import Function, Writer, short_name
from hybrid.codegen.syntax import Operand
from hybrid.errors import Span
from hybrid.ir.dtypes import BOOL, FLOAT64, INT64, DType
from hybrid.ir.nodes import Buffer, Const, Fault

_Simple = ast.Assign | ast.Expr


class FunctionBuilder(Writer):
    def __init__(self, name: str, faults: list[tuple[Fault, Span | None]]) -> None:
        super().__init__(name, faults, abi.PARAMETERS)
        self.private: set[Buffer] = set()  # the tensors that no other thread uses

    def finish(self) -> Function:
        self.add(ast.Return(syntax.node(0)))
        self.block = with_shared_arithmetic(self.block, self.fresh)
        return self.function(abi.PARAMETERS)

    def op(self, name: str, *args: Operand) -> ast.expr:
        return self.call("op", (name,), *args, name=f"{name}_" if keyword.iskeyword(name) else name)

    def convert(self, value: Operand, dtype: DType, lanes: int = 1) -> ast.expr:
        return self.call("convert", (dtype, lanes), value, name=short_name(dtype, lanes))

    def constant(self, constant: Const, lanes: int = 1) -> ast.expr:
        value, dtype = constant.value, constant.dtype
        if isinstance(value, float) and not math.isfinite(value):
            literal = self.call("special", (str(value),), name=str(value).replace("-", "minus_"))
        elif dtype.is_integer and not -(2**63) < value < 2**63:
            literal = self.op("add", int(INT64.convert(value - 2**62)), 2**62)  # numba would take it for a uint64
        else:
            literal = syntax.node(value)
        return literal if dtype in (BOOL, INT64, FLOAT64) and lanes == 1 else self.convert(literal, dtype, lanes)

    def word(self, base: str, slot: int, dtype: DType = INT64) -> ast.expr:
        """A pointer to the value that is `slot` words past an address."""
        return self.call("pointer", (dtype,), syntax.plus(base, abi.WORD * slot))

    def read(self, slot: int, dtype: DType = INT64) -> ast.expr:
        return self.load(self.word("frame", slot, dtype), 0)

    def load(self, pointer: Operand, offset: Operand) -> ast.expr:
        return self.call("load", (1, 1), pointer, offset, name="load")

    def write(self, pointer: ast.expr, value: Operand) -> None:
        self.add(self.call("store", (), pointer, 0, value))

    def fail(self, fault: Fault, span: Span | None, *numbers: ast.expr) -> None:
        for slot, number in enumerate(numbers):
            self.write(self.word("report", slot), self.convert(number, INT64))
        self.add(ast.Return(syntax.node(self.fault_code(fault, span))))


def with_shared_arithmetic(block: Sequence[ast.stmt], fresh: Callable[[str], str]) -> list[ast.stmt]:
    """Common subexpression elimination, for the index arithmetic that neighbouring statements repeat.

    The addresses of a register tile differ only in a constant. LLVM would see that, but numba must first type and
    lower every copy, which is much of a compilation. Assumes that Python's operators are applied only to indices.
    """
    shared: list[ast.stmt] = []
    for is_simple, run in groupby(map(copy.copy, block), lambda stmt: isinstance(stmt, _Simple)):
        statements = list(run)
        for stmt in statements:
            if isinstance(stmt, ast.If | ast.For | ast.While):
                stmt.body, stmt.orelse = (with_shared_arithmetic(arm, fresh) for arm in (stmt.body, stmt.orelse))
        shared += _Run(fresh).shared([s for s in statements if isinstance(s, _Simple)]) if is_simple else statements
    return shared


class _Run:
    """Statements that always run one after another."""

    def __init__(self, fresh: Callable[[str], str]) -> None:
        self._fresh, self._block = fresh, list[ast.stmt]()
        self._assignments: Counter[str] = Counter()
        self._nodes: dict[Hashable, ast.expr] = {}
        self._uses: Counter[ast.expr] = Counter()
        self._names: dict[ast.expr, str] = {}

    def shared(self, statements: list[_Simple]) -> list[ast.stmt]:
        for stmt in statements:
            stmt.value = self._interned(stmt.value)
            self._uses[stmt.value] += 1
            for target in stmt.targets if isinstance(stmt, ast.Assign) else ():
                names = target.elts if isinstance(target, ast.Tuple) else [target]
                self._assignments.update(name.id for name in names if isinstance(name, ast.Name))
        for stmt in statements:
            stmt.value = self._named(stmt.value)
            self._block.append(stmt)
        return self._block

    def _interned(self, expr: ast.expr) -> ast.expr:
        """One node for all the arithmetic that has the same value. Every call is a value of its own."""
        node, operands = expr, []
        key: Hashable
        match expr:
            case ast.Name(name):
                key = name, self._assignments[name]
            case ast.Constant(value) | ast.UnaryOp(ast.USub(), ast.Constant(value)):
                key = isinstance(expr, ast.UnaryOp), repr(value)
            case ast.BinOp(left, operator, right):
                operands = [self._interned(left), self._interned(right)]
                node, key = ast.BinOp(operands[0], operator, operands[1]), (type(operator), *operands)
            case ast.Call(function, arguments):
                operands = [self._interned(argument) for argument in arguments]
                key = node = ast.Call(function, operands, [])
            case _:
                key = node = copy.copy(expr)
        if key not in self._nodes:
            self._nodes[key] = node
            self._uses.update(operands)
        return self._nodes[key]

    def _named(self, node: ast.expr) -> ast.expr:
        if isinstance(node, ast.Call):
            node.args = [self._named(argument) for argument in node.args]
        elif isinstance(node, ast.BinOp) and node not in self._names:
            node.left, node.right = self._named(node.left), self._named(node.right)
            if self._uses[node] > 1:
                self._names[node] = self._fresh("offset")
                self._block.append(syntax.assignment(self._names[node], node))
        return syntax.node(self._names.get(node, node))
