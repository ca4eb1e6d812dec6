"""What a function is given in place of its arrays while it is differentiated."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from hybrid.array.tensor import READER, Tensor
from hybrid.dispatch.kernel import RECORDER
from hybrid.dispatch.placement import storage_of
from hybrid.errors import CompileError, user_span
from hybrid.runtime.cuda.array import Storage
from hybrid.tracing.grad.arithmetic import copied
from hybrid.tracing.jit.trace import handlers


class Level:
    """One differentiation. The values that it holds belong to whatever was recording when it began."""

    def __init__(self) -> None:
        self.is_open = True
        self._outer = RECORDER.get(), READER.get()

    def outside(self) -> AbstractContextManager[None]:
        """A context in which kernels are called as they were before it began."""
        return handlers(*self._outer) if self.is_open else nullcontext()


@dataclass(eq=False, slots=True)
class Stored:
    """An array that a backward pass may need. We never write to it, but if it is exposed someone else might."""

    value: Any
    is_exposed: bool = False

    def protect(self) -> None:
        if self.is_exposed:
            self.value, self.is_exposed = snapshot(self.value), False


@dataclass(frozen=True, eq=False, slots=True)
class Version:
    """A tensor between two writes."""

    stored: Stored
    is_active: bool = False  # it depends on something whose gradient is wanted


class Tracked(Tensor):
    """A write changes no memory: it moves the tensor on to a new version."""

    def __init__(self, level: Level, version: Version, is_scalar: bool = False) -> None:
        self.level, self.version = level, version
        self.is_scalar = is_scalar  # among NumPy arrays, its kernel gives it as a NumPy scalar

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.version.stored.value.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        dtype: np.dtype[Any] = self.version.stored.value.dtype
        return dtype if dtype.isnative else dtype.newbyteorder()

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return int(self.version.stored.value.size)

    @property
    def device(self) -> str:
        return str(self.version.stored.value.device)

    def storage(self) -> Storage:
        """Read-only, since a backward pass may need it."""
        if self.version.is_active and self.level.is_open:
            refuse_escape()
        with self.level.outside():
            return read_only(storage_of(self.version.stored.value))

    def __deepcopy__(self, memo: object) -> Tracked:
        return type(self)(self.level, self.version)

    def __copy__(self) -> Tracked:
        return self.__deepcopy__(None)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return Tensor, (self.asnumpy().copy(),)

    def __repr__(self) -> str:
        with self.level.outside():
            return f"Tracked({self.version.stored.value!r})"

    def __format__(self, specification: str) -> str:
        with self.level.outside():
            return format(Tensor(self.version.stored.value), specification) if specification else repr(self)


def read_only(array: Storage) -> Storage:
    """Python gets only copies of what is on a GPU."""
    if isinstance(array, np.ndarray):
        array = array.view()
        array.flags.writeable = False
    return array


def snapshot(value: Any) -> Any:
    """What it holds now, whatever is later written to it."""
    if isinstance(value, Tracked) and value.level.is_open:
        return Tracked(value.level, value.version)
    return copied(value)


def refuse_escape(problem: str = "Python asks for the contents of a tensor that is being differentiated") -> NoReturn:
    remedy = (
        "Only kernels and `ops` are differentiated, so its gradient would be lost. Compute this with them, "
        'make it an `ops.Custom(func_type="pyfunc")` with a `bprop`, or apply `ops.stop_gradient` first.'
    )
    raise CompileError(problem, user_span(), remedy)
