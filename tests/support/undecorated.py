"""Runs a kernel's text as it stands, under real NumPy. Unlike `interpret`, this shares no rule with the compiler."""

import math
import warnings
from types import SimpleNamespace

import ml_dtypes
import numpy as np

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]


class Undefined(Exception):
    """NumPy's answer depends on the machine, as when a float is cast to an integer that cannot hold it."""


def require_defined(value, dtype):
    if np.dtype(dtype).kind in "iu" and isinstance(value, np.generic) and "float" in value.dtype.name:
        limits = np.iinfo(dtype)
        if not (math.isfinite(value) and limits.min <= int(value) <= limits.max):
            raise Undefined


class _Array(np.ndarray):
    def __setitem__(self, index, value):
        if self.dtype.kind == "u" or isinstance(value, ml_dtypes.bfloat16):
            require_defined(value, self.dtype)
        super().__setitem__(index, value)


def _cast_to(name):
    def cast(value):
        require_defined(value, name)
        return np.dtype(name).type(value)

    return cast


def _keeping_nan(extremum):
    """A rule of the language's own: Python's `max(1, nan)` is 1."""
    return lambda *items: next((item for item in items[::-1] if item != item), extremum(*items))


def _whole(function):
    """Python takes NumPy's integers through a float, and the language keeps their digits."""
    return lambda x: int(x) if isinstance(x, np.integer) else function(x)


def _zeros(shape, dtype):
    return np.zeros(shape, dtype).view(_Array)


_NAMES = {
    **{name: _cast_to(name) for name in (*INTEGERS, "float16", "bfloat16", "float32", "float64")},
    "output_tensor": _zeros,
    "allocate": _zeros,
    "grid": np.ndindex,
    "floor": np.floor,
    "sqrt": np.sqrt,
    "min": _keeping_nan(min),
    "max": _keeping_nan(max),
    "np": np,
    "math": SimpleNamespace(**vars(math) | {"floor": _whole(math.floor), "ceil": _whole(math.ceil)}),
}


def undecorated(source):
    """The last function in the text."""
    scope = dict(_NAMES)
    exec(source, scope)
    function = list(scope.values())[-1]

    def run(*args):
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            result = function(*(arg.view(_Array) if isinstance(arg, np.ndarray) else arg for arg in args))
        plain = [np.asarray(each) if isinstance(each, _Array) else each for each in _items(result)]
        return tuple(plain) if isinstance(result, tuple) else plain[0]

    return run


def _items(result):
    return result if isinstance(result, tuple) else (result,)
