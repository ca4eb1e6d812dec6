"""The array library's functions as kernels, for Tensor's methods, NumPy's protocols and `ops`.

A function's operands are the kernel's arguments. Its settings, such as an axis, are compiled in. Shapes and dtypes are
checked while compiling, so a repeated call does little more than look its kernel up.
"""

import inspect
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hybrid.dispatch.kernel import LibraryKernel
from hybrid.errors import HybridError, ShapeError, user_span
from hybrid.frontends.arrays.catalogue import DEFINITIONS
from hybrid.frontends.arrays.primitives import Unsupported, narrowed, rearranged
from hybrid.frontends.arrays.ufuncs import update
from hybrid.frontends.script.intrinsics import OPERATOR_OF
from hybrid.ir.dtypes import DType, is_supported
from hybrid.runtime.arrays import Operand

Function = Callable[..., Any]

_SETTINGS = frozenset({"axis", "ddof", "dtype", "keepdims", "ord", "reps"})
_CHEAP_EXPONENTS = (1, 2, 3, 4, 0.5, -0.5, -1)  # those that the compiler turns into products and roots
_DECIDE_DTYPE = {DEFINITIONS[np.where]: (1, 2), DEFINITIONS[np.take]: (0,)}  # elsewhere every operand does
_signature = cache(inspect.signature)
Shape = tuple[int, ...]


@lru_cache(maxsize=4096, typed=True)
def kernel_for(name: str, function: Function, count: int, form: Function | None = None, **settings: Any) -> Function:
    """The kernel that calls `function` on `count` operands, by way of a `form` such as `in_place`."""
    deciding = _DECIDE_DTYPE.get(DEFINITIONS.get(function, function), tuple(range(count)))
    call = partial(_rounded, partial(function, **settings), settings.get("dtype"), deciding)
    call = partial(form, call) if form else call

    def unary(x: Any) -> Any:
        return call(x)

    def binary(x: Any, y: Any) -> Any:
        return call(x, y)

    def several(*x: Any) -> Any:
        return call(*x)

    kernels: dict[int, Function] = {1: unary, 2: binary}
    return LibraryKernel(name, kernels.get(count + (form is into), several))


# These, `as_array`, `shaped` and `reordered` are written in the kernel language.
def _rounded(function: Any, dtype: Any, deciding: Any, *operands: Any) -> Any:
    return narrowed(function(*operands), dtype, *[operands[place] for place in deciding])


def in_place(function: Any, *operands: Any) -> Any:
    return update(operands[0], function(*operands))


def into(function: Any, out: Any, *operands: Any) -> Any:
    return update(out, function(*operands))


def _power(x: Any, exponent: Any) -> Any:
    return np.power(x, exponent)


def as_array(function: Any, *operands: Any) -> Any:
    """The form of every operator's kernel: a result of rank 0 is an array, where NumPy's is a scalar."""
    return np.asarray(function(*operands))


def launch(name: str, function: Function, *operands: Any, **settings: Any) -> Any:
    return kernel_for(name, function, len(operands), as_array, **settings)(*operands)


def shaped(x: Any, like: Any, by: Any) -> Any:
    """Gives one of NumPy's functions the extents of an outline."""
    return by(x, like.shape[1:]) if by is np.tile else np.copy(by(np.asarray(x), like.shape[1:]))


def reordered(x: Any, order: Any) -> Any:
    return np.copy(rearranged(np.asarray(x), order))


def name_of(function: Function) -> str:
    return OPERATOR_OF.get(function) or function.__name__.lstrip("_")


def apply(function: Function, operands: Sequence[Any], form: Function | None = None, *out: Any) -> Any:
    """Calls a function that has no settings."""
    if function is np.power and type(exponent := operands[1]) in (int, float) and exponent in _CHEAP_EXPONENTS:
        return kernel_for("pow", _power, 1, form, exponent=exponent)(*out, operands[0])
    return kernel_for(name_of(function), function, len(operands), form)(*out, *operands)


def call(like: Any, definition: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Calls one of the library's definitions with NumPy's arguments. `like` is a Tensor among them."""
    name, signature = name_of(definition), _signature(definition)
    try:
        given = signature.bind(*args, **kwargs).arguments
    except TypeError as error:
        remedy = f"It takes ({', '.join(signature.parameters)})."
        raise Unsupported(f"wrong arguments for {name}: {error}", user_span(), remedy) from None
    settings = {key: setting(given.pop(key)) for key in sorted(_SETTINGS.intersection(given))}
    if isinstance(parts := given.get("arrays"), tuple | list):
        operands = [tuple([operand(like, part) for part in parts])]
    else:
        operands = [operand(like, given.get(key)) for key in signature.parameters if key not in _SETTINGS]
    return kernel_for(name, definition, len(operands), **settings)(*operands)


def setting(value: Any) -> Any:
    """In a form that can be hashed."""
    if isinstance(value, Operand | np.ndarray):
        value = np.asarray(value).tolist()
    return tuple(map(setting, value)) if isinstance(value, tuple | list) else value


def operand(like: Any, value: Any) -> Any:
    """As NumPy takes it. A list, or another library's array, becomes a tensor `like` this one."""
    if value is None or isinstance(value, Operand | int | float):
        return value
    if not isinstance(value, np.ndarray) and hasattr(value, "__dlpack__"):
        return like._of(value, None)
    array = np.asarray(value) if isinstance(value, tuple | list | range) else value
    require_supported(array)
    return array if array is value else like._of(array, None).to(like.device)


def require_supported(array: Any) -> None:
    if not isinstance(array, np.ndarray | np.generic) or isinstance(array, np.ma.MaskedArray | np.matrix):
        raise Unsupported(f"a {type(array).__name__} cannot be an operand", user_span(), "Give an array or a number.")
    if not (is_supported(array.dtype) or is_supported(array.dtype.newbyteorder())):
        remedy = f"Use one of {', '.join(map(str, DType))}."
        raise Unsupported(f"a kernel does not support the dtype {array.dtype}", user_span(), remedy)


def numbers_of(data: Any, dtype: Any) -> NDArray[Any]:
    """With no dtype, Python's floats become float32."""
    try:
        array = np.asarray(data)
        if dtype is not None and not hasattr(data, "dtype") and _holds_numbers(array):
            # Python's numbers are converted one by one, so that an int stays exact or raises OverflowError.
            kind = DType.of(dtype)
            array = np.asarray(data, kind.numpy if kind.is_integer else "float64" if array.dtype == object else None)
        if dtype is None:
            dtype = "float32" if array.dtype == np.float64 and not hasattr(data, "dtype") else array.dtype
        if array.dtype.kind in "biufV" and not isinstance(data, np.ma.MaskedArray):
            return array.astype(DType.of(dtype).numpy, copy=False)
    except (TypeError, ValueError) as error:
        if isinstance(error, HybridError):
            raise
    problem = f"cannot make a Tensor of dtype {dtype} from {type(data).__name__} data"
    raise ShapeError(problem, remedy=f"Give a regular array of numbers, and one of {', '.join(map(str, DType))}.")


def _holds_numbers(array: NDArray[Any]) -> bool:
    """NumPy keeps an int of more than 64 bits as an object."""
    if array.dtype == object:
        return all(isinstance(each, int | float) for each in array.flat)
    return array.dtype.kind in "biuf"


def dtype_of(name: str, spelling: Any) -> DType:
    try:
        return _known_dtype(spelling)
    except (TypeError, ValueError):
        remedy = f"Use one of {', '.join(map(str, DType))}."
        raise ShapeError(f"{name} does not support the dtype {spelling}", remedy=remedy) from None


_known_dtype = lru_cache(maxsize=64, typed=True)(DType.of)


def integers(name: str, role: str, value: Any) -> Shape:
    """From one integer or several."""
    items = setting(value)
    try:
        return tuple(map(operator.index, items if isinstance(items, Iterable) else (items,)))
    except TypeError:
        raise ShapeError(f"the {role} of {name} is {value!r}", remedy="Give an integer or a tuple of them.") from None


def broadcast(name: str, shapes: Sequence[Shape]) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        problem = f"{name} cannot broadcast the shapes {' and '.join(map(str, shapes))}"
        raise ShapeError(problem, remedy="Counting from the last axis, extents must be equal or 1.") from None


def require_broadcast(name: str, shape: Shape, target: Shape) -> None:
    pairs = zip(shape[::-1], target[::-1], strict=False)
    if len(shape) > len(target) or any(own not in (1, wanted) for own, wanted in pairs):
        remedy = "Counting from the last axis, each extent must be the same or 1."
        raise ShapeError(f"{name} cannot broadcast the shape {shape} to {target}", remedy=remedy)


@lru_cache(maxsize=1024)
def outline(shape: Shape) -> NDArray[Any]:
    """An empty array that has these extents after its first.

    A kernel is compiled anew for each integer that sets a shape, but soon serves a whole band of an array's extents.
    """
    try:
        return np.empty((0, *shape), bool)
    except ValueError:
        raise ShapeError(f"no tensor can have the shape {shape}", remedy="Use extents from 0 up.") from None


def broadcast_copy(x: Any, shape: Any) -> Any:
    """An extent of -1 keeps the input's."""
    given = integers("broadcast_to", "shape", shape)
    own = (-1,) * (len(given) - x.ndim) + x.shape
    target = tuple(kept if extent == -1 else extent for extent, kept in zip(given, own, strict=False))
    return launch("broadcast_to", shaped, x, outline(target), by=np.broadcast_to)
