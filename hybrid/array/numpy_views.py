"""The NumPy functions that give views, on Tensors.

A kernel returns a copy of a view. So the library's definitions of these run as plain Python, where they come down to
indexing and to the few steps here.
"""

import inspect
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from hybrid.array.functions import Function, integers, launch, name_of, setting
from hybrid.array.views import Broadcast
from hybrid.errors import CompileError, user_span
from hybrid.frontends.arrays import axes, subscripts
from hybrid.frontends.arrays.catalogue import DEFINITIONS
from hybrid.frontends.arrays.primitives import Unsupported
from hybrid.frontends.arrays.views import VIEWS, axes_of_window
from hybrid.runtime.buffers import Array

_signature = cache(inspect.signature)


class Restrided(NamedTuple):
    """The step to a view that one of NumPy's functions makes by choosing strides. A trace cannot write through it."""

    function: Function
    settings: tuple[Any, ...]
    is_dynamic: bool = False

    def of(self, array: Array) -> Any:
        return self.function(array, *self.settings).view(type=type(array))

    def read(self, whole: Any) -> Any:
        return launch(name_of(self.function), _copy_of, whole, view=self.function, settings=self.settings)

    def write(self, whole: Any, view: Any) -> None:
        problem = f"the result of {name_of(self.function)} is read-only here"
        raise CompileError(problem, user_span(), "Write to a `.copy()` of it.")


def _copy_of(x: Any, view: Any, settings: Any) -> Any:
    return np.copy(view(x, *settings))


def _einsum(x: Any, notation: Any) -> Any:
    return np.einsum(notation, x)


def _restrided(a: Any, function: Function, added: int, *settings: Any) -> Any:
    """The function puts `added` axes last. Those in the settings count from the start, so they also suit pairs."""
    step = Restrided(function, setting(settings))
    return np.moveaxis(a.pairs.viewed(step), -1 - added, -1).as_complex() if a.dtype.kind == "c" else a.viewed(step)


def _diagonal(a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1) -> Any:
    return _restrided(a, np.diagonal, 1, offset, *axes.normalized_axes((axis1, axis2), a.ndim))


def _windows(x: Any, window_shape: Any, axis: Any = None) -> Any:
    window = integers("sliding_window_view", "window", window_shape)
    return _restrided(x, sliding_window_view, len(window), window, axes_of_window(setting(axis), x.ndim, len(window)))


def _only_relabels(notation: Any = None, *operands: Any) -> bool:
    """Whether `einsum` sums nothing."""
    if len(operands) != 1 or not isinstance(notation, str):
        return False
    inputs, output = subscripts.parsed(notation, (np.ndim(operands[0]),))
    return bool(output) and not subscripts.summed(inputs, output)


_STEPS: dict[object, Function] = {
    np.reshape: lambda a, shape: a.reshape(shape),
    np.real: lambda val: val.real,
    np.imag: lambda val: val.imag,
    np.ravel: lambda a: a.ravel(),
    np.squeeze: lambda a, axis=None: a.squeeze(setting(axis)),
    np.expand_dims: lambda a, axis: a.expand_dims(setting(axis)),
    np.transpose: lambda a, axes=None: a.transpose(setting(axes)),
    np.swapaxes: lambda a, axis1, axis2: a.swapaxes(axis1, axis2),
    np.moveaxis: lambda a, source, destination: a.transpose(axes.movement(source, destination, a.ndim)),
    np.broadcast_to: lambda array, shape: array.viewed(Broadcast(integers("broadcast_to", "shape", shape))),
    np.diagonal: _diagonal,
    sliding_window_view: _windows,
    np.einsum: lambda notation, a, optimize=False: a.viewed(Restrided(_einsum, (notation,))),
}
_STEP_FOR = {DEFINITIONS[function]: step for function, step in _STEPS.items()}


def is_view(definition: Function | None, args: Sequence[Any] = ()) -> bool:
    if definition is DEFINITIONS[np.einsum]:
        return _only_relabels(*args)
    return definition in _STEP_FOR or definition in VIEWS


def call(definition: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if step := _STEP_FOR.get(definition):
        with suppress(TypeError):  # an argument such as `order`
            return step(*args, **kwargs)
    try:
        _signature(definition).bind(*args, **kwargs)
    except TypeError as error:
        raise Unsupported(f"wrong arguments for {name_of(definition)}: {error}", user_span()) from None
    return definition(*args, **kwargs)
