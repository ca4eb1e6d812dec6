"""Operators on Python and NumPy scalars, for `k.interpret`.

NumPy does the work. This module steps in only where the language differs from it: nothing raises for floats,
a zero divisor does for integers, Python integers wrap at 64 bits, casts saturate, and min and max keep NaN.
"""

import operator
from collections.abc import Callable
from functools import cache, reduce
from typing import Any

import numpy as np

from hybrid.frontends.script.promotion import Scalar, common_type, float_type, join
from hybrid.ir.dtypes import FLOAT32, FLOAT64, INT64, DType
from hybrid.ir.operators import OPERATORS, Rule

_NUMBERS = (bool, int, float, np.generic)
_ON_OTHERS: dict[str, Callable[..., Any]] = {"min": min, "max": max, "pow": pow}
_WRAPS_OPERANDS = ("add", "sub", "mul", "and", "or", "xor")


def convert(value: Any, dtype: DType, weak: bool = False) -> Any:
    if isinstance(value, tuple | list) and not weak:
        return np.array([convert(item, dtype) for item in value], dtype.numpy)
    if isinstance(value, np.ndarray) and value.ndim:
        return np.array([dtype.convert(item) for item in value.flat], dtype.numpy).reshape(value.shape)
    result = dtype.convert(
        float(value) if isinstance(value, str) else value[()] if isinstance(value, np.ndarray) else value
    )
    return result.item() if weak else result


def operate(name: str, *args: Any) -> Any:
    if not all(isinstance(arg, _NUMBERS) for arg in args):
        if all(isinstance(arg, (*_NUMBERS, np.ndarray)) for arg in args):
            return _each_element(name, args)
        return _ON_OTHERS.get(name, OPERATORS[name].function)(*args)  # tuples, strings and dtypes
    if not any(isinstance(arg, np.generic) for arg in args):
        return _on_weak(name, args)
    with np.errstate(all="ignore"):
        return _on_strong(name, args)


@cache
def math_function(name: str, spelling: str) -> Callable[..., Any]:
    def function(*args: Any) -> Any:
        if name not in ("min", "max"):
            return operate(name, *args)
        if not (items := list(args[0] if len(args) == 1 else args)):
            raise ValueError(f"{spelling} of an empty sequence")
        return reduce(lambda a, b: operate(name, a, b), items)

    function.__name__ = function.__qualname__ = spelling
    return function


def _each_element(name: str, args: tuple[Any, ...]) -> Any:
    shape = np.broadcast_shapes(*map(np.shape, args))
    arrays = [np.broadcast_to(arg, shape) if isinstance(arg, np.ndarray) else None for arg in args]
    items = [
        operate(name, *(arg if array is None else array[at] for arg, array in zip(args, arrays, strict=True)))
        for at in np.ndindex(shape)
    ]
    if not items:
        sample = operate(name, *(arg.dtype.type(1) if isinstance(arg, np.ndarray) else arg for arg in args))
        return np.empty(shape, sample.dtype)
    return np.array(items).reshape(shape)[()]


def _on_weak(name: str, args: tuple[Any, ...]) -> Any:
    row = OPERATORS[name]
    floats = any(isinstance(arg, float) for arg in args)
    if row.rule is Rule.COMPARE and not floats:
        return row.function(*args)
    if all(isinstance(arg, bool) for arg in args) and name in ("and", "or", "xor", "min", "max"):
        return bool(row.function(*args))
    floats = floats or row.rule in (Rule.FLOAT, Rule.CLASSIFY) or (name == "pow" and args[1] < 0)
    return operate(name, *((FLOAT64 if floats else INT64).convert(arg) for arg in args)).item()


def _on_strong(name: str, args: tuple[Any, ...]) -> Any:
    row = OPERATORS[name]
    types = [Scalar.of(arg).type for arg in args]
    dtype = (join if name in ("min", "max") else common_type)(*types).dtype
    if row.rule is Rule.COMPARE and not any(each.dtype.is_float for each in types):
        return np.bool_(row.function(*map(int, args)))
    if row.rule in (Rule.FLOAT, Rule.CLASSIFY) and not dtype.is_float:
        dtype = FLOAT64 if name == "div" else float_type(common_type(*types)).dtype
    if dtype.is_half:
        result = row.function(*(FLOAT32.convert(dtype.convert(arg)) for arg in args))
        return result if isinstance(result, np.bool_) else dtype.convert(result)
    if dtype.is_float:
        return row.function(*map(dtype.convert, args))
    if name in ("floordiv", "mod") and not args[1]:
        raise ZeroDivisionError("integer division or modulo by zero")
    if name == "pow" and args[1] < 0:
        raise ValueError("an integer is raised to a negative power")
    if dtype is DType.BOOL:
        logical = name in (*_WRAPS_OPERANDS, "neg", "sign", "min", "max", "invert", "abs")
        return (operator.call if logical else _as_int8)(row.function, *map(np.bool_, args))
    fits = name in _WRAPS_OPERANDS or dtype is DType.UINT64 or all(dtype.holds(arg) for arg in args)
    return dtype.convert(row.function(*map((dtype if fits else INT64).convert, args)))


def _as_int8(function: Callable[..., Any], *args: Any) -> Any:
    return function(*map(np.int8, args))
