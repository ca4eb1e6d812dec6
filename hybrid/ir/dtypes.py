"""Element types, and the one definition of how a value converts between them."""

import math
from enum import Enum
from functools import cached_property
from typing import Any

import numpy as np

Number = bool | int | float


class DType(Enum):
    BOOL = "bool"
    INT8 = "int8"
    INT16 = "int16"
    INT32 = "int32"
    INT64 = "int64"
    UINT8 = "uint8"
    UINT16 = "uint16"
    UINT32 = "uint32"
    UINT64 = "uint64"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    FLOAT32 = "float32"
    FLOAT64 = "float64"

    def __init__(self, spelling: str) -> None:
        self.size: int = 2 if spelling == "bfloat16" else np.dtype(spelling).itemsize
        self.is_float: bool = "float" in spelling
        self.is_integer: bool = "int" in spelling
        self.is_signed: bool = spelling.startswith("int")
        self.is_half: bool = self.is_float and self.size == 2

    def __str__(self) -> str:
        return str(self.value)

    __hash__ = object.__hash__  # members are unique, and Enum's own is a Python function

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        kind: Any = str(self)
        if self is DType.BFLOAT16:
            import ml_dtypes  # it takes longer to load than the whole of a warm start

            kind = ml_dtypes.bfloat16
        dtype: np.dtype[Any] = np.dtype(kind)
        return dtype

    @classmethod
    def of(cls, spelling: Any) -> "DType":
        """From anything that NumPy takes for a dtype. Raises TypeError or ValueError for the unsupported."""
        if spelling is None:
            raise TypeError("None is not a dtype")
        if isinstance(spelling, cls):
            return spelling
        if isinstance(spelling, str) and spelling == "bfloat16":  # NumPy knows the name only once ml_dtypes is loaded
            return cls.BFLOAT16
        dtype = np.dtype(spelling)
        return _NUMPYS_OWN.get(dtype) or cls(dtype.name)  # NumPy is slow to spell a name

    @cached_property
    def limits(self) -> tuple[Number, Number]:
        """The lowest and highest finite values."""
        if self.is_float:
            highest = float.fromhex("0x1.fep127") if self is DType.BFLOAT16 else float(np.finfo(self.numpy).max)
            return -highest, highest
        if self.is_integer:
            info = np.iinfo(self.numpy)
            return int(info.min), int(info.max)
        return False, True

    def holds(self, value: Number) -> bool:
        """Whether the value is within range. It may still be rounded."""
        if self.is_float and isinstance(value, float) and not math.isfinite(value):
            return True
        lowest, highest = self.limits
        return lowest <= value <= highest

    def convert(self, value: Any) -> Any:
        """The NumPy scalar that a cast gives: integers wrap, floats truncate and saturate, and NaN becomes 0."""
        if type(value) is self.numpy.type:
            return value
        number = value.item() if isinstance(value, np.generic) else value
        if self.is_integer:
            lowest, highest = self.limits
            if isinstance(number, float):
                number = 0 if math.isnan(number) else int(min(max(number, lowest), highest))
            return self.numpy.type((int(number) - lowest) % 2 ** (8 * self.size) + lowest)
        with np.errstate(all="ignore"):
            if self is DType.BFLOAT16:
                return self.numpy.type(_round_to_odd(number))
            return np.asarray(number).astype(self.numpy)[()]


BOOL, INT32, INT64, FLOAT32, FLOAT64 = DType.BOOL, DType.INT32, DType.INT64, DType.FLOAT32, DType.FLOAT64
_NUMPYS_OWN = {dtype.numpy: dtype for dtype in DType if dtype is not DType.BFLOAT16}


def is_bfloat16(dtype: np.dtype[Any]) -> bool:
    """Unlike a comparison with `BFLOAT16.numpy`, this loads nothing."""
    return dtype.type.__name__ == "bfloat16" and dtype == DType.BFLOAT16.numpy


def is_supported(dtype: np.dtype[Any]) -> bool:
    """Whether it is one of ours, in the machine's own byte order."""
    return dtype in _NUMPYS_OWN or is_bfloat16(dtype)


def _round_to_odd(number: Number) -> np.float32:
    """A float32 that rounds to 16 bits exactly as the number itself would."""
    nearest = np.float32(number)
    if float(nearest) == number or math.isnan(number) or nearest.view(np.uint32) & 1:
        return nearest
    return np.float32(np.nextafter(nearest, np.float32(math.inf if number > float(nearest) else -math.inf)))


def promote(first: DType, second: DType) -> DType:
    """NumPy's promotion. bfloat16 promotes as float16 does, and the two meet in float32."""
    if first.is_half and second.is_half:
        return first if first is second else FLOAT32
    if DType.BFLOAT16 in (first, second):
        joined = promote(DType.FLOAT16, second if first is DType.BFLOAT16 else first)
        return DType.BFLOAT16 if joined.is_half else joined
    return DType.of(np.promote_types(first.numpy, second.numpy))


def fits_in_place(result: DType, target: DType) -> bool:
    """NumPy's rule for `+=` and the like on an array: the result may be narrowed, but must be of the same kind."""
    return target.is_float or (not result.is_float and bool(np.can_cast(result.numpy, target.numpy, "same_kind")))
