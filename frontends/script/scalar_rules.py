"""Operators on Python and NumPy scalars, for `k.interpret`.

NumPy does the work. This module steps in only where the language differs from it: nothing raises for floats,
a zero divisor does for integers, NumPy's floats saturate when they are cast, and min and max keep NaN.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from hybrid.frontends.arrays.primitives import elementwise
from hybrid.frontends.element_types import ComplexType, ElementType
from hybrid.frontends.script.promotion import Scalar, common_type, float_type
from hybrid.ir.dtypes import FLOAT32, FLOAT64, INT64, DType, promote
from hybrid.ir.operators import OPERATORS, Rule

_NUMBERS = (bool, int, float, complex, np.generic)
_OPERANDS = (*_NUMBERS, np.ndarray, tuple, list)
_ON_OTHERS: dict[str, Callable[..., Any]] = {"min": min, "max": max, "pow": pow}
_ON_BOOLS = (
    "add",
    "sub",
    "mul",
    "and",
    "or",
    "xor",
    "neg",
    "sign",
    "min",
    "max",
    "invert",
    "abs",
    "floor",
    "ceil",
    "trunc",
)
ON_PYTHON_INTS: dict[str, Callable[..., Any]] = {
    **{name: row.function for name, row in OPERATORS.items() if row.rule in (Rule.NUMBER, Rule.BITS)},
    **_ON_OTHERS,
    **dict.fromkeys(("floor", "ceil", "trunc", "round"), lambda x: x),
    "sign": lambda x: (x > 0) - (x < 0),
    "popcount": lambda x: (x % 2**64).bit_count(),
}


def convert(value: Any, dtype: ElementType, weak: bool = False, is_checked: bool = False) -> Any:
    """One of Python's numbers must fit an integer dtype. With `is_checked`, any number must, but not an array."""
    if isinstance(dtype, ComplexType) or _is_complex(value):
        return type(dtype.convert(0).item())(value) if weak else dtype.numpy.type(value)
    if isinstance(value, tuple | list) and not weak:
        return np.array([convert(item, dtype, is_checked=is_checked) for item in value], dtype.numpy)
    if isinstance(value, np.ndarray) and value.ndim:
        return np.array([dtype.convert(item) for item in value.flat], dtype.numpy).reshape(value.shape)
    number = float(value) if isinstance(value, str) else value[()] if isinstance(value, np.ndarray) else value
    if dtype.is_integer and (weak or not isinstance(value, np.ndarray if is_checked else np.ndarray | np.generic)):
        if number != number:
            raise OverflowError(f"NaN does not fit in {dtype}")
        if weak:
            return int(number)
        if not dtype.holds(int(number)):
            raise OverflowError(f"{number} does not fit in {dtype}")
    result = dtype.convert(number)
    return result.item() if weak else result


def _is_complex(value: Any) -> bool:
    return value.dtype.kind == "c" if isinstance(value, np.ndarray | np.generic) else isinstance(value, complex)


def operate(name: str, *args: Any) -> Any:
    if not all(isinstance(arg, _NUMBERS) for arg in args):
        if any(isinstance(arg, np.ndarray) for arg in args) and all(isinstance(arg, _OPERANDS) for arg in args):
            return elementwise(partial(operate, name), *args)
        return _ON_OTHERS.get(name, OPERATORS[name].function)(*args)  # tuples, strings and dtypes
    if any(map(_is_complex, args)):
        return _on_complex(name, args)
    if not any(isinstance(arg, np.generic) for arg in args):
        return _on_weak(name, args)
    with np.errstate(all="ignore"):
        return _on_strong(name, args)


def math_function(name: str, spelling: str) -> Callable[..., Any]:
    def function(*args: Any) -> Any:
        for arg in args:
            if hasattr(arg, "__array_function__") and not isinstance(arg, np.ndarray):  # such as a Tensor
                return arg.__array_function__(function, (type(arg),), args, {})
        return operate(name, *args)

    function.__name__ = function.__qualname__ = spelling
    return function


def ufunc(name: str, *args: Any) -> Any:
    """One of NumPy's functions, which gives NumPy's numbers even for Python's."""
    args = tuple(np.asarray(arg) if isinstance(arg, tuple | list) else arg for arg in args)
    if name == "round" and np.result_type(*args).kind in "biu":  # `np.rint` has no form for integers
        args = (convert(args[0], promote(DType.of(np.result_type(*args)), DType.FLOAT16)),)
    if any(isinstance(arg, np.generic | np.ndarray) for arg in args):
        return operate(name, *args)
    dtypes = (ComplexType.COMPLEX128 if _is_complex(arg) else Scalar.of(arg).dtype for arg in args)
    return operate(name, *map(convert, args, dtypes))


def on_python_floats(name: str, *args: Any) -> Any:
    return operate(name, *(convert(arg, FLOAT64, weak=True) for arg in args))


def extremum(name: str, *args: Any) -> Any:
    """Python's `min` or `max`, except that a NaN always wins."""

    def either(a: Any, b: Any) -> Any:
        if getattr(a, "ndim", 0) or getattr(b, "ndim", 0):
            return operate(name, a, b)
        return b if operate("lt" if name == "min" else "gt", b, a) or b != b else a

    if not (items := list(args[0] if len(args) == 1 else args)):
        raise ValueError(f"{name} of an empty sequence")
    return reduce(either, items)


def rounded(value: Any) -> Any:
    """Python's `round`, which in a kernel also takes a tensor."""
    whole = operate("round", value) if "float" in np.asarray(value).dtype.name else value
    return whole if np.ndim(whole) else convert(whole, INT64, weak=True)


def _on_complex(name: str, args: tuple[Any, ...]) -> Any:
    dtype = np.result_type(*args)
    with np.errstate(all="ignore"):
        result = (getattr(np, name, None) or OPERATORS[name].function)(*map(dtype.type, args))
    return result if any(isinstance(arg, np.generic) for arg in args) else result.item()


def _on_weak(name: str, args: tuple[Any, ...]) -> Any:
    row = OPERATORS[name]
    floats = any(isinstance(arg, float) for arg in args)
    if row.rule is Rule.COMPARE and not floats:
        return row.function(*args)
    if all(isinstance(arg, bool) for arg in args) and name in ("and", "or", "xor", "min", "max"):
        return bool(row.function(*args))
    if floats or row.rule in (Rule.FLOAT, Rule.CLASSIFY) or (name == "pow" and args[1] < 0):
        return operate(name, *map(FLOAT64.convert, args)).item()
    return ON_PYTHON_INTS[name](*map(int, args))


def _on_strong(name: str, args: tuple[Any, ...]) -> Any:
    row = OPERATORS[name]
    types = [Scalar.of(arg).type for arg in args]
    dtype = common_type(*types).dtype
    if row.rule is Rule.COMPARE and not any(each.dtype.is_float for each in types):
        return np.bool_(row.function(*map(int, args)))
    if row.rule in (Rule.FLOAT, Rule.CLASSIFY) and not dtype.is_float:
        dtype = FLOAT64 if name == "div" else float_type(common_type(*types)).dtype
    if dtype.is_half:
        result = row.function(*(FLOAT32.convert(dtype.convert(arg)) for arg in args))
        return result if isinstance(result, np.bool_) else dtype.convert(result)
    if dtype.is_float:
        return row.function(*map(dtype.convert, args))
    if dtype is DType.BOOL and name not in _ON_BOOLS:
        dtype = DType.INT8
    operands = [convert(arg, dtype) for arg in args]
    if name in ("floordiv", "mod") and not args[1]:
        raise ZeroDivisionError("integer division or modulo by zero")
    if name == "pow" and args[1] < 0:
        raise ValueError("an integer is raised to a negative power")
    return dtype.convert(row.function(*operands))
