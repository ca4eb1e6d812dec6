"""What `UserDefined`, `Custom` and `CustomOp` have in common: one way in, and the types of a kernel's results."""

import ast
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, islice, product, zip_longest
from typing import Any

import numpy as np

from hybrid.array.tensor import Tensor
from hybrid.dispatch.arguments import ArrayType
from hybrid.dispatch.call import INTERCEPTOR, handler_for
from hybrid.dispatch.kernel import Kernel, bind, is_symbolic, result_types, with_attributes
from hybrid.errors import ShapeError, user_span
from hybrid.frontends.element_types import element_type
from hybrid.frontends.signature import identity_of
from hybrid.ir.dtypes import DType
from hybrid.runtime.bounded import BoundedCache
from hybrid.tracing.rules import GradientRule

Types = ArrayType | tuple[ArrayType, ...]
_ARRAYS = (Tensor, np.ndarray)
_MOST_SIGNATURES = 256
_ANY_EXTENT = 8
_RANKS = (1, 2, 3, 4, 5, 0)
_MOST_TRIES = 1500


class Operator:
    # The cache lives outside `__dict__`, so it is no part of a pickle, a copy, or what a trace depends on.
    __slots__ = ("__dict__", "__weakref__", "_agreed")
    _agreed: BoundedCache[Hashable, tuple[Callable[[], bool], object]]

    bprop: Callable[..., Any] | None = None

    def get_bprop(self) -> Callable[..., Any] | None:
        """`bprop(*inputs, out, dout)`, which gives the inputs' gradients in place of the automatic ones."""
        return self.bprop

    def __call__(self, /, *inputs: Any, **attrs: Any) -> Any:
        if handler := handler_for(inputs, attrs):
            return handler(self, inputs, attrs)
        if INTERCEPTOR.get() is None or (bprop := self.get_bprop()) is None:
            return self._run(*inputs, **attrs)
        return GradientRule(self._title(), partial(self._run, **attrs), bprop, user_span())(*inputs)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    def _title(self) -> str:
        raise NotImplementedError

    def _run(self, /, *inputs: Any, **attrs: Any) -> Any:
        raise NotImplementedError

    def _require_declared(
        self, kernel: Kernel, args: Sequence[Any], kwargs: Mapping[str, Any], check: Callable[[Types], None]
    ) -> None:
        """Gives `check` what a call would make, before it is made, unless one like it has passed."""
        key = id(kernel), _signature(args), (kwargs and _signature([*kwargs.items()])) or ()
        try:
            if (agreed := self._agreed.get(key)) and agreed[0]():
                return
        except AttributeError:
            self._agreed = BoundedCache(_MOST_SIGNATURES)
        if not is_symbolic(call := bind(kernel, args, kwargs)):
            types, translation = result_types(call, compiled=INTERCEPTOR.get() is None)
            check(types)
            constants = [leaf for leaf in call.leaves if not hasattr(leaf, "shape")]  # which keeps their ids in use
            self._agreed[key] = translation.is_current, (kernel, constants)


def _signature(values: Sequence[Any]) -> Hashable:
    return tuple([(x.shape, x.dtype) if isinstance(x, _ARRAYS) else _other(x) for x in values])


def _other(value: Any) -> Hashable:
    if isinstance(value, tuple | list | dict):
        return type(value), _signature([*value.items()] if isinstance(value, dict) else value)
    return (tuple(value.shape), value.dtype) if hasattr(value, "__dlpack__") else identity_of(value)


def shapes_of(inputs: Sequence[Any]) -> tuple[Any, ...]:
    """What `infer_shape` is given for a call. A list of inputs is one nested entry, and a number has rank 0."""
    return tuple(shapes_of(each) if isinstance(each, tuple | list) else getattr(each, "shape", ()) for each in inputs)


def dtypes_of(inputs: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(dtypes_of(each) if isinstance(each, tuple | list) else _dtype_of(each) for each in inputs)


def _dtype_of(value: Any) -> Any:
    return value.dtype if hasattr(value, "dtype") else np.asarray(value).dtype


def _stand_in(shape: Any, dtype: Any) -> Any:
    """An array that takes no memory. A nested entry stands for a tuple of inputs."""
    try:
        if isinstance(dtype, tuple | list):
            return tuple(_stand_in(shape, each) for each in dtype)
        if any(isinstance(item, tuple | list) for item in shape):
            return tuple(_stand_in(each, dtype) for each in shape)
        return np.broadcast_to(np.zeros((), element_type(dtype).numpy), tuple(shape))
    except (TypeError, ValueError):
        remedy = f"Give a tuple of extents, and one of {', '.join(map(str, DType))}."
        raise ShapeError(f"no input can have the shape {shape!r} and the dtype {dtype!r}", remedy=remedy) from None


def _first_that_fits(kernel: Kernel, candidates: Iterator[Sequence[Any]], attributes: Mapping[str, Any]) -> Types:
    errors: list[Exception] = []
    for arrays in candidates:
        try:
            return result_types(bind(kernel, *with_attributes(kernel, arrays, {}, attributes)))[0]  # type: ignore[no-any-return]
        except Exception as error:  # a traced function may raise anything at an input of the wrong rank
            errors.append(error)
    raise errors[0]


def given_shapes(kernel: Kernel, shapes: Sequence[Any], attributes: Mapping[str, Any]) -> Types:
    """An integer dtype is accepted nearly everywhere, as data and as indices."""
    candidates = ([_stand_in(shape, dtype) for shape in shapes] for dtype in ("float32", "int32"))
    return _first_that_fits(kernel, candidates, attributes)


def given_dtypes(kernel: Kernel, dtypes: Sequence[Any], attributes: Mapping[str, Any]) -> Types:
    """The ranks are not given, so they are searched for. An input indexed as `x[i, j]` starts with that rank."""
    tree = kernel.hybrid_source.tree
    indexed = {
        node.value.id: len(node.slice.elts)
        for node in ast.walk(tree)
        if isinstance(node, ast.Subscript) and isinstance(node.value, ast.Name) and isinstance(node.slice, ast.Tuple)
    }
    names = [parameter.arg for parameter in (*tree.args.posonlyargs, *tree.args.args)]
    guesses = [indexed.get(name) for name, _ in zip_longest(names[: len(dtypes)], dtypes)]
    alike = ([rank if guess is None else guess for guess in guesses] for rank in _RANKS)
    every = product(*(_RANKS if guess is None else [guess] for guess in guesses))
    ranks = islice(chain(alike, every), _MOST_TRIES)
    return _first_that_fits(
        kernel,
        ([_stand_in((_ANY_EXTENT,) * n, dtype) for n, dtype in zip(each, dtypes, strict=True)] for each in ranks),
        attributes,
    )
