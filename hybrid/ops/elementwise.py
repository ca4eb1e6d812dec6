"""The one kernel behind every element-wise operator, and the rules for its result's dtype."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache
from types import FunctionType
from typing import Any

import numpy as np

from hybrid.array.tensor import Tensor
from hybrid.dispatch.kernel import Kernel, LibraryKernel
from hybrid.errors import ShapeError, describe
from hybrid.frontends.script.intrinsics import OPERATOR_OF, const_range, grid, output_tensor
from hybrid.frontends.script.promotion import ScalarType, common_type, float_type
from hybrid.ir.dtypes import BOOL, FLOAT64, DType
from hybrid.ops.loops import Index, Row, broadcast_index, broadcast_shape
from hybrid.ops.operands import Shape, arrays, broadcast, dtype_of

# Gives the result's dtype from the operands' types, or else what the operands should have been.
Rule = Callable[..., DType | str]
# An operand's dtype and shape. A number has no shape, and a Python number has its class for a dtype.
_Kind = tuple[Any, Shape | None]


def promoted(*types: ScalarType) -> DType:
    return common_type(*types).dtype


def numeric(*types: ScalarType) -> DType | str:
    return "numbers" if promoted(*types) is BOOL else promoted(*types)


def integral(*types: ScalarType) -> DType | str:
    return "integers or bools" if promoted(*types).is_float else promoted(*types)


def real(*types: ScalarType) -> DType:
    return float_type(common_type(*types)).dtype


def quotient(*types: ScalarType) -> DType:
    return promoted(*types) if promoted(*types).is_float else FLOAT64


def boolean(*types: ScalarType) -> DType:
    return BOOL


def chosen(condition: ScalarType, *types: ScalarType) -> DType | str:
    return promoted(*types) if condition.dtype is BOOL else "a condition of bools"


@dataclass(frozen=True, eq=False)
class Elementwise(Row):
    """An operator that applies `formula`, a function of numbers in the kernel language, to operands that broadcast."""

    arity: int
    formula: Callable[..., Any]
    rule: Rule = promoted

    def __call__(self, *values: Any) -> Any:
        if len(values) != self.arity:
            problem = f"{self.name} takes {self.arity} input{'s' * (self.arity != 1)}, not {len(values)}"
            raise ShapeError(problem, remedy="Pass each tensor or number as an argument of its own.")
        operands = arrays(values, keep_numbers=True)
        kinds = tuple(map(_kind, operands))
        if all(shape is None for _, shape in kinds):
            return self(*map(Tensor, operands))
        kernel, adopted = _plan(self, kinds)
        if adopted and adopted.is_integer:
            _require_fit(self.name, adopted, operands)
        elif adopted:
            operands = [adopted.convert(each) if type(each) in (int, float) else each for each in operands]
        return kernel(operands)


def _require_fit(name: str, dtype: DType, operands: list[Any]) -> None:
    for each in operands:
        if isinstance(each, int) and not dtype.holds(each):
            problem = f"{name} is given the Python int {each}, which does not fit in {dtype}"
            raise OverflowError(describe(problem, None, "Convert the tensor to a wider dtype with `astype`."))


def _kind(operand: Any) -> _Kind:
    if isinstance(operand, Tensor | np.ndarray):
        return float if isinstance(operand, Tensor) and operand.is_weak else operand.dtype, operand.shape
    return operand.dtype if isinstance(operand, np.generic) else type(operand), None


@lru_cache(maxsize=4096)
def _plan(operator: Elementwise, kinds: tuple[_Kind, ...]) -> tuple[Kernel, DType | None]:
    """The kernel, and the dtype that Python numbers must fit or be rounded to, if any."""
    name = operator.name
    broadcast(name, [shape for _, shape in kinds if shape is not None])
    types = [_scalar_type(name, dtype) for dtype, _ in kinds]
    result = operator.rule(*types)
    if isinstance(result, str):
        problem = f"{name} needs {result}, not {' and '.join(str(each.dtype) for each in types)}"
        raise ShapeError(problem, remedy="Convert the inputs with `astype`.")
    # A kernel widens 16-bit floats, after which a float16 0.1 would not equal 0.1.
    adopted = promoted(*types) if result is BOOL and promoted(*types).is_half else None
    if result.is_integer and any(dtype is int for dtype, _ in kinds):
        adopted = result
    return _kernel(operator, result.value, tuple(shape is None for _, shape in kinds)), adopted


def _scalar_type(name: str, dtype: Any) -> ScalarType:
    if isinstance(dtype, type):
        return ScalarType(DType.of(next(kind for kind in (bool, int, float) if issubclass(dtype, kind))), weak=True)
    return ScalarType(dtype_of(name, dtype))


@cache
def _kernel(operator: Elementwise, dtype: str, is_number: tuple[bool, ...]) -> Kernel:
    formula = operator.formula
    if isinstance(formula, FunctionType) and formula not in OPERATOR_OF:
        formula = Kernel(formula)

    def elementwise(x: Any) -> Any:
        shape: Index = ()
        for k in const_range(len(x)):
            if not is_number[k]:
                shape = broadcast_shape(shape, x[k].shape)
        y = output_tensor(shape, dtype)
        for at in grid(shape):
            values: Index = ()
            for k in const_range(len(x)):
                values += (x[k] if is_number[k] else x[k][broadcast_index(x[k].shape, at)],)
            y[at] = formula(*values)
        return y

    return LibraryKernel(operator.name, elementwise)
