"""Runs the IR as written, one iteration at a time: the oracle for every pass, rewrite and back end.

It trusts nothing that compiled code relies on: an unchecked index that is out of range, a read of a cell that was
never written, and an output cell that is left unwritten are all reported as bugs.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hybrid.errors import InternalError, Span, describe
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import Number
from hybrid.ir.operators import OPERATORS
from hybrid.ir.printer import show
from hybrid.ir.traversal import Access


def fault_error(fault: ir.Fault, span: Span | None, value: int = 0, bound: int = 0) -> Exception:
    return fault.error(describe(fault.message.format(value, bound), span, fault.remedy))


def evaluate(expr: ir.Expr, values: Mapping[str, Number]) -> Any:
    """The value of an expression that reads no buffer, such as an extent."""
    return expr.value if isinstance(expr, ir.Const) else _Interpreter(values).value(expr).item()


def interpret(
    program: ir.Program, inputs: Sequence[NDArray[Any]], values: Mapping[str, Number] | None = None
) -> list[NDArray[Any]]:
    """Run on `inputs`, with `values` for the scalars and sizes, and give the outputs."""
    state = _Interpreter(values or {})
    for buffer, array in zip(program.inputs, inputs, strict=True):
        state.arrays[buffer.name], state.defined[buffer.name] = array, np.ones(array.shape, bool)
    state.run((*map(ir.Allocate, program.outputs), *program.body))
    for buffer in program.outputs:
        if not state.defined[buffer.name].all():
            raise InternalError(f"part of the output {buffer.name} was never written")
    return [state.arrays[buffer.name] for buffer in program.outputs]


class _Interpreter:
    def __init__(self, values: Mapping[str, Number]) -> None:
        self.values = dict(values)
        self.arrays: dict[str, NDArray[Any]] = {}
        self.defined: dict[str, NDArray[np.bool_]] = {}

    def run(self, block: ir.Block) -> ir.Break | ir.Continue | None:
        """Gives the jump that left the block, if one did."""
        for stmt in block:
            match stmt:
                case ir.Allocate(buffer):
                    shape = [int(self.value(extent)) for extent in buffer.shape]
                    self.arrays[buffer.name] = np.zeros(shape, buffer.dtype.numpy)
                    self.defined[buffer.name] = np.zeros(shape, bool)
                case ir.Store(buffer, _, value) | ir.Update(buffer, _, value):
                    result, cell = self.value(value), self._cell(stmt)
                    if isinstance(stmt, ir.Update):
                        result = OPERATORS[stmt.op].evaluate(self._read(stmt, cell), result)
                    self.arrays[buffer.name][cell], self.defined[buffer.name][cell] = result, True
                case ir.For(var, start, stop, body):
                    for counter in range(self.value(start), self.value(stop)):
                        self.values[var.name] = counter
                        if isinstance(self.run(body), ir.Break):
                            break
                case ir.While(condition, body):
                    while self.value(condition) and not isinstance(self.run(body), ir.Break):
                        pass
                case ir.If(condition, then, otherwise):
                    if jump := self.run(then if self.value(condition) else otherwise):
                        return jump
                case ir.Assert(condition, fault):
                    if not self.value(condition):
                        raise fault_error(fault, stmt.span)
                case ir.Break() | ir.Continue():
                    return stmt
        return None

    def value(self, expr: ir.Expr) -> Any:
        match expr:
            case ir.Const(value, dtype):
                return dtype.numpy.type(value)
            case ir.Var(name, dtype):
                return dtype.numpy.type(self.values[name])
            case ir.Load():
                return self._read(expr, self._cell(expr))
            case ir.Op(name, args):
                return OPERATORS[name].evaluate(*map(self.value, args))
            case ir.Cast(value, dtype):
                return dtype.convert(self.value(value))
            case ir.Select(condition, then, otherwise):
                return self.value(then if self.value(condition) else otherwise)
            case ir.Check(value, bounds, fault):
                checked, limits = self.value(value), [int(self.value(bound)) for bound in bounds]
                if not (limits[0] <= checked < limits[1] if limits else checked):
                    raise fault_error(fault, expr.span, int(checked), *limits[1:])
                return checked

    def _cell(self, access: Access) -> tuple[int, ...]:
        cell = tuple(int(self.value(index)) for index in access.indices)
        if not all(0 <= at < extent for at, extent in zip(cell, self.arrays[access.buffer.name].shape, strict=True)):
            raise InternalError(f"the unchecked index {cell} is out of range in `{show(access)}`", access.span)
        return cell

    def _read(self, access: Access, cell: tuple[int, ...]) -> Any:
        if not self.defined[access.buffer.name][cell]:
            raise InternalError(f"`{show(access)}` reads the unwritten cell {cell}", access.span)
        return self.arrays[access.buffer.name][cell]
