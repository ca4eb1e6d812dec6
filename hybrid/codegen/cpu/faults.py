"""The tests that end a kernel with a fault. In a vector, the first active lane that fails gives the numbers."""

import ast
from dataclasses import dataclass

from hybrid.analysis.ranges import Ranges
from hybrid.codegen import syntax
from hybrid.codegen.cpu.function import FunctionBuilder
from hybrid.codegen.cpu.lanes import Lanes
from hybrid.ir import build
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import INT64


def is_of_index(check: ir.Check, extent: ir.Expr, ranges: Ranges) -> bool:
    """Whether every value from 0 up to the extent passes, and no larger one."""
    if check.dtype is not INT64 or check.bounds[1:] != (extent,):
        return False
    return ranges.interval(check.bounds[0])[1] <= 0 <= ranges.interval(extent)[0]


@dataclass(frozen=True)
class Faults:
    code: FunctionBuilder
    lanes: Lanes | None

    def check(self, check: ir.Check, value: ast.expr, *bounds: ast.expr) -> None:
        code = self.code
        if bounds and check.dtype.is_float:  # NaN fails too
            failing = code.op(
                "invert", code.op("and", code.op("ge", value, bounds[0]), code.op("lt", value, bounds[1]))
            )
        elif bounds:
            failing = code.op("or", code.op("lt", value, bounds[0]), code.op("ge", value, bounds[1]))
        else:
            failing = code.op("eq", value, code.constant(build.const(0, check.dtype)))
        self.fail_where(failing, check, *([value, bounds[1]] if bounds else []))

    def wrapped_index(self, check: ir.Check, value: ast.expr, low: ast.expr, extent: ast.expr) -> ast.expr:
        """One comparison lets through the usual index, which neither wraps nor faults. All lanes must share it."""
        code, index = self.code, self.code.fresh("index")
        code.assign(index, value)
        with code.when(code.call("outside", (), index, extent)):
            self.check(check, syntax.node(index), low, extent)
            code.assign(index, code.op("add", index, extent))
        return syntax.node(index)

    def fail_where(self, failing: ast.expr, node: ir.Check | ir.Assert, *numbers: ast.expr) -> None:
        code, lanes = self.code, self.lanes
        if lanes and (lanes.may_be_empty or lanes.varying.affects(node)):
            failed = lanes.where(code, failing).mask
            assert failed
            failing = code.call("any", (), failed)
            numbers = tuple(code.call("first_where", (), failed, number) for number in numbers)
        with code.when(failing):
            code.fail(node.fault, node.span, *numbers)
