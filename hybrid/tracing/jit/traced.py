"""What a function is given in place of its arrays while it is traced."""

import math
from typing import Any, NoReturn, Protocol

import numpy as np

from hybrid.array.tensor import Tensor
from hybrid.errors import CompileError, user_span
from hybrid.runtime.cuda.device import Device
from hybrid.tracing.jit.nodes import Value


class _Recorder(Protocol):
    device: Device | None


class Traced(Tensor):
    """A Tensor with a shape and a dtype, but no data."""

    argument_id: int | None = None  # of the array that it stands for while the function is traced

    def __init__(self, value: Value, recorder: _Recorder, is_scalar: bool = False) -> None:
        self._value, self._recorder = value, recorder
        self._is_scalar = is_scalar  # among NumPy arrays, its kernel gives it as a NumPy scalar

    @property
    def shape(self) -> tuple[int, ...]:
        return self._value.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._value.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def device(self) -> str:
        return str(self._recorder.device or "cpu")

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def settle(self, device: Device | None) -> None:
        """It is wherever its graph runs."""

    def set_data(self, data: Any) -> "Traced":
        """An argument may be a Parameter."""
        self[...] = data
        return self

    def storage(self) -> NoReturn:
        remedy = (
            "A graph is traced once and run on many values, so Python cannot look at them. Choose with `ops.Select`, "
            "move this into a kernel or a pyfunc, or do it outside the traced function."
        )
        raise CompileError("Python asks for the contents of a traced tensor", user_span(), remedy)

    def __repr__(self) -> str:
        return f"Tensor(<traced>, shape={self.shape}, dtype={self.dtype})"


def value_of(traced: Traced, recorder: object) -> Value:
    if traced._recorder is not recorder:
        remedy = "Return it from the function that made it, and pass it in as an argument."
        raise CompileError("this tensor was left over from tracing another call", user_span(), remedy)
    return traced._value


def is_scalar(traced: Traced) -> bool:
    return traced._is_scalar
