"""TVM's dtypes, which are strings: an element type such as "float32", a vector such as "float32x4", or "handle"."""

import re
from functools import cache

from hybrid.errors import CompileError, Span, user_span
from hybrid.ir.dtypes import BOOL, FLOAT32, DType

HANDLE = "handle"
_ALIASES = {"float": "float32", "int": "int32", "uint": "uint32", "uint1": "bool", "void": HANDLE, "": HANDLE}
_VECTOR = re.compile(r"(\w+?)x([1-9]\d*)")


def spelled(dtype: object) -> str:
    """The one spelling of a dtype that is given as a string, or as anything that NumPy takes for a dtype."""
    try:
        return _normalised(dtype) if isinstance(dtype, str) else str(DType.of(dtype))
    except (TypeError, ValueError):
        remedy = f"Use one of {', '.join(map(str, DType))}."
        raise CompileError(f"{dtype!r} is not a supported dtype", user_span(), remedy) from None


@cache
def _normalised(spelling: str) -> str:
    name, count = _split(spelling)
    name = _ALIASES.get(name, name)
    return name if name == HANDLE else with_lanes(DType(name), count)


@cache
def _split(dtype: str) -> tuple[str, int]:
    vector = _VECTOR.fullmatch(dtype)
    return (vector[1], int(vector[2])) if vector else (dtype, 1)


def lanes_of(dtype: str) -> int:
    return _split(dtype)[1]


def element_of(dtype: str, span: Span | None = None) -> DType:
    if dtype == HANDLE:
        problem = "a pointer or a string is used as a number"
        raise CompileError(problem, span or user_span(), "Index the pointer, or pass it to a call.")
    return DType(_split(dtype)[0])


def with_lanes(element: DType, lanes: int) -> str:
    return str(element) if lanes == 1 else f"{element}x{lanes}"


def common_element(first: DType, second: DType) -> DType:
    """TVM's promotion: a float beats an integer, a wider type a narrower one, and unsigned beats signed."""
    if first.is_half and second.is_half and first is not second:
        return FLOAT32
    return max(first, second, key=lambda each: (each.is_float, each is not BOOL, each.size, not each.is_signed))
