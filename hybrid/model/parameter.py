"""A tensor that belongs to a model."""

from typing import Any, Self

import numpy as np

from hybrid.array.tensor import Tensor
from hybrid.dispatch.call import INTERCEPTOR
from hybrid.errors import ShapeError
from hybrid.runtime.cuda.array import device_of, moved


class Parameter(Tensor):
    """Owns a copy of its values. A graph reads them on each call, so it sees every change."""

    __module__ = "hybrid"  # the name that pickles store, which must not move
    owns_memory = True

    def __init__(self, default_input: Any, name: str | None = None, requires_grad: bool = True) -> None:
        super().__init__(Tensor(default_input).storage().copy())
        self.name, self.requires_grad = name, requires_grad
        self._name_depth = -1 if name is None else 0

    @property
    def data(self) -> Self:
        return self

    def value(self) -> Self:
        return self

    def set_data(self, data: Any, slice_shape: bool = False) -> Self:
        """Takes a copy, in the parameter's own dtype. A number fills it. Only `slice_shape` lets the shape change."""
        new = data if isinstance(data, Tensor) else Tensor(data, self.dtype)
        shape = self.shape if isinstance(data, int | float) else new.shape
        is_traced = INTERCEPTOR.get() is not None
        if shape != self.shape and (is_traced or not slice_shape):
            problem = f"the parameter {self.name} has the shape {self.shape}, but is given {shape}"
            raise ShapeError(problem, remedy="Give the same shape, or pass slice_shape=True outside any graph.")
        if is_traced:
            self[...] = new  # a node of the graph, so that it happens on every call
        elif new.device == "cpu":
            values = np.array(np.broadcast_to(new.asnumpy(), shape), self.dtype, order="C")
            self._array = moved(values, device_of(self._array))
        else:  # it follows a value that is on a GPU, which a training step has just made
            self._array = Tensor(new, self.dtype).storage().copy()
        return self

    def clone(self) -> Self:
        return type(self)(self, self.name, self.requires_grad)

    def name_after(self, path: str, depth: int) -> None:
        """Takes its name from the outermost cell that holds it, `depth` cells up. A name given at depth 0 stays."""
        if depth > self._name_depth:
            self.name, self._name_depth = path, depth

    def __repr__(self) -> str:
        details = f"shape={self.shape}, dtype={self.dtype}, requires_grad={self.requires_grad}"
        return f"Parameter(name={self.name!r}, {details})"
