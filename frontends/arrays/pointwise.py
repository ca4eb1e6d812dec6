"""NumPy's element-wise functions that are not ufuncs, and the tests that two arrays agree."""

import math
from typing import Any

import numpy as np

from hybrid.frontends.arrays.primitives import (
    astype,
    compile_time,
    elementwise,
    from_parts,
    implements,
    is_array,
    require,
    unsupported,
)
from hybrid.frontends.arrays.ufuncs import cast, update
from hybrid.frontends.element_types import element_type, part_of


@implements(np.round, np.around, method="round")
def _round(a: Any, decimals: Any = 0, out: Any = None) -> Any:
    scale, is_finer = _decimal_scale(decimals)
    if np.result_type(a).kind == "c":
        a = elementwise(_complex, _rounded(a.real, scale, is_finer), _rounded(a.imag, scale, is_finer))
    else:
        a = _rounded(a, scale, is_finer)
    return a if out is None else update(out, a)


def _rounded(a: Any, scale: Any, is_finer: Any) -> Any:
    if np.result_type(a).kind in ("i", "u") and is_finer:
        return astype(a, None)
    if scale == 1:
        return np.rint(a)
    if is_finer:
        return np.rint(np.multiply(a, scale)) / scale
    return cast(np.rint(np.divide(a, scale)) * scale, np.result_type(a))


def _complex(real: Any, imag: Any) -> Any:
    return from_parts(real, imag)


@compile_time
def _decimal_scale(decimals: int) -> tuple[float, bool]:
    """A power of ten, and whether the digits to keep reach the point."""
    return math.prod([10.0] * min(abs(decimals), 400), start=1.0), decimals >= 0


@implements(np.fix)
def _fix(x: Any) -> Any:
    return np.trunc(x)


@implements(np.sinc)
def _sinc(x: Any) -> Any:
    return elementwise(_sine_over_angle, np.multiply(x, np.pi))


def _sine_over_angle(angle: Any) -> Any:
    return np.where(angle == 0, 1, np.sin(angle) / angle)


@implements(np.isposinf)
def _isposinf(x: Any) -> Any:
    return np.equal(x, np.inf)


@implements(np.isneginf)
def _isneginf(x: Any) -> Any:
    return np.equal(x, -np.inf)


@implements(np.nan_to_num)
def _nan_to_num(x: Any, copy: Any = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    dtype = np.result_type(x)
    if dtype.kind in ("b", "i", "u"):
        return astype(x, None) if copy else x
    most = _largest(dtype)
    nan, posinf, neginf = nan, most if posinf is None else posinf, -most if neginf is None else neginf
    if copy or not is_array(x):
        return elementwise(_finite, x, nan, posinf, neginf)
    return update(x, elementwise(_finite, x, nan, posinf, neginf))


@compile_time
def _largest(dtype: Any) -> Any:
    return part_of(element_type(dtype)).limits[1]


def _finite(x: Any, *instead: Any) -> Any:
    if np.result_type(x).kind == "c":
        return from_parts(_finite_real(x.real, *instead), _finite_real(x.imag, *instead))
    return _finite_real(x, *instead)


def _finite_real(x: Any, nan: Any, posinf: Any, neginf: Any) -> Any:
    dtype = np.result_type(x)
    infinite = np.where(x > 0, cast(posinf, dtype), cast(neginf, dtype))
    return np.where(np.isnan(x), cast(nan, dtype), np.where(np.isinf(x), infinite, x))


@implements(np.select)
def _select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    require(len(condlist) == len(choicelist) > 0, "each condition needs one choice", "Give lists of one length.")
    dtype = np.result_type(*choicelist, default)
    default = cast(default, dtype)
    for condition, choice in tuple(zip(condlist, choicelist, strict=True))[::-1]:
        if np.result_type(condition).kind != "b":
            unsupported("the conditions of `select` must be bools", "Compare them with zero.")
        default = np.where(condition, cast(choice, dtype), default)
    return default


@implements(np.isclose)
def _isclose(a: Any, b: Any, rtol: Any = 1e-05, atol: Any = 1e-08, equal_nan: Any = False) -> Any:
    return elementwise(_is_close, a, b, rtol, atol, equal_nan)


def _is_close(a: Any, b: Any, rtol: Any, atol: Any, equal_nan: Any) -> Any:
    wanted = b * 1.0
    is_near = (abs(a - wanted) <= atol + rtol * abs(wanted)) & np.isfinite(wanted)
    return is_near | (a == wanted) | (bool(equal_nan) & (a != a) & (b != b))


@implements(np.allclose)
def _allclose(a: Any, b: Any, rtol: Any = 1e-05, atol: Any = 1e-08, equal_nan: Any = False) -> Any:
    return bool(np.all(_isclose(a, b, rtol, atol, equal_nan)))


@implements(np.array_equal)
def _array_equal(a1: Any, a2: Any, equal_nan: Any = False) -> Any:
    a1, a2 = np.asarray(a1), np.asarray(a2)
    return a1.shape == a2.shape and bool(np.all((a1 == a2) | (bool(equal_nan) & (a1 != a1) & (a2 != a2))))
