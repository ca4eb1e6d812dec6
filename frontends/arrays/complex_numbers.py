"""Functions of complex numbers, in terms of their parts. They select, and seldom branch, so they run in SIMD lanes."""

import cmath
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from hybrid.frontends.arrays.primitives import elementwise, from_parts, implements, is_array

FORMULAS: dict[str, Callable[..., Any]] = {}  # by the operator's name. Each is given numbers of one complex dtype


def _formula(name: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return lambda function: FORMULAS.setdefault(name, function)


def is_complex(a: Any) -> Any:
    return np.result_type(a).kind == "c"


@implements(np.real)
def _real(val: Any) -> Any:
    return val.real


@implements(np.imag)
def _imag(val: Any) -> Any:
    return val.imag


@implements(np.iscomplexobj)
def _iscomplexobj(x: Any) -> Any:
    return is_complex(x)


@implements(np.isrealobj)
def _isrealobj(x: Any) -> Any:
    return not is_complex(x)


@implements(np.conjugate)
def _conjugate(x: Any, /) -> Any:
    return elementwise(_mirrored, x) if is_complex(x) else np.multiply(x, np.int8(1)) if _is_bool(x) else np.copy(x)


def _is_bool(x: Any) -> Any:
    return np.result_type(x).kind == "b"


@implements(method="conj")
@implements(method="conjugate")
def conjugated(a: Any) -> Any:
    """A real array is its own conjugate, and is not copied."""
    if not is_complex(a):
        return a
    return elementwise(_mirrored, a) if is_array(a) else _mirrored(a)


def _mirrored(z: Any) -> Any:
    return from_parts(z.real, -z.imag)


@implements(np.angle)
def _angle(z: Any, deg: Any = False) -> Any:
    radians = np.arctan2(z.imag, z.real) if is_complex(z) else np.arctan2(0, z)
    return radians * (180 / math.pi) if deg else radians


def squared_modulus(a: Any) -> Any:
    return a.real**2 + a.imag**2 if is_complex(a) else a**2


def _scale_for(size: Any) -> Any:
    """A power of two that brings such a number to where its square neither overflows nor vanishes, and its inverse."""
    kind, bits = size.dtype.type, np.finfo(size.dtype).maxexp
    far, step = kind(2.0 ** (bits // 4)), kind(2.0 ** (bits // 8 * 5))
    scale = 1 / step if size > far else step if size < 1 / far else kind(1)
    return scale, step if size > far else 1 / step if size < 1 / far else kind(1)


def root_of_squares(x: Any) -> Any:
    """Its gradient at zero is 0, as that of `abs` is, where that of `sqrt` would be NaN."""
    root = np.where(x == 0, 0, np.sqrt(np.where(x == 0, 1, x)))
    return root  # noqa: RET504


@_formula("abs")
def _modulus(z: Any) -> Any:
    a, b = abs(z.real), abs(z.imag)
    scale, inverse = _scale_for(np.maximum(a, b))
    length = root_of_squares((a * scale) ** 2 + (b * scale) ** 2) * inverse
    return np.where((a == math.inf) | (b == math.inf), math.inf, length)


@_formula("div")
def _quotient(z: Any, w: Any) -> Any:
    """Smith's method: it divides by the larger part, so nothing overflows on the way."""
    is_flat, is_zero = abs(w.real) >= abs(w.imag), w == 0
    larger, smaller = np.where(is_flat, w.real, w.imag), np.where(is_flat, w.imag, w.real)
    ratio = np.where(is_zero, 0, smaller / larger)
    scale = 1 / np.where(is_zero, 0, larger + smaller * ratio)
    real = np.where(is_flat, z.real + z.imag * ratio, z.real * ratio + z.imag)
    imag = np.where(is_flat, z.imag - z.real * ratio, z.imag * ratio - z.real)
    return from_parts(np.where(is_zero, z.real, real) * scale, np.where(is_zero, z.imag, imag) * scale)


def _times(size: Any, factor: Any) -> Any:
    """An exact zero stays zero, even beside an infinity."""
    return np.where((factor == 0) & ~np.isfinite(size), factor, size * factor)


@_formula("exp")
def _exp(z: Any) -> Any:
    # The modulus may overflow where neither part does, so some of it is applied last.
    excess = np.where(z.real > math.log(np.finfo(z.real.dtype).max) - 1, z.real.dtype.type(64), 0)
    size, rest = np.exp(z.real - excess), np.where(excess == 0, z.real.dtype.type(1), math.exp(64))
    angle = np.where((z.real == -math.inf) & ~np.isfinite(z.imag), 0, z.imag)
    return from_parts(size * np.cos(angle) * rest, _times(size, np.sin(angle)) * rest)


@_formula("log")
def _log(z: Any) -> Any:
    larger, smaller = np.maximum(abs(z.real), abs(z.imag)), np.minimum(abs(z.real), abs(z.imag))
    is_near_one = (larger > 0.7) & (larger < 1.5)
    near = np.log1p(np.where(is_near_one, (larger - 1) * (larger + 1) + smaller * smaller, 0)) / 2
    return from_parts(np.where(is_near_one, near, np.log(_modulus(z))), np.arctan2(z.imag, z.real))


@_formula("log2")
def _log2(z: Any) -> Any:
    return _scaled(_log(z), math.log2(math.e))


@_formula("log10")
def _log10(z: Any) -> Any:
    return _scaled(_log(z), math.log10(math.e))


def _scaled(z: Any, factor: Any) -> Any:
    return from_parts(z.real * factor, z.imag * factor)


@_formula("sqrt")
def _sqrt(z: Any) -> Any:
    scale = _scale_for(np.maximum(abs(z.real), abs(z.imag)))[0]
    small = _scaled(z, scale)
    root = root_of_squares((abs(small.real) + _modulus(small)) / 2)
    larger = np.where(np.isinf(z.imag), math.inf, root / np.sqrt(scale))
    smaller = np.where(np.isinf(z.imag), z.imag, z.imag / np.where(larger == 0, 1, 2 * larger))
    is_right = z.real >= 0
    return from_parts(
        np.where(is_right, larger, abs(smaller)), np.where(is_right, smaller, np.copysign(larger, z.imag))
    )


@_formula("pow")
def _power(z: Any, w: Any) -> Any:
    """A small whole power is a product, which keeps `1j ** n` exact."""
    if (w.imag == 0) & (abs(w.real) < 100) & (w.real == np.floor(w.real)):
        result, factor, count = z.dtype.type(1), z, np.int32(abs(w.real))
        for bit in range(7):
            if count >> bit & 1:
                result = result * factor if count & ((1 << bit) - 1) else factor
            factor = factor * factor
        if w.real < 0:
            result = z.dtype.type(complex(math.nan, math.nan)) if z == 0 else 1 / result
        return result
    if z == 0:
        return z.dtype.type(0 if w.real > 0 else complex(math.nan, math.nan))
    return _exp(w * _log(z))


@_formula("sinh")
def _sinh(z: Any) -> Any:
    sinh, cosh = np.sinh(z.real), np.cosh(z.real)
    return from_parts(sinh * np.cos(z.imag), _times(cosh, np.sin(z.imag)))


@_formula("cosh")
def _cosh(z: Any) -> Any:
    sinh, cosh = np.sinh(z.real), np.cosh(z.real)
    return from_parts(cosh * np.cos(z.imag), _times(sinh, np.sin(z.imag)))


@_formula("tanh")
def _tanh(z: Any) -> Any:
    tanh, tan, secant = np.tanh(z.real), np.tan(z.imag), 1 / np.cosh(z.real)
    below = 1 + (tanh * tan) ** 2
    return from_parts(tanh * (1 + tan * tan) / below, tan * secant * secant / below)


def _turned(z: Any) -> Any:
    return from_parts(-z.imag, z.real)


def _turned_back(z: Any) -> Any:
    return from_parts(z.imag, -z.real)


@_formula("sin")
def _sin(z: Any) -> Any:
    return _turned_back(_sinh(_turned(z)))


@_formula("cos")
def _cos(z: Any) -> Any:
    return _cosh(_turned(z))


@_formula("tan")
def _tan(z: Any) -> Any:
    return _turned_back(_tanh(_turned(z)))


@_formula("round")
def _round(z: Any) -> Any:
    return from_parts(np.rint(z.real), np.rint(z.imag))


@_formula("isnan")
def _isnan(z: Any) -> Any:
    return np.isnan(z.real) | np.isnan(z.imag)


@_formula("isinf")
def _isinf(z: Any) -> Any:
    return np.isinf(z.real) | np.isinf(z.imag)


@_formula("isfinite")
def _isfinite(z: Any) -> Any:
    return np.isfinite(z.real) & np.isfinite(z.imag)


@implements(cmath.phase)
def _phase(z: Any, /) -> Any:
    return math.atan2(z.imag, z.real)


@implements(cmath.polar)
def _polar(z: Any, /) -> Any:
    return abs(complex(z)), _phase(z)


@implements(cmath.rect)
def _rect(r: Any, phi: Any, /) -> Any:
    return complex(float(r) * math.cos(phi), float(r) * math.sin(phi))


def _on_python_numbers(name: str, kind: type) -> None:
    ufunc = getattr(np, name)

    @implements(getattr(cmath, name))
    def function(z: Any, /) -> Any:
        return kind(ufunc(complex(z)))


for _name in ("exp", "log", "log10", "sqrt", "sin", "cos", "tan", "sinh", "cosh", "tanh", "isnan", "isinf", "isfinite"):
    _on_python_numbers(_name, bool if _name.startswith("is") else complex)
