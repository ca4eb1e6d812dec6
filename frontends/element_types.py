"""The dtypes that a hybrid function sees: the IR's, and the two complex ones, which the IR holds as pairs of floats."""

from enum import Enum
from typing import Any

import numpy as np

from hybrid.ir.dtypes import FLOAT32, FLOAT64, DType, promote


class ComplexType(Enum):
    COMPLEX64 = "complex64"
    COMPLEX128 = "complex128"

    def __init__(self, spelling: str) -> None:
        self.numpy: np.dtype[Any] = np.dtype(spelling)
        self.size = self.numpy.itemsize
        self.is_float = self.is_integer = self.is_signed = self.is_half = False

    def __str__(self) -> str:
        return str(self.value)

    def convert(self, value: Any) -> Any:
        return self.numpy.type(value)


ElementType = DType | ComplexType


def element_type(spelling: Any) -> ElementType:
    """`DType.of`, with the complex dtypes too."""
    if isinstance(spelling, DType | ComplexType):
        return spelling
    if type(spelling).__module__.startswith("numba."):
        spelling = str(spelling)
    try:
        return DType.of(spelling)
    except ValueError:
        return ComplexType(np.dtype(spelling).name)


def part_of(dtype: ElementType) -> DType:
    """That of its real part."""
    return dtype if isinstance(dtype, DType) else FLOAT32 if dtype is ComplexType.COMPLEX64 else FLOAT64


def complex_of(part: DType) -> ComplexType:
    """The least that holds it."""
    return ComplexType.COMPLEX64 if promote(part, FLOAT32) is FLOAT32 else ComplexType.COMPLEX128


def promoted(first: ElementType, second: ElementType) -> ElementType:
    part = promote(part_of(first), part_of(second))
    return part if isinstance(first, DType) and isinstance(second, DType) else complex_of(part)
