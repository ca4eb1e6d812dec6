"""Prints a lowered schedule as a hybrid function."""

import ast
import math
from collections.abc import Sequence

from hybrid.codegen import syntax
from hybrid.codegen.function import Writer
from hybrid.errors import CompileError
from hybrid.frontends.script.intrinsics import SUPPLIED
from hybrid.frontends.script.trees import OPERATOR_NAMES
from hybrid.frontends.signature import size_sources
from hybrid.frontends.te.hybrid_op import without_zero_fills
from hybrid.frontends.tir.buffer import Buffer
from hybrid.frontends.tir.context import Lowered
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import BOOL, FLOAT64, INT64
from hybrid.transforms.passes.barriers.split import split_at_barriers
from hybrid.transforms.passes.checks import remove_proved_checks
from hybrid.transforms.passes.simplify import simplify

_HINTS = ("parallel", "vectorize", "unroll", "serial", "reduce")

_TOKENS = {name: token for token, name in OPERATOR_NAMES.items()}
_POWERS = {"square": 2, "cube": 3, "pow_half": 0.5}
_KEEPS_NEW_IF = {"lesser": "lt", "greater": "gt"}


def as_script(lowered: Lowered, input_count: int) -> str:
    """The function takes the first `input_count` of the parameters, and returns the others."""
    program = simplify(remove_proved_checks(simplify(split_at_barriers(lowered.program))))
    params = [lowered.buffers[p] if isinstance(p, Buffer) else lowered.variables.get(p, p) for p in lowered.params]
    printer = _Printer(program)
    names = [printer.identifier(param.name) for param in params]
    printer.find_sizes([param for param in params[:input_count] if isinstance(param, ir.Buffer | ir.Var)])
    for output in program.outputs:
        printer.tensor(output, "output_tensor")
    printer.suite(without_zero_fills(program.body, program.outputs))
    results = [syntax.node(result) for result in names[input_count:]]
    printer.add(ast.Return(results[0] if len(results) == 1 else ast.Tuple(results, ast.Load())))
    return printer.function(names[:input_count]).source


class _Printer(Writer):
    """Spells a program so that translating the text gives the same values."""

    def __init__(self, program: ir.Program) -> None:
        super().__init__(program.name, [], (*SUPPLIED, "abs", "bool", "int", "max", "min"))
        self._program = program

    def find_sizes(self, params: Sequence[ir.Buffer | ir.Var]) -> None:
        """Gives each scalar its dtype, and reads each size that is not a parameter off an input's shape."""
        name = self.identifier
        for var in self._program.scalars:
            if var.dtype is not INT64:
                self.assign(name(var.name), syntax.call(str(var.dtype), name(var.name)))
        given = {param for param in params if isinstance(param, ir.Var)}
        sources = size_sources([param for param in params if isinstance(param, ir.Buffer)], given)
        for size, buffer, axis, slope, rest in sources:
            shape = ast.Attribute(syntax.node(name(buffer.name)), "shape", ast.Load())
            value: ast.expr = ast.Subscript(shape, syntax.node(axis), ast.Load())
            if linear.add(rest) != build.ZERO:
                value = syntax.binary(value, ast.Sub(), self.value(linear.add(rest)))
            if slope != build.ONE:
                value = syntax.binary(value, ast.FloorDiv(), self.value(slope))
            self.assign(name(size.name), value)
        for var in (*self._program.scalars, *(size for size, _ in self._program.sizes)):
            if var not in given | {source.size for source in sources}:
                raise CompileError(f"no input gives `{var.name}` a value", remedy="List it among the inputs.")

    def tensor(self, buffer: ir.Buffer, function: str) -> None:
        shape = ast.Tuple([self.value(extent) for extent in buffer.shape], ast.Load())
        words = [ast.Constant(word) for word in (str(buffer.dtype), buffer.scope * (function == "allocate")) if word]
        self.assign(self.identifier(buffer.name), syntax.call(function, shape, *words))

    def suite(self, block: ir.Block) -> None:
        for stmt in without_zero_fills(block, [stmt.buffer for stmt in block if isinstance(stmt, ir.Allocate)]):
            self._statement(stmt)

    def _statement(self, stmt: ir.Stmt) -> None:
        match stmt:
            case ir.Allocate(buffer):
                if buffer.shape:
                    self.tensor(buffer, "allocate")
                else:
                    self.assign(self.identifier(buffer.name), self.typed(build.const(0, buffer.dtype)))
            case ir.Store(buffer, indices, value):
                spelled = (self.typed if ir.in_register(self._program, buffer) else self.value)(value)
                self.add(ast.Assign([self.element(buffer, indices)], spelled, lineno=0))
            case ir.Update(buffer, indices, value, op):
                self._statement(ir.Store(buffer, indices, build.op(op, ir.Load(buffer, indices), value)))
            case ir.For(var, _, _, body):
                with self.loop(self.identifier(var.name), self._range(stmt)):
                    self.suite(body)
            case ir.While(condition, body):
                with self.repeating():
                    leave = ir.If(build.op("invert", condition), (ir.Break(),))
                    self.suite(body if condition == build.TRUE else (leave, *body))
            case ir.If(condition, then, otherwise):
                for arm in self.arms(self.value(condition), then, otherwise):
                    self.suite(arm)
            case ir.Assert(condition, fault):
                self.add(ast.Assert(self.value(condition), ast.Constant(fault.message.format(0, 0))))
            case ir.Break() | ir.Continue():
                self.add(ast.Break() if isinstance(stmt, ir.Break) else ast.Continue())
            case _:
                raise _unprintable(stmt)

    def _range(self, loop: ir.For) -> ast.expr:
        bounds = [self.value(bound) for bound in (loop.start, loop.stop)][loop.start == build.ZERO :]
        if loop.thread and len(bounds) == 1:
            return syntax.call("bind", ast.Constant(loop.thread), *bounds)
        return syntax.call(loop.hint if loop.hint in _HINTS else "range", *bounds)

    def element(self, buffer: ir.Buffer, indices: tuple[ir.Expr, ...]) -> ast.expr:
        if ir.in_register(self._program, buffer):
            return syntax.node(self.identifier(buffer.name))
        items = [self._index(index) for index in indices]
        key = items[0] if len(items) == 1 else ast.Tuple(items, ast.Load())
        return ast.Subscript(syntax.node(self.identifier(buffer.name)), key, ast.Load())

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
                return syntax.node(self.identifier(name))
            case ir.Load(buffer, indices):
                return self.element(buffer, indices)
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
        raise _unprintable(expr)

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


def _unprintable(node: ir.Node) -> CompileError:
    return CompileError("a hybrid function cannot have an external call", node.span, "Use `build` for this schedule.")
