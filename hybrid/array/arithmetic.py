"""A Tensor's operators and methods that compute, and NumPy's protocols. All of them call the array library."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from operator import is_
from typing import Any

import numpy as np

from hybrid.array import numpy_views
from hybrid.array.functions import (
    MOST_JOINED,
    Function,
    apply,
    call,
    in_place,
    into,
    kernel_for,
    name_of,
    operand,
    runs_of,
)
from hybrid.array.ownership import is_local_accumulator
from hybrid.dispatch.call import INTERCEPTOR
from hybrid.errors import DeviceError
from hybrid.frontends.arrays.catalogue import DEFINITIONS, METHODS
from hybrid.frontends.arrays.primitives import Unsupported
from hybrid.frontends.arrays.reductions import transposed_matmul
from hybrid.frontends.script.intrinsics import MATH, OPERATOR_OF
from hybrid.ir.operators import OPERATORS
from hybrid.runtime.arrays import Operand

_READY = (Operand, float, int, complex)
_NEED_NO_VALUES = (np.shape, np.ndim, np.size, np.result_type)
# Each with the function that joins its results for several runs of arrays.
_JOINS: dict[object, Function] = {np.stack: np.concatenate}
_JOINS |= {join: join for join in (np.concatenate, np.hstack, np.vstack, np.dstack, np.column_stack)}


def _operator(ufunc: Function, is_reflected: bool = False, form: Function | None = None) -> Function:
    name = name_of(ufunc)

    def method(self: Arithmetic, other: Any) -> Any:
        if form and (self.is_scalar or self.is_weak):
            return NotImplemented  # so Python binds the name to a new value, as it does for a number
        if form and INTERCEPTOR.get() and self.has_memory:
            references = sys.getrefcount(self)
            if is_local_accumulator(self, references, sys._getframe(1)):
                self = self.copy()  # which a graph can own, and so need not make again for each call
        if not isinstance(other, _READY):
            if not (isinstance(other, np.generic | list | tuple) or hasattr(other, "__dlpack__")):
                return NotImplemented
            other = operand(self, other)
        if is_reflected:
            return kernel_for(name, ufunc, 2, form)(other, self)
        return apply(ufunc, (self, other), form) if ufunc is np.power else kernel_for(name, ufunc, 2, form)(self, other)

    return method


def _operators(ufunc: Function) -> tuple[Function, Function, Function]:
    return _operator(ufunc), _operator(ufunc, is_reflected=True), _operator(ufunc, form=in_place)


def _ufunc_method(ufunc: Any) -> Function:
    def method(self: Arithmetic, *others: Any) -> Any:
        return apply(ufunc, (self, *[operand(self, other) for other in others]))

    return method


def _method(name: str) -> Function:
    def method(self: Arithmetic, *args: Any, **kwargs: Any) -> Any:
        if numpy_views.is_view(METHODS[name]):
            return numpy_views.call(METHODS[name], (self, *args), kwargs)
        result = call(self, METHODS[name], (self, *args), kwargs)
        if self.is_scalar and isinstance(result, Operand) and not result.shape:
            result.is_scalar = True
        return result

    vars(method)["__signature__"] = inspect.signature(METHODS[name])
    method.__doc__ = f"As `numpy.ndarray.{name}`."
    return method


def _reduction(name: str) -> Function:
    definition = METHODS[name]

    def method(self: Arithmetic, axis: Any = None, *args: Any, keepdims: Any = False, **kwargs: Any) -> Any:
        if not (args or kwargs) and (axis is None or type(axis) is int):
            return kernel_for(name, definition, 1, axis=axis, keepdims=keepdims)(self)
        if args and isinstance(args[0], int):
            keepdims, args = args[0], args[1:]
        kwargs["keepdims"] = kwargs.pop("keep_dims", False) | kwargs.pop("keepdim", False) | keepdims
        axis, index_type = kwargs.pop("dim", axis), kwargs.pop("output_type", None)
        result = call(self, definition, (self, axis, *args), kwargs)
        return result if index_type is None else result.astype(index_type)

    method.__doc__ = f"As `numpy.ndarray.{name}`. It also takes the keywords of the function in `ops`."
    return method


class Arithmetic(Operand):
    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if method != "__call__":
            return self.__array_function__(getattr(ufunc, method), (), inputs, kwargs)
        if ufunc.signature and kwargs and "out" not in kwargs:  # such as the axis of `vecdot`
            return self.__array_function__(ufunc, (), inputs, kwargs)
        out, references = kwargs.get("out", ()), sys.getrefcount(inputs[0])
        is_traced_update = out and type(out[0]) is np.ndarray and out[0] is inputs[0] and INTERCEPTOR.get()
        if is_traced_update and is_local_accumulator(inputs[0], references, sys._getframe(1)):
            out = (self._of(inputs[0]).copy(),)  # NumPy's array could hold neither a traced value nor a gradient
            inputs = (*out, *inputs[1:])
        if (ufunc in OPERATOR_OF or ufunc in DEFINITIONS) and kwargs.keys() <= {"out"} and len(out) < 2:
            with suppress(Unsupported):
                operands = [operand(self, each) for each in inputs]
                if not out:
                    return apply(ufunc, operands)
                form = (in_place,) if out[0] is operands[0] else (into, operand(self, out[0]))
                apply(ufunc, operands, *form)
                return out[0]
        return _in_numpy(ufunc, inputs, kwargs)

    def __array_function__(self, function: Function, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if function in _NEED_NO_VALUES:
            args = [np.broadcast_to(a.dtype.type(0), a.shape) if isinstance(a, Operand) else a for a in args]
        elif str(sys._getframe(1).f_globals.get("__name__")).startswith("dask."):
            return _in_numpy(function, args, kwargs)  # Dask joins the Tensors that a Cell gives into NumPy's arrays
        elif numpy_views.is_view(DEFINITIONS.get(function), args):
            with suppress(Unsupported, DeviceError):
                return numpy_views.call(DEFINITIONS[function], args, kwargs)
        elif function in OPERATOR_OF and len(args) == OPERATORS[OPERATOR_OF[function]].arity and not kwargs:
            return apply(function, [operand(self, each) for each in args])
        elif function in _JOINS and args and len(args[0]) > MOST_JOINED and kwargs.keys() <= {"axis"}:
            return _JOINS[function](
                [function(run, *args[1:], **kwargs) for run in runs_of(args[0])], *args[1:], **kwargs
            )
        elif function in DEFINITIONS:
            with suppress(Unsupported, DeviceError):
                return call(self, DEFINITIONS[function], args, kwargs)
        return _in_numpy(function, args, kwargs)

    def pow(self, exponent: Any) -> Any:
        return apply(np.power, (self, operand(self, exponent)))

    def matmul(self, b: Any, transpose_a: bool = False, transpose_b: bool = False) -> Any:
        kernel = kernel_for("matmul", transposed_matmul, 2, transpose_a=transpose_a, transpose_b=transpose_b)
        return kernel(self, operand(self, b))

    __array_priority__ = 100  # for the libraries that do not ask `__array_ufunc__`
    __hash__ = object.__hash__
    __eq__, __ne__ = _operator(np.equal), _operator(np.not_equal)
    __lt__, __gt__ = _operator(np.less), _operator(np.greater)
    __le__, __ge__ = _operator(np.less_equal), _operator(np.greater_equal)
    __add__, __radd__, __iadd__ = _operators(np.add)
    __sub__, __rsub__, __isub__ = _operators(np.subtract)
    __mul__, __rmul__, __imul__ = _operators(np.multiply)
    __truediv__, __rtruediv__, __itruediv__ = _operators(np.divide)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators(np.floor_divide)
    __mod__, __rmod__, __imod__ = _operators(np.remainder)
    __pow__, __rpow__, __ipow__ = _operators(np.power)
    __matmul__, __rmatmul__, __imatmul__ = _operators(np.matmul)
    __and__, __rand__, __iand__ = _operators(np.bitwise_and)
    __or__, __ror__, __ior__ = _operators(np.bitwise_or)
    __xor__, __rxor__, __ixor__ = _operators(np.bitwise_xor)
    __lshift__, __rlshift__, __ilshift__ = _operators(np.left_shift)
    __rshift__, __rrshift__, __irshift__ = _operators(np.right_shift)
    __divmod__, __rdivmod__ = _operators(np.divmod)[:2]
    __neg__, __pos__, __abs__, __invert__ = map(_ufunc_method, (np.negative, np.positive, np.absolute, np.invert))

    add, sub, mul, div = map(_ufunc_method, (np.add, np.subtract, np.multiply, np.divide))
    abs, square = map(_ufunc_method, (np.absolute, np.square))
    sqrt, exp, log, tanh, sigmoid = (_ufunc_method(MATH[name]) for name in ("sqrt", "exp", "log", "tanh", "sigmoid"))
    astype, copy, clip, dot, take, fill = map(_method, ("astype", "copy", "clip", "dot", "take", "fill"))
    sum, prod, mean, var, std = map(_reduction, ("sum", "prod", "mean", "var", "std"))
    max, min, argmax, argmin, any, all = map(_reduction, ("max", "min", "argmax", "argmin", "any", "all"))


for _name in METHODS.keys() - vars(Arithmetic).keys():
    setattr(Arithmetic, _name, _method(_name))


def _in_numpy(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """What the library lacks is done by NumPy, on the tensors' values."""
    named = {name: _as_arrays(value) for name, value in kwargs.items()}
    result = function(*_as_arrays(args), **named)
    if (out := kwargs.get("out")) is None or isinstance(result, tuple):
        return result
    return out[0] if isinstance(out, tuple) else out


def _as_arrays(value: Any) -> Any:
    if isinstance(value, tuple | list):
        items = [*map(_as_arrays, value)]
        return value if all(map(is_, items, value)) else items if isinstance(value, list) else tuple(items)
    if not isinstance(value, Operand):
        return value
    array = np.asarray(value)
    if not isinstance(value.storage(), np.ndarray):
        array.flags.writeable = False  # it is a copy from a GPU, so a write would be lost
    return array
