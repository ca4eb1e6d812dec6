"""Expressions of the IR as a hybrid function would spell them, so that translating the text gives the same values."""

import ast
import keyword
import math
import re

from hybrid.codegen import syntax
from hybrid.errors import CompileError
from hybrid.frontends.script.intrinsics import SUPPLIED
from hybrid.frontends.script.syntax import OPERATOR_NAMES
from hybrid.ir import build
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import BOOL, FLOAT64, INT64
from hybrid.ir.traversal import Names

_TOKENS = {name: token for token, name in OPERATOR_NAMES.items()}
_POWERS = {"square": 2, "cube": 3, "pow_half": 0.5}
_KEEPS_NEW_IF = {"lesser": "lt", "greater": "gt"}


class Expressions:
    def __init__(self, program: ir.Program) -> None:
        self._program, self._names = program, Names()
        self._spellings: dict[str, str] = {}
        for reserved in (*keyword.kwlist, *SUPPLIED, "abs", "bool", "int", "max", "min", "range", "__debug__"):
            self._names.fresh(reserved)

    def name(self, name: str) -> str:
        """An identifier that stands for this name alone."""
        if name not in self._spellings:
            plain = re.sub(r"\W", "_", name, flags=re.ASCII)
            self._spellings[name] = self._names.fresh(plain if plain.isidentifier() else f"_{plain}")
        return self._spellings[name]

    def cell(self, buffer: ir.Buffer, indices: tuple[ir.Expr, ...]) -> ast.expr:
        if ir.in_register(self._program, buffer):
            return syntax.node(self.name(buffer.name))
        items = [self._index(index) for index in indices]
        key = items[0] if len(items) == 1 else ast.Tuple(items, ast.Load())
        return ast.Subscript(syntax.node(self.name(buffer.name)), key, ast.Load())

    def _index(self, index: ir.Expr) -> ast.expr:
        match index:
            case ir.Op("wrap", (position, _)):
                return self.value(position)
            case ir.Check(position, (build.ZERO, extent)):  # a negative index must still be out of range
                return self.value(ir.Select(build.op("ge", position, build.ZERO), position, extent))
        return self.value(index)

    def typed(self, expr: ir.Expr) -> ast.expr:
        """For where no operand beside it gives a literal its dtype."""
        is_literal = isinstance(expr, ir.Const) and math.isfinite(expr.value)
        if is_literal and expr.dtype not in (BOOL, INT64, FLOAT64):
            return syntax.call(str(expr.dtype), self.value(expr))
        return self.value(expr)

    def value(self, expr: ir.Expr) -> ast.expr:
        match expr:
            case ir.Const(value, dtype):
                return syntax.node(value) if math.isfinite(value) else syntax.call(str(dtype), ast.Constant(str(value)))
            case ir.Var(name):
                return syntax.node(self.name(name))
            case ir.Load(buffer, indices):
                return self.cell(buffer, indices)
            case ir.Cast(ir.Check(value, _, fault), dtype) if fault.error is OverflowError:
                zero, number = syntax.call(str(dtype), ast.Constant(0)), syntax.call("int", self.value(value))
                return syntax.binary(zero, ast.Add(), number)  # a Python int that does not fit its operand raises
            case ir.Cast(value, dtype):
                return syntax.call(str(dtype), self.typed(value))
            case ir.Select(first, second, build.FALSE):
                return ast.BoolOp(ast.And(), [self.value(first), self.value(second)])
            case ir.Select(first, build.TRUE, second):
                return ast.BoolOp(ast.Or(), [self.value(first), self.value(second)])
            case ir.Select(condition, then, otherwise):
                return ast.IfExp(self.value(condition), self.typed(then), self.typed(otherwise))
            case ir.Check(value):
                return self.value(value)  # the language puts its own checks on indices and divisors
            case ir.Op(name, args):
                return self._operation(name, args)
        raise unprintable("an external call", expr)

    def _operation(self, name: str, args: tuple[ir.Expr, ...]) -> ast.expr:
        first, last = args[0], args[-1]
        if name in _KEEPS_NEW_IF:
            return self.value(ir.Select(build.op(_KEEPS_NEW_IF[name], last, first), last, first))
        if name == "wrap":
            return self.value(ir.Select(build.op("lt", first, build.ZERO), build.op("add", first, last), first))
        all_literals = all(isinstance(arg, ir.Const) for arg in args)
        operands = [(self.typed if all_literals else self.value)(arg) for arg in args]
        if name in _POWERS:
            return syntax.binary(operands[0], ast.Pow(), _POWERS[name])
        token = ast.Not() if name == "invert" and first.dtype is BOOL else _TOKENS[name]() if name in _TOKENS else None
        if isinstance(token, ast.unaryop):
            return ast.UnaryOp(token, operands[0])
        if isinstance(token, ast.cmpop):
            return syntax.compare(operands[0], token, operands[1])
        return syntax.binary(operands[0], token, operands[1]) if token else syntax.call(name, *operands)


def unprintable(what: str, node: ir.Node) -> CompileError:
    return CompileError(f"a hybrid function cannot have {what}", node.span, "Use `build` for this schedule.")
