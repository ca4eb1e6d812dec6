"""What a frontend is told about a call's arguments, and what it gives back."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from types import MethodType
from typing import Any, Literal

import numpy as np

from hybrid.ir.dtypes import DType, Number
from hybrid.ir.nodes import Program
from hybrid.ir.traversal import written


@dataclass(frozen=True)
class Size:
    """An extent that is only known at run time. It is `offset` more than the size that has its number."""

    number: int
    typical: int  # without the offset
    offset: int = 0
    negated: bool = False  # for a stride that runs backwards


@dataclass(frozen=True)
class TensorArgument:
    position: int  # among the call's arguments, flattened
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
    """Two are equal only if no kernel could tell them apart. An object's own `==` does not promise that."""

    value: object = field(compare=False)
    identity: object = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "identity", identity_of(self.value))


def identity_of(value: object) -> object:
    """Equal only for values that no kernel could tell apart."""
    if isinstance(value, np.number):
        return type(value), value.tobytes()  # NumPy's print options can shorten its `repr`
    if isinstance(value, Number | str | np.generic | np.dtype):
        return type(value), repr(value)  # tells 0.0 from -0.0
    if isinstance(value, MethodType):
        return id(value.__func__), id(value.__self__)
    return id(value)


Leaf = TensorArgument | ScalarArgument | ConstantArgument
Argument = Leaf | Size | tuple[Any, ...] | list[Any] | dict[Any, Any]  # the containers hold more of them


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
    constants: tuple[Number, ...] = ()  # the values of the rest of `program.scalars`

    @cached_property
    def written(self) -> tuple[int, ...]:
        """The positions of the arguments that the program changes."""
        changed = written(self.program.body)
        return tuple(
            at for at, buffer in zip(self.input_positions, self.program.inputs, strict=True) if buffer in changed
        )

    @property
    def results(self) -> tuple[Result, ...]:
        return self.returns if isinstance(self.returns, tuple) else () if self.returns is None else (self.returns,)
