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
from hybrid.frontends.arrays import axes
from hybrid.frontends.arrays.catalogue import DEFINITIONS
from hybrid.frontends.arrays.primitives import Unsupported
from hybrid.frontends.arrays.views import VIEWS
from hybrid.runtime.buffers import Array

_signature = cache(inspect.signature)


class Restrided(NamedTuple):
    """The step to a read-only view that one of NumPy's functions makes by choosing strides."""

    function: Function
    settings: tuple[Any, ...]
    is_dynamic: bool = False

    def of(self, array: Array) -> Any:
        return self.function(array, *self.settings).view(type=type(array))

    def read(self, whole: Any) -> Any:
        return launch(self.function.__name__, _copy_of, whole, view=self.function, settings=self.settings)

    def write(self, whole: Any, view: Any) -> None:
        problem = f"the result of {self.function.__name__} is read-only"
        raise CompileError(problem, user_span(), "Write to a `.copy()` of it.")


def _copy_of(x: Any, view: Any, settings: Any) -> Any:
    return np.copy(view(x, *settings))


def _restrided(a: Any, function: Function, *settings: Any) -> Any:
    return a.viewed(Restrided(function, setting(settings)))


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
    np.diagonal: lambda a, offset=0, axis1=0, axis2=1: _restrided(a, np.diagonal, offset, axis1, axis2),
    sliding_window_view: lambda x, window_shape, axis=None: _restrided(x, sliding_window_view, window_shape, axis),
}
_STEP_FOR = {DEFINITIONS[function]: step for function, step in _STEPS.items()}


def is_view(definition: Function | None) -> bool:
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
