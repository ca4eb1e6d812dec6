"""The twins of operators and casts, on Python's own numbers. A 16-bit float is held as its bits.

Most are the operator table's evaluators. Those that inner loops are made of have quicker forms.
"""

import math
import operator
import threading
from array import array
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from hybrid.ir.dtypes import BOOL, FLOAT32, FLOAT64, DType, Number
from hybrid.ir.operators import BIT_CASTS, OPERATORS, Rule

Twin = Callable[..., Any]

# Storing a number here rounds it to float32. Whoever uses a twin must hold the lock.
_SINGLE, LOCK = array("f", [0.0]), threading.RLock()


def _single(x: float) -> float:
    _SINGLE[0] = x
    return _SINGLE[0]


def _add(a: float, b: float, element: "array[float]" = _SINGLE) -> float:
    element[0] = a + b
    return element[0]


def _sub(a: float, b: float, element: "array[float]" = _SINGLE) -> float:
    element[0] = a - b
    return element[0]


def _mul(a: float, b: float, element: "array[float]" = _SINGLE) -> float:
    element[0] = a * b
    return element[0]


def _fma(a: float, b: float, c: float, element: "array[float]" = _SINGLE) -> float:
    element[0] = a * b + c
    return element[0]


def _least(a: float, b: float) -> float:
    return a if a < b or a != a or (a == b and math.copysign(1, a) < 0) else b


def _greatest(a: float, b: float) -> float:
    return a if a > b or a != a or (a == b and math.copysign(1, a) > 0) else b


_ON_ANY: dict[str, Twin] = {
    "select": lambda condition, then, otherwise: then if condition else otherwise,
    "min": lambda a, b: a if a < b or a != a else b,
    "max": lambda a, b: a if a > b or a != a else b,
    **{name: OPERATORS[name].function for name in ("lesser", "greater", "and", "or", "xor")},
    **{name: row.function for name, row in OPERATORS.items() if row.rule is Rule.COMPARE},
}
_ON_FLOATS: dict[str, Twin] = {"abs": abs, "neg": operator.neg, "least": _least, "greatest": _greatest}
_QUICK: dict[DType, dict[str, Twin]] = {
    BOOL: {"invert": operator.not_},
    FLOAT32: {**_ON_FLOATS, "add": _add, "sub": _sub, "mul": _mul, "fma": _fma},
    FLOAT64: {
        **_ON_FLOATS,
        **{name: OPERATORS[name].function for name in ("add", "sub", "mul")},
        "fma": lambda a, b, c: a * b + c,  # Python has no fused one, and a kernel is free to round twice
    },
}


@cache
def operation(name: str, dtype: DType) -> Twin:
    if quick := _ON_ANY.get(name) or _QUICK.get(dtype, {}).get(name):
        return quick
    if name in BIT_CASTS and dtype.size == 2:
        return lambda bits: bits
    function, scalar = OPERATORS[name].function, dtype.numpy.type
    if dtype.is_integer and name in ("add", "sub", "mul"):
        lowest, mask = int(dtype.limits[0]), 2 ** (8 * dtype.size) - 1
        return lambda a, b: ((function(a, b) - lowest) & mask) + lowest
    return lambda *args: function(*map(scalar, args)).item()


def held(value: Number, dtype: DType) -> Number:
    """How a kernel holds the result of converting a number."""
    converted = dtype.convert(value)
    number: Number = (converted.view(np.uint16) if dtype.is_half else converted).item()
    return number


@cache
def values_of_bits(half: DType) -> list[float]:
    with np.errstate(all="ignore"):
        values: list[float] = np.arange(2**16, dtype=np.uint16).view(half.numpy).astype(np.float64).tolist()
    return values


@cache
def conversion(source: DType, target: DType) -> Twin:
    if source.is_half:
        table = values_of_bits(source)
        return table.__getitem__ if target in (FLOAT32, FLOAT64) else lambda bits: held(table[bits], target)
    if target is FLOAT32 and (source.is_float or source.size < 8):
        return _single
    return float if target is FLOAT64 else lambda value: held(value, target)
