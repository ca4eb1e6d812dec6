"""The functions that a kernel can call without importing them, as plain Python.

`k.interpret` runs these. The translator knows each by identity, so every spelling of one means the same.
"""

import builtins
import contextlib
import itertools
import math
from collections import ChainMap, UserDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hybrid.frontends.script import python_math, scalar_rules
from hybrid.ir.dtypes import DType
from hybrid.ir.operators import OPERATORS, Rule


def output_tensor(shape: int | Sequence[int], dtype: Any = "float32") -> NDArray[Any]:
    """A new tensor of zeros, for the kernel to return."""
    return np.zeros(shape, DType.of(dtype).numpy)


def allocate(shape: int | Sequence[int], dtype: Any = "float32", scope: str = "global") -> NDArray[Any]:
    """A new tensor of zeros, for the kernel's own use. The planner decides where it lives, whatever the scope."""
    return output_tensor(shape, dtype)


def _hinted_range(name: str, meaning: str) -> Callable[..., range]:
    def hinted(*bounds: int) -> range:
        return range(*bounds)

    hinted.__name__ = hinted.__qualname__ = name
    hinted.__doc__ = f"`range`, {meaning}"
    return hinted


parallel = _hinted_range("parallel", "with a hint that the iterations are independent.")
vectorize = _hinted_range("vectorize", "with a hint that the iterations can share SIMD instructions.")
unroll = _hinted_range("unroll", "with a hint that the loop is short.")
serial = _hinted_range("serial", "with a hint that the iterations run in order.")
reduce = _hinted_range("reduce", "with a hint that the loop is a reduction.")
const_range = _hinted_range("const_range", "unrolled while compiling, so that its variable can index a tuple.")


def bind(tag: str, extent: int) -> range:
    """`range(extent)`, with a hint that names a GPU thread axis."""
    return range(extent)


class _Grid(Iterable[tuple[int, ...]]):
    def __init__(self, shape: Sequence[int]) -> None:
        self._axes = [range(extent) for extent in shape]

    def __iter__(self) -> Iterator[tuple[int, ...]]:
        return itertools.product(*self._axes)


def grid(shape: Sequence[int]) -> Iterable[tuple[int, ...]]:
    """Every index tuple of a shape, in row-major order."""
    return _Grid(shape)


def attr(key: str, value: object) -> contextlib.AbstractContextManager[None]:
    """An annotation for `with`. It has no effect."""
    return contextlib.nullcontext()


def block_realize(tensor: object) -> contextlib.AbstractContextManager[None]:
    """An annotation for `with`. It has no effect."""
    return contextlib.nullcontext()


def likely(condition: Any) -> Any:
    """The condition itself."""
    return condition


def max_num_threads(allow_none: bool = True) -> int:
    """The most threads in a GPU block."""
    return 1024


def inf(dtype: Any) -> Any:
    """The highest value of a dtype: infinity for floats."""
    return DType.of(dtype).convert(math.inf)


def ninf(dtype: Any) -> Any:
    """The lowest value of a dtype: minus infinity for floats."""
    kind = DType.of(dtype)
    return kind.convert(-math.inf if kind is not DType.BOOL else False)


def ceil_div(a: Any, b: Any) -> Any:
    """The quotient of two integers, rounded up."""
    return a // b + (a % b != 0)


_MATH_NAMES = [row.name for row in OPERATORS.values() if row.rule in (Rule.FLOAT, Rule.CLASSIFY) and not row.symbol]
_MATH_NAMES += ["abs", "sign", "floor", "ceil", "trunc", "round", "popcount"]
_MATH_OPERATORS = {name: name for name in _MATH_NAMES if name not in ("pow_half", "logaddexp", "tgamma")}
_MATH_OPERATORS["power"] = "pow"
_NUMPY_NAMES = {
    "add": "add",
    "subtract": "sub",
    "multiply": "mul",
    "divide": "div",
    "floor_divide": "floordiv",
    "remainder": "mod",
    "negative": "neg",
    "square": "square",
    "absolute": "abs",
    "rint": "round",
    "minimum": "min",
    "maximum": "max",
    "logaddexp": "logaddexp",
    "equal": "eq",
    "not_equal": "ne",
    "less": "lt",
    "less_equal": "le",
    "greater": "gt",
    "greater_equal": "ge",
    "bitwise_and": "and",
    "bitwise_or": "or",
    "bitwise_xor": "xor",
    "invert": "invert",
    "left_shift": "lshift",
    "right_shift": "rshift",
}
MATH = {name: scalar_rules.math_function(operator, name) for name, operator in _MATH_OPERATORS.items()}

OPERATOR_OF: dict[object, str] = {builtins.abs: "abs", builtins.min: "min", builtins.max: "max", builtins.pow: "pow"}
OPERATOR_OF |= {getattr(np, name): operator for name, operator in _NUMPY_NAMES.items()}
OPERATOR_OF[math.gamma] = "tgamma"
for _name, _operator in _MATH_OPERATORS.items():
    OPERATOR_OF |= {function: _operator for function in (MATH[_name], getattr(np, _name, None)) if function}
    if OPERATORS[_operator].rule in (Rule.FLOAT, Rule.CLASSIFY) and hasattr(math, _name):
        OPERATOR_OF[getattr(math, _name)] = _operator
del OPERATOR_OF[np.round]  # it takes decimals, so the array library has it
ON_PYTHON_FLOATS = frozenset(f for f in OPERATOR_OF if getattr(f, "__module__", None) == "math")


def is_ufunc(function: object) -> bool:
    return isinstance(function, np.ufunc)


# Python's functions that are no operator of ours, written in the language.
def _sum(items: Any, start: Any = 0) -> Any:
    total = start
    for item in items:
        total = total + item
    return total


def _prod(items: Any, /, *, start: Any = 1) -> Any:
    product = start
    for item in items:
        product = product * item
    return product


def _any(items: Any, /) -> Any:
    for item in items:  # noqa: SIM110
        if item:
            return True
    return False


def _all(items: Any, /) -> Any:
    for item in items:  # noqa: SIM110
        if not item:
            return False
    return True


# What TVM's scalar functions of these names mean in a hybrid function.
def if_then_else(cond: Any, t: Any, f: Any) -> Any:
    return t if cond else f


def all_of(*conditions: Any) -> Any:
    holds = True
    for condition in conditions:
        holds = holds and condition
    return holds


def any_of(*conditions: Any) -> Any:
    holds = False
    for condition in conditions:
        holds = holds or condition
    return holds


def round_half_away(x: Any) -> Any:
    whole = np.trunc(x)
    return whole + np.sign(x) if 0.5 <= abs(x - whole) < 1 else whole


def const(value: Any, dtype: Any = None) -> Any:
    return value if dtype is None else np.dtype(dtype).type(value)


DEFINED_AS: dict[object, Callable[..., Any]] = {
    math.floor: lambda x: int(np.floor(x)),
    math.ceil: lambda x: int(np.ceil(x)),
    math.trunc: int,
    math.pow: lambda x, y: float(x) ** float(y),
    math.fabs: lambda x: abs(float(x)),
    builtins.divmod: lambda x, y: (x // y, x % y),
    builtins.sum: _sum,
    math.prod: _prod,
    builtins.any: _any,
    builtins.all: _all,
    **python_math.DEFINED_AS,
}
# TVM's scalar functions, such as `te.exp`, each stand for one of ours.
FROM_TVM: dict[str, Callable[..., Any]] = MATH | {
    **dict.fromkeys(("if_then_else", "Select"), if_then_else),
    **dict.fromkeys(("floordiv", "indexdiv"), lambda a, b: a // b),
    **dict.fromkeys(("floormod", "indexmod"), lambda a, b: a % b),
    "all": all_of,
    "any": any_of,
    "const": const,
    "likely": likely,
    "max": builtins.max,
    "min": builtins.min,
    "nearbyint": MATH["round"],
    "round": round_half_away,
}
for _known_as, _function in (*DEFINED_AS.items(), *FROM_TVM.items()):
    if _function.__name__ == "<lambda>":  # a message shows the name
        _function.__name__ = getattr(_known_as, "__name__", str(_known_as))
WRITTEN_IN_THE_LANGUAGE: set[object] = {ceil_div, *DEFINED_AS.values(), *FROM_TVM.values()}
WRITTEN_IN_THE_LANGUAGE.update(other for _, _, other in python_math.OTHER_FORMS)
WRITTEN_IN_THE_LANGUAGE -= {if_then_else, likely, *OPERATOR_OF}
_WEAK_CASTS: dict[object, DType] = {bool: DType.BOOL, int: DType.INT64, float: DType.FLOAT64}


def form_of(function: Any, count: int) -> Any:
    """The function itself, unless a call with this many arguments means another, as `math.log(x, 2)` does."""
    others = (other for known, arity, other in python_math.OTHER_FORMS if known is function and arity != count)
    return next(others, function)


def cast_of(function: Any) -> tuple[DType, bool] | None:
    """The dtype that a scalar type casts to, and whether the result is weak. None for any other function."""
    if function in _WEAK_CASTS:
        return _WEAK_CASTS[function], True
    if isinstance(function, type) and issubclass(function, np.generic):
        with contextlib.suppress(TypeError, ValueError):
            return DType.of(function), False
    return None


class _ScalarTypes(UserDict[str, Any]):
    """Holds DTypes, and gives NumPy's scalar types. bfloat16's is loaded only when it is asked for."""

    def __getitem__(self, name: str) -> Any:
        return self.data[name].numpy.type


_FUNCTIONS: tuple[Callable[..., Any], ...] = (
    *(output_tensor, allocate, attr, block_realize, likely, max_num_threads, inf, ninf, ceil_div),
    *(parallel, vectorize, unroll, serial, reduce, const_range, bind, grid),
)
SUPPLIED: Mapping[str, Any] = ChainMap(
    {function.__name__: function for function in _FUNCTIONS} | MATH,
    _ScalarTypes({dtype.value: dtype for dtype in DType if dtype is not DType.BOOL}),
)


def emulated(function: Any) -> Callable[..., Any] | None:
    """The version of a math function or cast that follows the language's rules, or None for any other function."""
    ours: Callable[..., Any]
    if function in OPERATOR_OF:
        name = OPERATOR_OF[function]
        rule = scalar_rules.ufunc if is_ufunc(function) else scalar_rules.operate
        rule = scalar_rules.on_python_floats if function in ON_PYTHON_FLOATS else rule
        ours, arity = partial(scalar_rules.extremum if function in (min, max) else rule, name), OPERATORS[name].arity
    elif cast := cast_of(function):
        ours, arity = (lambda value: scalar_rules.convert(value, *cast)), 1
    elif function is builtins.round:
        ours, arity = scalar_rules.rounded, 1
    else:
        return None
    own = builtins.round if function is MATH["round"] else function

    def call(*args: Any, **keywords: Any) -> Any:
        # The forms that a kernel lacks, such as `round(x, 3)`, are still of use in a `print`.
        in_the_language = not keywords and (len(args) == arity or function in (min, max))
        return ours(*args) if in_the_language else own(*args, **keywords)

    return call
