"""One of the CPU's functions under construction."""

import ast
import keyword
import math

from hybrid.codegen import syntax
from hybrid.codegen.cpu import abi
from hybrid.codegen.cpu.sharing import with_shared_arithmetic
from hybrid.codegen.function import Function, Writer, short_name
from hybrid.codegen.syntax import Operand
from hybrid.errors import Span
from hybrid.ir.dtypes import BOOL, FLOAT64, INT64, DType
from hybrid.ir.nodes import Const, Fault


class FunctionBuilder(Writer):
    def __init__(self, name: str, faults: list[tuple[Fault, Span | None]]) -> None:
        super().__init__(name, faults, abi.PARAMETERS)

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
        return self.call("load", (1,), self.word("frame", slot, dtype), 0, name="load")

    def write(self, pointer: ast.expr, value: Operand) -> None:
        self.add(self.call("store", (), pointer, 0, value))

    def fail(self, fault: Fault, span: Span | None, *numbers: ast.expr) -> None:
        for slot, number in enumerate(numbers):
            self.write(self.word("report", slot), self.convert(number, INT64))
        self.add(ast.Return(syntax.node(self.fault_code(fault, span))))
