"""A Tensor's operators and methods that compute, and NumPy's protocols."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from hybrid.array.casting import require_same_kind
from hybrid.runtime.operand import Operand

_Method = Callable[..., Any]
_NEED_NO_VALUES = (np.shape, np.ndim, np.size, np.result_type)


@cache
def _ops() -> Any:
    """The operators are kernels, and kernels take Tensors. So they are found by name, when the first one is used."""
    return import_module("hybrid.ops")


def _method(name: str) -> _Method:
    def method(self: Arithmetic, *args: Any, **kwargs: Any) -> Any:
        return getattr(_ops(), name)(self, *args, **kwargs)

    method.__doc__ = f"`ops.{name}` of this tensor."
    return method


def _binary(name: str, reflected: bool = False) -> _Method:
    def method(self: Arithmetic, other: Any) -> Any:
        if not (isinstance(other, (int, float, np.generic, list, tuple)) or hasattr(other, "__dlpack__")):
            return NotImplemented
        return getattr(_ops(), name)(*((other, self) if reflected else (self, other)))

    return method


def _both_ways(name: str) -> tuple[_Method, _Method]:
    return _binary(name), _binary(name, reflected=True)


def _augmented(symbol: str, name: str) -> _Method:
    """It gives a new tensor, but refuses what NumPy could not store in the old one."""

    def method(self: Arithmetic, other: Any) -> Any:
        if (result := getattr(self, f"__{name}__")(other)) is not NotImplemented:
            require_same_kind(f"`{symbol}=`", result.dtype, self.dtype)
        return result

    return method


class Arithmetic(Operand):
    def __array_function__(self, function: Callable[..., Any], types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """NumPy's functions see an array. Otherwise `np.sum` would call our `sum` with NumPy's keywords."""
        if function in _NEED_NO_VALUES:
            args = [np.broadcast_to(a.dtype.type(0), a.shape) if isinstance(a, Operand) else a for a in args]
        return function(*_as_arrays(args), **{name: _as_arrays(value) for name, value in kwargs.items()})

    def __pos__(self) -> Any:
        return self.copy()

    __hash__ = object.__hash__
    __eq__, __ne__ = _binary("equal"), _binary("not_equal")  # type: ignore[assignment]
    __lt__, __gt__ = _binary("less"), _binary("greater")
    __le__, __ge__ = _binary("less_equal"), _binary("greater_equal")
    __add__, __radd__ = _both_ways("add")
    __sub__, __rsub__ = _both_ways("sub")
    __mul__, __rmul__ = _both_ways("mul")
    __truediv__, __rtruediv__ = _both_ways("div")
    __floordiv__, __rfloordiv__ = _both_ways("floor_div")
    __mod__, __rmod__ = _both_ways("floor_mod")
    __pow__, __rpow__ = _both_ways("pow")
    __matmul__, __rmatmul__ = _both_ways("matmul")
    __and__, __rand__ = _both_ways("bitwise_and")
    __or__, __ror__ = _both_ways("bitwise_or")
    __xor__, __rxor__ = _both_ways("bitwise_xor")
    __iadd__, __isub__, __imul__ = map(_augmented, "+-*", ("add", "sub", "mul"))
    __itruediv__, __ifloordiv__, __imod__ = map(_augmented, ("/", "//", "%"), ("truediv", "floordiv", "mod"))
    __ipow__, __imatmul__ = map(_augmented, ("**", "@"), ("pow", "matmul"))
    __iand__, __ior__, __ixor__ = map(_augmented, "&|^", ("and", "or", "xor"))
    __neg__, __abs__, __invert__ = map(_method, ("neg", "abs", "invert"))

    astype, copy = map(_method, ("cast", "identity"))
    add, sub, mul, div, pow, matmul, clip = map(_method, ("add", "sub", "mul", "div", "pow", "matmul", "clip"))
    abs, square, sqrt, exp, log = map(_method, ("abs", "square", "sqrt", "exp", "log"))
    tanh, sigmoid = map(_method, ("tanh", "sigmoid"))
    sum, mean, prod, any, all = map(_method, ("sum", "mean", "prod", "any", "all"))
    max, min, argmax, argmin = map(_method, ("amax", "amin", "argmax", "argmin"))


def _as_arrays(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(_as_arrays, value))
    return np.asarray(value) if isinstance(value, Operand) else value
