"""The conversions that Numba makes by declared signatures, for `vectorize` and for `njit`.

One of `njit`'s types is a dtype's name, `("array", dtype, rank)`, `("tuple", *types)`, or None for any other.
"""

import math
from typing import Any

import numpy as np

from hybrid.frontends.arrays.primitives import compile_time, elementwise, unsupported
from hybrid.frontends.arrays.ufuncs import cast


def in_loop_of(formula: Any, ufunc: Any, *operands: Any) -> Any:
    """The operands are cast to the first signature that fits them, and so is the result."""
    dtypes = _signature(ufunc, tuple(np.result_type(each) for each in operands))
    return cast(elementwise(formula, *[cast(*pair) for pair in zip(operands, dtypes, strict=False)]), dtypes[-1])


@compile_time
def _signature(ufunc: Any, dtypes: Any) -> Any:
    return ufunc.resolve_dtypes((*dtypes, None))


def arguments(signatures: Any, values: Any) -> Any:
    """The result's type, and the values as the signature that fits them best takes them."""
    result, *parameters = _best(signatures, _type_of(values))
    return result, converted(values, ("tuple", *parameters))


def _type_of(value: Any) -> Any:
    if isinstance(value, tuple):
        return ("tuple", *[_type_of(item) for item in value])
    if isinstance(value, np.ndarray):
        return ("array", value.dtype, value.ndim)
    return np.result_type(value) if isinstance(value, (int, float, complex, np.generic)) else None


@compile_time
def _best(signatures: Any, given: Any) -> Any:
    costs = [_cost(given, ("tuple", *each[1:])) for each in signatures]
    if min(costs) == math.inf:
        unsupported("no signature that Numba was given fits these arguments", "Pass arrays of its dtypes and ranks.")
    return signatures[costs.index(min(costs))]


def _cost(given: Any, wanted: Any) -> float:
    """Numba prefers the fewest unsafe conversions, then the fewest safe ones, then the fewest within one kind."""
    match given, wanted:
        case (None, _) | (_, None):
            return 0
        case ("tuple", *items), ("tuple", *kinds) if len(items) == len(kinds):
            return sum(map(_cost, items, kinds))
        case ("array", dtype, rank), ("array", name, wanted_rank) if (dtype.name, rank) == (name, wanted_rank):
            return 0
        case ("array", dtype, 0), str():  # a framework's number
            return _cost(dtype, wanted)
        case np.dtype(), str() if given.kind != "c" or "complex" in wanted:
            is_same_kind = given.kind == np.dtype(wanted).kind
            return 0 if given == wanted else 10**6 if not np.can_cast(given, wanted) else 1 if is_same_kind else 10**3
    return math.inf


def converted(value: Any, kind: Any) -> Any:
    """Numba computes integers in 64 bits, so they become Python's."""
    if isinstance(value, tuple) and isinstance(kind, tuple):
        return tuple([converted(*pair) for pair in zip(value, kind[1:], strict=True)])
    if value is None or not isinstance(kind, str):
        return value
    if isinstance(value, (int, float, complex)) and kind in ("float64", "complex128"):
        return value + 0j if kind == "complex128" else float(value.real)
    number = value if np.result_type(value) == np.dtype(kind) else np.result_type(value).type(value).astype(kind)
    return int(number) if np.dtype(kind).kind in ("i", "u") and kind != "uint64" else number
