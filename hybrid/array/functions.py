"""The array library's functions as kernels, for Tensor's methods, NumPy's protocols and `ops`.

A function's arguments are the kernel's, so they mean what they would in a user's kernel: a number is left to run time
unless the translator asks for its value. Shapes and dtypes are checked while compiling, so a repeated call does little
more than look its kernel up.
"""

import inspect
import operator
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import cache, lru_cache, partial, reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hybrid.dispatch.kernel import LibraryKernel
from hybrid.dispatch.trees import leaves_of
from hybrid.errors import HybridError, ShapeError, user_span
from hybrid.frontends.arrays.primitives import Unsupported, compile_time, narrowed, rearranged
from hybrid.frontends.arrays.ufuncs import update
from hybrid.frontends.limits import DEEPEST_LOOP
from hybrid.frontends.script.intrinsics import OPERATOR_OF
from hybrid.ir.dtypes import FLOAT32, DType, is_supported, promote
from hybrid.runtime.arrays import Operand

Function = Callable[..., Any]

# The translator always needs these values. So they choose the kernel, which is quicker, and an array may hold them.
_SETTINGS = frozenset({"axis", "axes", "dtype", "keepdims", "pad_width", "reps", "shape"})
_SELECTORS = frozenset({"condition", "indices"})  # the parameters whose dtypes have no part in the result's
_CONSTANTS = (str, type, np.dtype)
_CHEAP_EXPONENTS = (1, 2, 3, 4, 0.5, -0.5, -1)  # those that the compiler turns into products and roots
MOST_JOINED = 32  # arrays by one kernel, which has a loop for each to compile
_signature = cache(inspect.signature)
Shape = tuple[int, ...]


@lru_cache(maxsize=4096, typed=True)
def kernel_for(
    name: str, function: Function, count: int, form: Function | None = None, rounding: Any = None, /, **settings: Any
) -> Function:
    """The kernel that calls `function` on `count` operands, by way of a `form` such as `in_place`.

    A float32 result is rounded to `rounding` if that is a 16-bit float. By default it is the operands' common dtype.
    """
    deciding = (1, 2) if function is np.where else tuple(range(count))
    call = partial(_rounded, partial(function, **settings), rounding or settings.get("dtype"), deciding)
    call = partial(form, call) if form else call

    def unary(x: Any) -> Any:
        return call(x)

    def binary(x: Any, y: Any) -> Any:
        return call(x, y)

    def ternary(x: Any, y: Any, z: Any) -> Any:
        return call(x, y, z)

    def several(*x: Any) -> Any:
        return call(*x)

    kernels: dict[int, Function] = {1: unary, 2: binary, 3: ternary}
    return LibraryKernel(name, kernels.get(count + (form is into), several))


# These, `as_array`, `shaped` and `reordered` are written in the kernel language.
def _rounded(function: Any, dtype: Any, deciding: Any, *operands: Any) -> Any:
    return narrowed(function(*operands), dtype, *[operands[place] for place in deciding if dtype is None])


def _with_keywords(function: Any, keywords: Any, *operands: Any) -> Any:
    return _partially_applied(function, keywords)(*operands)


@compile_time
def _partially_applied(function: Any, keywords: Any) -> Any:
    """The language has no `**`."""
    return partial(function, **keywords)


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


def runs_of(arrays: Sequence[Any]) -> list[Sequence[Any]]:
    """For joining many arrays in two rounds. Runs of like arrays share one kernel."""
    return [arrays[start : start + MOST_JOINED] for start in range(0, len(arrays), MOST_JOINED)]


def shaped(x: Any, like: Any, by: Any) -> Any:
    """Gives one of NumPy's functions the extents of an outline."""
    return by(x, like.shape[1:]) if by is np.tile else np.copy(by(np.asarray(x), like.shape[1:]))


def reordered(x: Any, order: Any) -> Any:
    return np.copy(rearranged(np.asarray(x), order))


def name_of(function: Function) -> str:
    while isinstance(function, partial):
        function = function.func
    return OPERATOR_OF.get(function) or function.__name__.lstrip("_")


def apply(function: Function, operands: Sequence[Any], form: Function | None = None, *out: Any) -> Any:
    """Calls a function that has no settings."""
    if function is np.power and type(exponent := operands[1]) in (int, float) and exponent in _CHEAP_EXPONENTS:
        return kernel_for("pow", _power, 1, form, exponent=exponent)(*out, operands[0])
    return kernel_for(name_of(function), function, len(operands), form)(*out, *operands)


def call(like: Any, definition: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Calls one of the library's definitions with NumPy's arguments. `like` is a Tensor among them."""
    name, parameters, count = _binding(definition, len(args), tuple(kwargs))
    operands, keywords, settings, dtypes = [], {}, {}, set()
    for place, (parameter, value) in enumerate(zip(parameters, (*args, *kwargs.values()), strict=True)):
        if place >= count and parameter in _SETTINGS and isinstance(known := setting(value), Hashable):
            settings[parameter] = known
            continue
        value = argument(like, value)
        if place < count:
            operands.append(value)
        else:
            keywords[parameter] = value
        if parameter not in _SELECTORS:
            leaves = leaves_of(value) if type(value) is tuple else (value,)
            dtypes.update([leaf.dtype for leaf in leaves if isinstance(leaf, Operand | np.ndarray | np.generic)])
    rounding: Any = _rounding(frozenset(dtypes)) if settings.get("dtype") is None else None
    if keywords:
        definition, operands = _taking_keywords(definition, **settings), [keywords, *operands]
        rounding, settings = rounding or settings["dtype"], {}
    return kernel_for(name, definition, len(operands), None, rounding, **settings)(*operands)


@lru_cache(maxsize=4096)
def _binding(definition: Function, count: int, keywords: tuple[str, ...]) -> tuple[str, list[str], int]:
    """The function's name, the parameter of each argument, and how many of them have to be passed by position."""
    name, signature = name_of(definition), _signature(definition)
    try:
        signature.bind(*range(count), **dict.fromkeys(keywords))
    except TypeError as error:
        remedy = f"It takes ({', '.join(signature.parameters)})."
        raise Unsupported(f"wrong arguments for {name}: {error}", user_span(), remedy) from None
    declared = [each for each in signature.parameters.values() if each.kind <= each.VAR_POSITIONAL]
    filled = [declared[min(place, len(declared) - 1)] for place in range(count)]
    by_position = count
    for place in reversed(range(count)):
        if filled[place].kind is not inspect.Parameter.POSITIONAL_OR_KEYWORD:
            break
        by_position = place if filled[place].name in _SETTINGS else by_position
    return name, [*(each.name for each in filled), *keywords], by_position


@lru_cache(maxsize=4096, typed=True)
def _taking_keywords(definition: Function, /, **settings: Any) -> Function:
    return partial(_with_keywords, partial(definition, **settings))


@cache
def _rounding(dtypes: frozenset[np.dtype[Any]]) -> DType:
    """What a float32 result stands for. It cannot have come from an operand that float32 does not hold."""
    narrow = [DType.of(dtype if dtype.isnative else dtype.newbyteorder()) for dtype in dtypes if dtype.itemsize <= 2]
    is_single = any(dtype.char in "fF" for dtype in dtypes)
    return FLOAT32 if is_single or not narrow else reduce(promote, narrow)


def argument(like: Any, value: Any) -> Any:
    """A short list of numbers may be a shape or some axes, so it stays a list, as it would in a kernel."""
    if isinstance(value, _CONSTANTS):
        return value
    if isinstance(value, tuple | list | range):
        leaves = leaves_of(value) if not isinstance(value, range) else value
        is_data = len(leaves) > DEEPEST_LOOP or (value != () and all(isinstance(leaf, bool) for leaf in leaves))
        if not (is_data and all(isinstance(leaf, int | float | complex | np.generic) for leaf in leaves)):
            return tuple([argument(like, item) for item in value])
    return operand(like, value)


def setting(value: Any) -> Any:
    """In a form that can be hashed."""
    if isinstance(value, Operand | np.ndarray):
        value = np.asarray(value).tolist()
    return tuple(map(setting, value)) if isinstance(value, tuple | list) else value


def operand(like: Any, value: Any) -> Any:
    """As NumPy takes it. A list, or another library's array, becomes a tensor `like` this one."""
    if value is None or isinstance(value, Operand | int | float | complex):
        return value
    if not isinstance(value, np.ndarray) and hasattr(value, "__dlpack__"):
        return like._of(value, None)
    array = np.asarray(value) if isinstance(value, tuple | list | range) else value
    require_supported(array)
    return array if array is value else like._of(array, None).to(like.device)


def require_supported(array: Any) -> None:
    if not isinstance(array, np.ndarray | np.generic) or isinstance(array, np.ma.MaskedArray | np.matrix):
        raise Unsupported(f"a {type(array).__name__} cannot be an operand", user_span(), "Give an array or a number.")
    dtype = array.real.dtype if array.dtype.kind == "c" else array.dtype
    if not (is_supported(dtype) or is_supported(dtype.newbyteorder())):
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
