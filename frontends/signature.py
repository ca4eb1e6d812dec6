"""What a frontend is told about a call's arguments, and what it gives back."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from hybrid.ir.dtypes import DType, Number
from hybrid.ir.nodes import Program


@dataclass(frozen=True)
class Size:
    """An extent that is only known at run time. It is `offset` more than the size that has its number."""

    number: int
    typical: int  # without the offset
    offset: int = 0


@dataclass(frozen=True)
class TensorArgument:
    position: int  # among the call's arguments, with tuples flattened
    dtype: DType
    shape: tuple[int | Size, ...]
    strides: tuple[int | Size, ...] | None = None


@dataclass(frozen=True)
class ScalarArgument:
    """A number whose value is only known at run time."""

    position: int
    dtype: DType
    weak: bool


@dataclass(frozen=True)
class ConstantArgument:
    value: object
    spelling: str = field(init=False)  # tells 1 from 1.0 and True, and 0.0 from -0.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "spelling", repr(self.value) if isinstance(self.value, Number | np.generic) else "")


Argument = TensorArgument | ScalarArgument | ConstantArgument | tuple["Argument", ...]


class NeedsValue(Exception):
    """These scalar arguments decide a shape or the structure of the program. Ask again with them as constants."""

    def __init__(self, positions: set[int]) -> None:
        self.positions = positions


@dataclass(frozen=True)
class Result:
    """One returned value: an argument by its position, or an output by its number, perhaps unwrapped to a scalar."""

    kind: Literal["argument", "output", "scalar"]
    index: int


@dataclass(frozen=True)
class Translation:
    program: Program
    input_positions: tuple[int, ...]  # of the arguments behind `program.inputs`
    scalar_positions: tuple[int, ...]  # and behind `program.scalars`
    returns: Result | tuple[Result, ...] | None
    is_current: Callable[[], bool]  # whether everything that the function captured still has the value it had
