"""What the library is built on: its registry, and the few functions that the translator knows by identity.

The bodies here are plain Python, which `k.interpret` runs. `script/primitives.py` translates them.

An operand such as `a * b` reaches a library function unevaluated, so `element` reads it with no tensor in between. It
stays so while it is in a parameter, as after `a = np.asarray(a)`, or is returned. Any other name computes it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numpy as np

from hybrid.errors import CompileError, ShapeError
from hybrid.frontends.element_types import ComplexType, element_type
from hybrid.ir.dtypes import DType, fits_in_place

F = TypeVar("F", bound=Callable[..., Any])

DEFINITIONS: dict[object, Callable[..., Any]] = {}  # by NumPy's function
METHODS: dict[str, Callable[..., Any]] = {}  # of arrays, by name
PRIMITIVES: set[object] = set()
COMPILE_TIME: set[object] = set()


class Unsupported(CompileError, ShapeError, TypeError):
    """A form of call, or a dtype, that the library lacks. Outside a compiled kernel it is left to NumPy."""


class AxisError(ShapeError, CompileError, IndexError):
    """NumPy's is a ValueError and an IndexError."""


class CastingError(ShapeError, CompileError, TypeError):
    """NumPy's is a TypeError."""


def implements(*functions: object, method: str = "") -> Callable[[F], F]:
    """Makes a function the meaning of some of NumPy's, and of an array method, in kernels and on Tensors."""

    def register(definition: F) -> F:
        DEFINITIONS.update(dict.fromkeys(functions, definition))
        if method:
            METHODS[method] = definition
        return definition

    return register


def implements_ufunc(ufunc: object) -> Callable[[F], F]:
    """`implements`, for a function of numbers that applies to each element."""

    def register(formula: F) -> F:
        DEFINITIONS[ufunc] = partial(elementwise, formula)
        return formula

    return register


def compile_time(function: F) -> F:
    """The translator runs this function as plain Python, so it may use all of Python and leaves no code.

    Its arguments must be known while compiling, except those annotated `axes.Index` or `axes.Integer`. There an
    integer that is not known comes as a symbol, which has `+ - * // %` and equals only what is surely the same.
    """
    COMPILE_TIME.add(function)
    return function


def primitive(function: F) -> F:
    """The translator has a handler for it, and does not read its text."""
    PRIMITIVES.add(function)
    return function


@compile_time
def unsupported(problem: str, remedy: str) -> None:
    raise Unsupported(problem, remedy=remedy)


@compile_time
def require_same_kind(result: Any, target: Any) -> None:
    """NumPy's rule for the dtypes of an update in place."""
    found, wanted = element_type(result), element_type(target)
    if not (isinstance(wanted, ComplexType) or (isinstance(found, DType) and fits_in_place(found, wanted))):
        remedy = "Use `//=` to divide integers, make the tensor's dtype wider, or cast with `x[...] = x / y`."
        problem = f"the result is {found}, so it cannot be put in place in a tensor of {wanted}"
        raise CastingError(problem, remedy=remedy)


@primitive
def require(condition: Any, problem: str, remedy: str, *shown: Any, if_reached: bool = False) -> None:
    """A ShapeError, with `shown` for each `{}`. If it cannot be decided while compiling, a ValueError as it runs.

    With `if_reached` it is always left until a user's kernel runs, which may never come to it.
    """
    if not condition:
        raise ValueError(problem) if if_reached else ShapeError(problem.format(*shown), remedy=remedy)


@primitive
def is_strict() -> bool:
    return True


@primitive
def is_python_int(value: Any) -> bool:
    return type(value) is int


@primitive
def is_array(value: Any) -> bool:
    """Whether it has an axis."""
    return bool(np.ndim(value))


@primitive
def from_parts(real: Any, imag: Any) -> Any:
    """A complex number whose parts keep their type, which `complex` would make Python's."""
    number = complex(real, imag)
    return np.result_type(real, 1j).type(number) if isinstance(real, np.generic) else number


@primitive
def memory_order(a: Any) -> tuple[int, ...]:
    """Its axes as they lie in memory, the outermost first."""
    return tuple(sorted(range(a.ndim), key=lambda axis: -abs(a.strides[axis])))


@primitive
def room(a: Any) -> Any:
    """A bound on the shape that does not depend on data, as that of `x[:i]` does."""
    return a.shape


@primitive
def source_of(a: Any) -> Any:
    """An array and a mask, where `a` is known to be what the one picks from the other. Otherwise None."""
    return None


@primitive
def is_often_over(room: Any, least: int) -> bool:
    """Whether to compile code that only long tensors need. It is known while compiling, from the sizes seen so far."""
    return bool(room > least)


@implements(np.zeros, np.empty)
@primitive
def zeros(shape: Any, dtype: Any = "float64", order: Any = "C") -> Any:
    return np.zeros(shape, element_type("float64" if dtype is None else dtype).numpy, order)


@primitive
def zeros_within(shape: Any, room: Any, dtype: Any) -> Any:
    return zeros(shape, dtype)


@primitive
def empty_within(shape: Any, room: Any, dtype: Any) -> Any:
    """For a caller that writes every element which is ever read."""
    return zeros(shape, dtype)


def empty(length: Any, dtype: Any) -> Any:
    return empty_within((length,), (length,), dtype)


@implements(np.astype, method="astype")
@primitive
def astype(a: Any, dtype: Any) -> Any:
    """Always a new array, or a number for a number. None keeps the dtype."""
    kind = element_type(np.asarray(a).dtype if dtype is None else dtype)
    if not isinstance(a, np.ndarray | np.generic):
        return np.array(a, kind.numpy)[()]  # Python's numbers must fit
    result = np.array([kind.convert(each) for each in a.flat], kind.numpy).reshape(a.shape)
    return result if isinstance(a, np.ndarray) else result[()]


@primitive
def narrowed(value: Any, dtype: Any, *operands: Any) -> Any:
    """A kernel computes 16-bit floats in float32. This rounds a result to them where NumPy's would be one."""
    return value


@primitive
def element(a: Any, at: Any) -> Any:
    """`a[at]` for an index that is in range, and may be shorter than the rank."""
    return a[at]


@primitive
def elementwise(formula: Callable[..., Any], *operands: Any) -> Any:
    """Applies a function of numbers to operands that broadcast."""
    args = [np.asarray(each) if isinstance(each, tuple | list) else each for each in operands]
    shape = np.broadcast_shapes(*map(np.shape, args))
    pairs = [(arg, np.broadcast_to(arg, shape) if isinstance(arg, np.ndarray) else None) for arg in args]
    items = [formula(*(arg if array is None else array[at] for arg, array in pairs)) for at in np.ndindex(shape)]
    if not items:
        sample = formula(*(arg if array is None else array.dtype.type(1) for arg, array in pairs))
        return np.empty(shape, np.asarray(sample).dtype)
    result = np.array(items).reshape(shape)
    # The layout decides the order of a sum.
    is_transposed = all(array.flags.f_contiguous for array in args if np.shape(array) == shape and shape)
    return (np.asfortranarray(result) if is_transposed and len(shape) > 1 else result)[()]


@primitive
def where(condition: Any, x: Any, y: Any, /) -> Any:
    x, y = (np.asarray(each) if isinstance(each, tuple | list) else each for each in (x, y))
    dtype = np.result_type(x, y)
    return np.where(condition, np.asarray(x, dtype), np.asarray(y, dtype))[()]


@primitive
def rearranged(a: Any, order: Any) -> Any:
    """A view that has these of the axes. None adds one of extent 1, and those that are left out have extent 1."""
    kept = [axis for axis in order if axis is not None]
    view = a.transpose(*kept, *(axis for axis in range(a.ndim) if axis not in kept)) if a.ndim else a
    return view[(*(None if axis is None else slice(None) for axis in order), ..., *[0] * (a.ndim - len(kept)))]


@primitive
def remapped(a: Any, shape: Any, locate: Any, *settings: Any) -> Any:
    """A read-only view, whose element `at` is `a[locate(at, *settings)]`. `locate` is a `compile_time` function."""
    raise Unsupported("only NumPy's own function gives this view")


@implements(np.lib.stride_tricks.as_strided)
def _as_strided(x: Any, shape: Any = None, strides: Any = None, writeable: Any = True) -> Any:
    shape, strides = x.shape if shape is None else shape, x.strides if strides is None else strides
    require(len(shape) == len(strides), "the shape and the strides differ in length", "Give a stride for each axis.")
    return strided(x, shape, strides)


@primitive
def strided(a: Any, shape: Any, strides: Any) -> Any:
    return np.lib.stride_tricks.as_strided(a, shape, strides)


@primitive
def standing_for(copy: Any, a: Any) -> Any:
    """`copy`, where NumPy gives a view of `a`. A write that could tell the two apart is refused."""
    raise Unsupported("only NumPy's own function gives this view")


@implements(np.reshape)
@primitive
def reshape(a: Any, shape: Any) -> Any:
    return np.reshape(a, shape)


@implements(np.ravel, method="ravel")
@primitive
def ravel(a: Any) -> Any:
    return np.ravel(a)


@implements(np.broadcast_to)
@primitive
def broadcast_to(array: Any, shape: Any) -> Any:
    return np.broadcast_to(array, shape)
