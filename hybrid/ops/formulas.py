"""The element-wise operators. A new one is one row."""

import math
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np

from hybrid.array.tensor import Tensor
from hybrid.dispatch.kernel import kernel
from hybrid.errors import ShapeError
from hybrid.frontends.script.intrinsics import MATH
from hybrid.ir.dtypes import DType
from hybrid.ops.elementwise import Elementwise, boolean, chosen, integral, numeric, promoted, quotient, real
from hybrid.ops.operands import array, dtype_of

_sigmoid, _erf = MATH["sigmoid"], MATH["erf"]  # unlike those of `math`, these keep their operand's dtype
_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)  # 1 + tanh(u) is 2 * sigmoid(2 * u), which does not cancel
_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772
_CHEAP_EXPONENTS = (1, 2, 3, 4, 0.5, -0.5, -1)  # those that the compiler turns into products and roots


@kernel
def _softplus(x: Any) -> Any:
    """One test picks both terms. `max` and `abs` each have a kink at 0, and together would give the slope 0 there."""
    value = x * 1.0
    return (value if value > 0 else 0.0) + np.log1p(np.exp(-value if value > 0 else value))


@kernel
def _elu(x: Any, alpha: Any) -> Any:
    """As in PyTorch, it has the left side's slope at 0, and no curvature."""
    value = x * 1.0
    return alpha * np.expm1(value) if value < 0 else value * (1.0 if value > 0 else alpha)


@kernel
def _hardsigmoid(x: Any) -> Any:
    return min(max(x + 3.0, 0), 6) / 6


@kernel
def _gelu_gate(x: Any) -> Any:
    """The argument of the sigmoid, and `x` times its slope. The sigmoid is flat long before the cube overflows."""
    near = min(max(x * 1.0, -30), 30)
    square = 0.044715 * near * near
    return _GELU_SLOPE * near * (1 + square), _GELU_SLOPE * near * (1 + 3 * square)


@kernel
def _truncated_mod(x: Any, y: Any) -> Any:
    """`%` agrees where the signs do. Only a positive operand is negated, so nothing overflows."""
    return x % -y if x < 0 < y else -(-x % y) if y < 0 < x else x % y


@kernel
def _gated_slope(gate: Any, growth: Any) -> Any:
    """The derivative of `x * sigmoid(gate)`, where `growth` is `x` times the gate's slope."""
    return _sigmoid(gate) * (1 + growth * _sigmoid(-gate))


# MindSpore's class, the function, the number of inputs, the formula, and the rule for the result's dtype.
_ROWS: list[tuple[Any, ...]] = [
    ("Add", "add", 2, lambda x, y: x + y, promoted),
    ("Sub", "sub", 2, lambda x, y: x - y, numeric),
    ("Mul", "mul", 2, lambda x, y: x * y, promoted),
    ("RealDiv", "div", 2, lambda x, y: x / y, quotient),
    ("DivNoNan", "div_no_nan", 2, lambda x, y: x / y if y != 0 else 0.0, quotient),
    ("FloorDiv", "floor_div", 2, lambda x, y: x // y, numeric),
    ("FloorMod", "floor_mod", 2, lambda x, y: x % y, numeric),
    ("Mod", "fmod", 2, _truncated_mod, numeric),
    ("Maximum", "maximum", 2, np.maximum, promoted),
    ("Minimum", "minimum", 2, np.minimum, promoted),
    ("SquaredDifference", "squared_difference", 2, lambda x, y: (x - y) ** 2, numeric),
    ("Neg", "neg", 1, lambda x: -x, numeric),
    ("Abs", "abs", 1, np.abs, promoted),
    ("Sign", "sign", 1, np.sign, numeric),
    ("Square", "square", 1, np.square, numeric),
    ("Reciprocal", "reciprocal", 1, lambda x: 1 / x, quotient),
    ("Identity", "identity", 1, lambda x: x, promoted),
    ("ZerosLike", "zeros_like", 1, lambda x: 0, promoted),
    ("OnesLike", "ones_like", 1, lambda x: 1, promoted),
    *((name.title(), name, 1, MATH[name], numeric) for name in ("floor", "ceil", "trunc", "round")),
    *((name.title(), name, 1, MATH[name], real) for name in ("sqrt", "rsqrt", "exp", "expm1", "log", "erf", "sigmoid")),
    *((name.title(), name, 1, MATH[name], real) for name in ("sin", "cos", "tan", "asin", "atan")),
    *((name.title(), name, 1, MATH[name], real) for name in ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh")),
    ("ACos", "acos", 1, np.acos, real),
    ("Atan2", "atan2", 2, np.atan2, real),
    ("Log1p", "log1p", 1, np.log1p, real),
    ("Erfc", "erfc", 1, MATH["erfc"], real),
    ("IsNan", "isnan", 1, np.isnan, boolean),
    ("IsInf", "isinf", 1, np.isinf, boolean),
    ("IsFinite", "isfinite", 1, np.isfinite, boolean),
    ("Equal", "equal", 2, lambda x, y: x == y, boolean),
    ("NotEqual", "not_equal", 2, lambda x, y: x != y, boolean),
    ("Less", "less", 2, lambda x, y: x < y, boolean),
    ("LessEqual", "less_equal", 2, lambda x, y: x <= y, boolean),
    ("Greater", "greater", 2, lambda x, y: x > y, boolean),
    ("GreaterEqual", "greater_equal", 2, lambda x, y: x >= y, boolean),
    ("LogicalAnd", "logical_and", 2, lambda x, y: bool(x) & bool(y), boolean),
    ("LogicalOr", "logical_or", 2, lambda x, y: bool(x) | bool(y), boolean),
    ("LogicalXor", "logical_xor", 2, lambda x, y: bool(x) ^ bool(y), boolean),
    ("LogicalNot", "logical_not", 1, lambda x: not x, boolean),
    ("BitwiseAnd", "bitwise_and", 2, lambda x, y: x & y, integral),
    ("BitwiseOr", "bitwise_or", 2, lambda x, y: x | y, integral),
    ("BitwiseXor", "bitwise_xor", 2, lambda x, y: x ^ y, integral),
    ("Invert", "invert", 1, lambda x: ~x, integral),
    ("Select", "select", 3, lambda condition, x, y: x if condition else y, chosen),
    ("ReLU", "relu", 1, lambda x: max(x, 0), numeric),
    ("ReLU6", "relu6", 1, lambda x: min(max(x, 0), 6), numeric),
    ("SiLU", "silu", 1, lambda x: x * _sigmoid(x * 1.0), real),
    ("FastGeLU", "fast_gelu", 1, lambda x: x * _sigmoid(1.702 * x), real),
    ("Softplus", "softplus", 1, _softplus, real),
    ("Softsign", "softsign", 1, lambda x: x / (1 + abs(x * 1.0)), real),
    ("Mish", "mish", 1, lambda x: x * np.tanh(_softplus(x)), real),
    ("SeLU", "selu", 1, lambda x: _SELU_SCALE * _elu(x, _SELU_ALPHA), real),
    ("HSigmoid", "hardsigmoid", 1, _hardsigmoid, real),
    ("HSwish", "hardswish", 1, lambda x: x * _hardsigmoid(x), real),
    # Each takes the forward operator's result and that result's gradient, in MindSpore's order.
    ("SqrtGrad", "sqrt_grad", 2, lambda y, dy: 0.5 * dy / y, quotient),
    ("RsqrtGrad", "rsqrt_grad", 2, lambda y, dy: -0.5 * dy * y * y * y, quotient),
    ("ReciprocalGrad", "reciprocal_grad", 2, lambda y, dy: -dy * y * y, numeric),
    ("TanhGrad", "tanh_grad", 2, lambda y, dy: dy * (1 - y * y), numeric),
    ("SigmoidGrad", "sigmoid_grad", 2, lambda y, dy: dy * y * (1 - y), numeric),
    ("ReluGrad", "relu_grad", 2, lambda dy, y: dy if y > 0 else 0, numeric),
    # These take the forward operator's input.
    ("AbsGrad", "abs_grad", 2, lambda x, dy: np.sign(x) * dy, numeric),
    ("GeLUGrad", "gelu_grad", 3, lambda dy, x, y: dy * _gated_slope(*_gelu_gate(x)), real),
    ("FastGeLUGrad", "fast_gelu_grad", 2, lambda dy, x: dy * _gated_slope(1.702 * x, 1.702 * x), real),
]
BY_CLASS = {row[0]: Elementwise(*row[1:]) for row in _ROWS}

_POWER = Elementwise("pow", 2, lambda x, y: x**y, numeric)
# At a bound the gradient goes to `x`, as in PyTorch. `min` and `max` would give it to a constant.
_CLIP = Elementwise("clip", 3, lambda x, low, high: x if (low <= x) & (x <= high) else min(max(x, low), high))
_CLIP_BELOW = Elementwise("clip", 2, lambda x, low: x if low <= x else max(x, low))
_CLIP_ABOVE = Elementwise("clip", 2, lambda x, high: x if x <= high else min(x, high))
_ELU = Elementwise("elu", 2, _elu, real)
_LEAKY_RELU = Elementwise("leaky_relu", 2, lambda x, alpha: x if x > 0 else alpha * x, real)
_GELUS = {
    "none": Elementwise("gelu", 1, lambda x: 0.5 * x * (1 + _erf(x * 0.5**0.5)), real),
    "tanh": Elementwise("gelu", 1, lambda x: x * _sigmoid(_gelu_gate(x)[0]), real),
}


@lru_cache(typed=True)
def _power_of(exponent: float) -> Elementwise:
    """The exponent is compiled in, and is still an operand for the sake of its type."""
    return Elementwise("pow", 2, lambda x, _: x**exponent, numeric)


def pow(x: Any, exponent: Any) -> Any:
    is_cheap = type(exponent) in (int, float) and exponent in _CHEAP_EXPONENTS
    return (_power_of(exponent) if is_cheap else _POWER)(x, exponent)


@cache
def _cast_to(dtype: DType) -> Elementwise:
    convert = dtype.numpy.type  # which wraps as `astype` does, where a store would raise
    return Elementwise("cast", 1, (lambda x: convert(x)) if dtype.is_signed else lambda x: x, lambda _: dtype)


def cast(x: Any, dtype: Any) -> Any:
    target = dtype_of("cast", dtype)
    # Python's numbers must not pass through float32 or int64 on their way.
    return _cast_to(target)(Tensor(x, target) if type(x) in (int, float, list, tuple) else x)


@cache
def _sum_of(count: int) -> Elementwise:
    return Elementwise("addn", count, lambda first, *others: sum(others, first))


def addn(tensors: Sequence[Any]) -> Any:
    if not isinstance(tensors, tuple | list) or not tensors:
        raise ShapeError("addn needs a tuple or list of one or more tensors", remedy="Call it as addn([x, y]).")
    return _sum_of(len(tensors))(*tensors)


def clip(x: Any, min: Any = None, max: Any = None) -> Any:
    if min is None and max is None:
        raise ShapeError("clip is given no bound", remedy="Give `min`, `max` or both.")
    if isinstance(x, Tensor | np.ndarray) and (dtype := dtype_of("clip", x.dtype)).is_integer:
        lowest, highest = dtype.limits  # as in NumPy, a bound that no value can reach need not fit
        min = lowest if type(min) is int and min < lowest else min
        max = highest if type(max) is int and max > highest else max
    if min is None:
        return _CLIP_ABOVE(x, max)
    return _CLIP_BELOW(x, min) if max is None else _CLIP(x, min, max)


def elu(x: Any, alpha: float = 1.0) -> Any:
    return _ELU(array(x), alpha)


def leaky_relu(x: Any, alpha: float = 0.2) -> Any:
    return _LEAKY_RELU(array(x), alpha)


def gelu(x: Any, approximate: str = "none") -> Any:
    if approximate not in _GELUS:
        raise ShapeError(f"gelu has no approximation {approximate!r}", remedy='Use "none" or "tanh".')
    return _GELUS[approximate](x)
