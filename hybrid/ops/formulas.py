"""The element-wise operators. A new one is one row."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from hybrid.array.functions import Function, apply, as_array, dtype_of, kernel_for, launch
from hybrid.array.tensor import Tensor
from hybrid.errors import ShapeError
from hybrid.frontends.arrays.primitives import astype, elementwise
from hybrid.frontends.script.intrinsics import MATH
from hybrid.ops.operands import Row, array, arrays

_READY = (Tensor, float, int)
_sigmoid, _erf = MATH["sigmoid"], MATH["erf"]  # unlike those of `math`, these keep their operand's dtype
_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)  # 1 + tanh(u) is 2 * sigmoid(2 * u), which does not cancel
_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772
# These have NumPy's names, or the language's.
_MATH = """Abs Sign Floor Ceil Trunc Round Sqrt Rsqrt Exp Expm1 Log Log1p Erf Erfc Sigmoid IsNan IsInf IsFinite
Sin Cos Tan Asin ACos Atan Sinh Cosh Tanh Asinh Acosh Atanh"""
_UNARY = "square invert logical_not zeros_like ones_like"
_BINARY = """maximum minimum atan2 equal not_equal less less_equal greater greater_equal
logical_and logical_or logical_xor bitwise_and bitwise_or bitwise_xor"""


@dataclass(frozen=True, eq=False)
class Elementwise(Row):
    arity: int
    definition: Function

    def __call__(self, *values: Any) -> Any:
        if len(values) != self.arity:
            problem = f"{self.name} takes {self.arity} input{'s' * (self.arity != 1)}, not {len(values)}"
            raise ShapeError(problem, remedy="Pass each tensor or number as an argument of its own.")
        is_ready = self.arity < 3 and isinstance(values[0], Tensor) and isinstance(values[-1], _READY)
        kernel = kernel_for(self.name, self.definition, self.arity, as_array)
        return kernel(*(values if is_ready else arrays(values, keep_numbers=True)))


def _applied(rule: Any, formula: Any, *operands: Any) -> Any:
    """Applies a function of numbers to each element. `rule` gives the result's dtype from the operands' promotion."""
    return astype(elementwise(formula, *operands), rule(np.result_type(*operands)))


# Each makes an operator of a formula. Its dtype is that of a sum, of a math function, or of a division.
_promoted = partial(partial, _applied, lambda dtype: dtype)
_real = partial(partial, _applied, lambda dtype: np.result_type(dtype, "float16") if dtype.kind != "V" else dtype)
_quotient = partial(partial, _applied, lambda dtype: "float64" if dtype.kind in ("b", "i", "u") else dtype)


def _softplus(x: Any) -> Any:
    """One test picks both terms. `max` and `abs` each have a kink at 0, and together would give the slope 0 there."""
    value = x * 1.0
    return (value if value > 0 else 0.0) + np.log1p(np.exp(-value if value > 0 else value))


def _elu(x: Any, alpha: Any) -> Any:
    """As in PyTorch, it has the left side's slope at 0, and no curvature."""
    value = x * 1.0
    return alpha * np.expm1(value) if value < 0 else value * (1.0 if value > 0 else alpha)


def _hardsigmoid(x: Any) -> Any:
    return min(max(x + 3.0, 0), 6) / 6


def _gelu_gate(x: Any) -> Any:
    """The argument of the sigmoid, and `x` times its slope. The sigmoid is flat long before the cube overflows."""
    near = min(max(x * 1.0, -30), 30)
    square = 0.044715 * near * near
    return _GELU_SLOPE * near * (1 + square), _GELU_SLOPE * near * (1 + 3 * square)


def _gated_slope(gate: Any, growth: Any) -> Any:
    """The derivative of `x * sigmoid(gate)`, where `growth` is `x` times the gate's slope."""
    return _sigmoid(gate) * (1 + growth * _sigmoid(-gate))


# MindSpore's class, the function's name, the number of inputs, and NumPy's function or a formula.
_ROWS: list[tuple[str, str, int, Function]] = [
    ("Add", "add", 2, np.add),
    ("Sub", "sub", 2, np.subtract),
    ("Mul", "mul", 2, np.multiply),
    ("RealDiv", "div", 2, np.divide),
    ("FloorDiv", "floor_div", 2, np.floor_divide),
    ("FloorMod", "floor_mod", 2, np.remainder),
    ("Mod", "fmod", 2, np.fmod),
    ("Neg", "neg", 1, np.negative),
    ("Identity", "identity", 1, np.copy),
    ("Select", "select", 3, np.where),
    *((name, name.lower(), 1, MATH[name.lower()]) for name in _MATH.split()),
    *((name.title().replace("_", ""), name, 1, getattr(np, name)) for name in _UNARY.split()),
    *((name.title().replace("_", ""), name, 2, getattr(np, name)) for name in _BINARY.split()),
    ("DivNoNan", "div_no_nan", 2, _quotient(lambda x, y: x / y if y != 0 else 0.0)),
    ("SquaredDifference", "squared_difference", 2, _promoted(lambda x, y: (x - y) ** 2)),
    ("Reciprocal", "reciprocal", 1, _quotient(lambda x: 1 / x)),
    ("ReLU", "relu", 1, _promoted(lambda x: max(x, 0))),
    ("ReLU6", "relu6", 1, _promoted(lambda x: min(max(x, 0), 6))),
    ("SiLU", "silu", 1, _real(lambda x: x * _sigmoid(x * 1.0))),
    ("FastGeLU", "fast_gelu", 1, _real(lambda x: x * _sigmoid(1.702 * x))),
    ("Softplus", "softplus", 1, _real(_softplus)),
    ("Softsign", "softsign", 1, _real(lambda x: x / (1 + abs(x * 1.0)))),
    ("Mish", "mish", 1, _real(lambda x: x * np.tanh(_softplus(x)))),
    ("SeLU", "selu", 1, _real(lambda x: _SELU_SCALE * _elu(x, _SELU_ALPHA))),
    ("HSigmoid", "hardsigmoid", 1, _real(_hardsigmoid)),
    ("HSwish", "hardswish", 1, _real(lambda x: x * _hardsigmoid(x))),
    # Each takes the forward operator's result and that result's gradient, in MindSpore's order.
    ("SqrtGrad", "sqrt_grad", 2, _quotient(lambda y, dy: 0.5 * dy / y)),
    ("RsqrtGrad", "rsqrt_grad", 2, _quotient(lambda y, dy: -0.5 * dy * y * y * y)),
    ("ReciprocalGrad", "reciprocal_grad", 2, _promoted(lambda y, dy: -dy * y * y)),
    ("TanhGrad", "tanh_grad", 2, _promoted(lambda y, dy: dy * (1 - y * y))),
    ("SigmoidGrad", "sigmoid_grad", 2, _promoted(lambda y, dy: dy * y * (1 - y))),
    ("ReluGrad", "relu_grad", 2, _promoted(lambda dy, y: dy if y > 0 else 0)),
    # These take the forward operator's input.
    ("AbsGrad", "abs_grad", 2, _promoted(lambda x, dy: np.sign(x) * dy)),
    ("GeLUGrad", "gelu_grad", 3, _real(lambda dy, x, y: dy * _gated_slope(*_gelu_gate(x)))),
    ("FastGeLUGrad", "fast_gelu_grad", 2, _real(lambda dy, x: dy * _gated_slope(1.702 * x, 1.702 * x))),
]
BY_CLASS = {row[0]: Elementwise(*row[1:]) for row in _ROWS}

_LEAKY_RELU = Elementwise("leaky_relu", 2, _real(lambda x, alpha: x if x > 0 else alpha * x))
_ELU = Elementwise("elu", 2, _real(_elu))
_GELUS = {
    "none": Elementwise("gelu", 1, _real(lambda x: 0.5 * x * (1 + _erf(x * 0.5**0.5)))),
    "tanh": Elementwise("gelu", 1, _real(lambda x: x * _sigmoid(_gelu_gate(x)[0]))),
}
_SUM = _promoted(lambda first, *others: sum(others, first))


def pow(x: Any, exponent: Any) -> Any:
    return apply(np.power, arrays((x, exponent), keep_numbers=True), as_array)


def cast(x: Any, dtype: Any) -> Any:
    target = dtype_of("cast", dtype)
    # Python's numbers must not pass through float32 or int64 on their way.
    source = Tensor(x, target) if type(x) in (int, float, list, tuple) else array(x)
    return launch("cast", astype, source, dtype=target.value)


def addn(tensors: Sequence[Any]) -> Any:
    if not isinstance(tensors, tuple | list) or not tensors:
        raise ShapeError("addn needs a tuple or list of one or more tensors", remedy="Call it as addn([x, y]).")
    return launch("addn", _SUM, *arrays(tensors, keep_numbers=True))


def clip(x: Any, min: Any = None, max: Any = None) -> Any:
    if min is None and max is None:
        raise ShapeError("clip is given no bound", remedy="Give `min`, `max` or both.")
    x, *bounds = arrays([x, *(bound for bound in (min, max) if bound is not None)], keep_numbers=True)
    return launch("clip", np.clip, x, None if min is None else bounds[0], None if max is None else bounds[-1])


def elu(x: Any, alpha: float = 1.0) -> Any:
    return _ELU(array(x), alpha)


def leaky_relu(x: Any, alpha: float = 0.2) -> Any:
    return _LEAKY_RELU(array(x), alpha)


def gelu(x: Any, approximate: str = "none") -> Any:
    if approximate not in _GELUS:
        raise ShapeError(f"gelu has no approximation {approximate!r}", remedy='Use "none" or "tanh".')
    return _GELUS[approximate](x)
