"""The names of MindSpore's that differ from hybrid's own."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

import hybrid
from hybrid.array.functions import integers
from hybrid.nn import initial_values
from hybrid.tracing.jit.jit import jit as traced

__version__ = "2.1.0"

ParameterTuple = tuple[hybrid.Tensor, ...]


class Placeholder(NamedTuple):
    """What `Cell.set_inputs` is told to expect. None stands for an extent that varies."""

    shape: Sequence[int | None] | None
    dtype: Any


def initializer(init: Any, shape: Any = None, dtype: Any = "float32") -> hybrid.Tensor:
    extents = integers("initializer", "shape", np.shape(init) if shape is None else shape)
    return initial_values("tensor", init, extents, math.prod(extents[1:] or extents), dtype)


def set_seed(seed: int) -> None:
    np.random.seed(seed)


class _Copying(type):
    """A class that makes, and recognises, hybrid's own Tensors."""

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, hybrid.Tensor)

    def __getattr__(cls, name: str) -> Any:
        return getattr(hybrid.Tensor, name)


class Tensor(metaclass=_Copying):
    """Copies a NumPy array, as MindSpore's does. Only `from_numpy` shares one."""

    def __new__(cls, input_data: Any = None, dtype: Any = None, shape: Any = None, init: Any = None) -> Any:
        if input_data is None:
            return Placeholder(shape, dtype) if init is None else initializer(init, shape, dtype)
        tensor = hybrid.Tensor(input_data, dtype)
        return tensor if isinstance(input_data, hybrid.Tensor) else hybrid.Tensor(tensor.asnumpy().copy())


def jit(fn: Callable[..., Any] | None = None, *hints: object, **named_hints: object) -> Any:
    """`hybrid.jit`, with or without MindSpore's options, which do not change the answer."""
    return traced if fn is None else traced(fn)
