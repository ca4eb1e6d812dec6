"""Prints a lowered schedule as a hybrid function."""

import ast
from collections.abc import Sequence

from hybrid.codegen import syntax
from hybrid.errors import CompileError
from hybrid.frontends.te.hybrid_op import without_zero_fills
from hybrid.frontends.te.printing_expressions import Expressions, unprintable
from hybrid.frontends.tir.buffer import Buffer
from hybrid.frontends.tir.lowered import Lowered
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import INT64
from hybrid.ir.traversal import variables
from hybrid.transforms.passes.barriers.split import split_at_barriers
from hybrid.transforms.passes.checks import remove_proved_checks
from hybrid.transforms.passes.simplify import simplify

_HINTS = ("parallel", "vectorize", "unroll", "serial", "reduce")


def as_script(lowered: Lowered, input_count: int) -> str:
    """The function takes the first `input_count` of the parameters, and returns the others."""
    program = simplify(remove_proved_checks(simplify(split_at_barriers(lowered.program))))
    params = [lowered.buffers[p] if isinstance(p, Buffer) else lowered.variables.get(p, p) for p in lowered.params]
    printer = _Printer(program)
    name = printer.expressions.name(program.name)
    names = [printer.expressions.name(param.name) for param in params]
    printer.find_sizes([param for param in params[:input_count] if isinstance(param, ir.Buffer | ir.Var)])
    for output in program.outputs:
        printer.declare(output, "output_tensor")
    printer.block(without_zero_fills(program.body, program.outputs))
    results = [syntax.node(result) for result in names[input_count:]]
    printer.statements.add(ast.Return(results[0] if len(results) == 1 else ast.Tuple(results, ast.Load())))
    return syntax.function_source(name, names[:input_count], printer.statements.block)


class _Printer:
    def __init__(self, program: ir.Program) -> None:
        self._program, self.expressions, self.statements = program, Expressions(program), syntax.Statements()

    def find_sizes(self, params: Sequence[ir.Buffer | ir.Var]) -> None:
        """Gives each scalar its dtype, and reads each size that is not a parameter off an input's shape."""
        name = self.expressions.name
        for var in self._program.scalars:
            if var.dtype is not INT64:
                self.statements.assign(name(var.name), syntax.call(str(var.dtype), name(var.name)))
        known = {param for param in params if isinstance(param, ir.Var)}
        axes = [(p, *axis) for p in params if isinstance(p, ir.Buffer) for axis in enumerate(p.shape)]
        for buffer, axis, extent in sorted(axes, key=lambda each: not isinstance(each[2], ir.Var)) * 2:
            match [*variables(extent) - known]:
                case [size] if isinstance(step := linear.slope(extent, size), ir.Const) and step.value:
                    self.statements.assign(name(size.name), self._solved(buffer, axis, size, step))
                    known.add(size)
        for var in (*self._program.scalars, *(size for size, _ in self._program.sizes)):
            if var not in known:
                raise CompileError(f"no input gives `{var.name}` a value", remedy="List it among the inputs.")

    def _solved(self, buffer: ir.Buffer, axis: int, size: ir.Var, step: ir.Const) -> ast.expr:
        shape = ast.Attribute(syntax.node(self.expressions.name(buffer.name)), "shape", ast.Load())
        value: ast.expr = ast.Subscript(shape, syntax.node(axis), ast.Load())
        if (rest := linear.sub(buffer.shape[axis], linear.mul(size, step))) != build.ZERO:
            value = syntax.binary(value, ast.Sub(), self.expressions.value(rest))
        return value if step == build.ONE else syntax.binary(value, ast.FloorDiv(), step.value)

    def declare(self, buffer: ir.Buffer, function: str) -> None:
        shape = ast.Tuple([self.expressions.value(extent) for extent in buffer.shape], ast.Load())
        words = [ast.Constant(word) for word in (str(buffer.dtype), buffer.scope * (function == "allocate")) if word]
        self.statements.assign(self.expressions.name(buffer.name), syntax.call(function, shape, *words))

    def block(self, block: ir.Block) -> None:
        for stmt in without_zero_fills(block, [stmt.buffer for stmt in block if isinstance(stmt, ir.Allocate)]):
            self._statement(stmt)

    def _statement(self, stmt: ir.Stmt) -> None:
        expressions, statements = self.expressions, self.statements
        match stmt:
            case ir.Allocate(buffer):
                if buffer.shape:
                    self.declare(buffer, "allocate")
                else:
                    statements.assign(expressions.name(buffer.name), expressions.typed(build.const(0, buffer.dtype)))
            case ir.Store(buffer, indices, value):
                spelled = (expressions.typed if ir.in_register(self._program, buffer) else expressions.value)(value)
                statements.add(ast.Assign([expressions.cell(buffer, indices)], spelled, lineno=0))
            case ir.Update(buffer, indices, value, op):
                self._statement(ir.Store(buffer, indices, build.op(op, ir.Load(buffer, indices), value)))
            case ir.For(var, _, _, body):
                with statements.loop(expressions.name(var.name), self._range(stmt)):
                    self.block(body)
            case ir.While(condition, body):
                with statements.repeating():
                    leave = ir.If(build.op("invert", condition), (ir.Break(),))
                    self.block(body if condition == build.TRUE else (leave, *body))
            case ir.If(condition, then, otherwise):
                with statements.when(expressions.value(condition)) as other_arm:
                    self.block(then)
                with statements.into(other_arm):
                    self.block(otherwise)
            case ir.Assert(condition, fault):
                statements.add(ast.Assert(expressions.value(condition), ast.Constant(fault.message.format(0, 0))))
            case ir.Break() | ir.Continue():
                statements.add(ast.Break() if isinstance(stmt, ir.Break) else ast.Continue())
            case _:
                raise unprintable("an external call", stmt)

    def _range(self, loop: ir.For) -> ast.expr:
        bounds = [self.expressions.value(bound) for bound in (loop.start, loop.stop)][loop.start == build.ZERO :]
        if loop.thread and len(bounds) == 1:
            return syntax.call("bind", ast.Constant(loop.thread), *bounds)
        return syntax.call(loop.hint if loop.hint in _HINTS else "range", *bounds)
