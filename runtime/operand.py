"""What dispatch knows of a Tensor, whose own methods are calls of kernels."""

from typing import Any

import numpy as np

from hybrid.runtime.cuda.array import Storage
from hybrid.runtime.cuda.interface import Device


class Operand:
    """The base of Tensor. It may have a shape and a dtype, but no memory."""

    has_memory = True
    is_weak = False  # it stands for a Python number, and takes the dtype of the tensors that it meets
    is_scalar = False  # NumPy would have a scalar in its place, so `+=` gives a new one

    @property
    def shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    @property
    def dtype(self) -> np.dtype[Any]:
        raise NotImplementedError

    @property
    def device(self) -> str:
        raise NotImplementedError

    def storage(self) -> Storage:
        raise NotImplementedError

    def settle(self, device: Device | None) -> None:
        raise NotImplementedError

    @staticmethod
    def wrap(array: Storage, is_scalar: bool = False) -> Any:
        """A plain Tensor of a result, with nothing checked."""
        raise NotImplementedError
