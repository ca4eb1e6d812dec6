"""What a CustomOp declares: its inputs, outputs and parameters, each of which can check a value against itself."""

import numbers
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from hybrid.errors import CompileError, DeviceError, HybridError, ShapeError, user_span
from hybrid.ir.dtypes import DType

ANY_RANK = -1
_DEVICES = {"cpu": "cpu", "x86": "cpu", "cuda": "cuda"}


class ParameterError(HybridError, TypeError, ValueError):
    """An operator has no such parameter, or the value is not of its type."""


def device_named(name: Any, whose: str) -> str:
    if not isinstance(name, str) or name not in _DEVICES:
        raise DeviceError(f"{whose} cannot be on the device {name!r}", user_span(), 'Use "cpu" or "cuda".')
    return _DEVICES[name]


def _dtype_named(spelling: Any, whose: str) -> np.dtype[Any]:
    try:
        return DType.of(spelling).numpy
    except (TypeError, ValueError):
        remedy = f"The dtypes are {', '.join(map(str, DType))}."
        raise ShapeError(f"{whose} cannot have the dtype {spelling}", user_span(), remedy) from None


@dataclass(frozen=True)
class OperandInfo:
    """An input or an output. Each `checked_` method gives its argument in one spelling, or refuses it."""

    name: str
    desc: str
    legal_dtypes: tuple[np.dtype[Any], ...]
    dims: int
    title: str  # how messages name it

    @classmethod
    def declared(cls, title: str, name: str, desc: Any, legal_dtypes: Any, dims: Any, mem_stgy: str) -> Self:
        if desc is not None and not isinstance(desc, str):  # the description was left out, so the rest come early
            desc, legal_dtypes, dims = None, desc, legal_dtypes if isinstance(legal_dtypes, int) else dims
        several = isinstance(legal_dtypes, Iterable) and not isinstance(legal_dtypes, str)
        dtypes = {_dtype_named(each, title) for each in (legal_dtypes if several else [legal_dtypes])}
        if not dtypes:
            raise ShapeError(f"{title} allows no dtype", user_span(), "List at least one.")
        if not isinstance(dims, numbers.Integral) or int(dims) < ANY_RANK:
            raise ShapeError(f"{title} cannot have the rank {dims!r}", user_span(), "Give a rank, or -1 for any.")
        if mem_stgy != "default":
            raise CompileError(f"{title} asks for the memory strategy {mem_stgy!r}", user_span(), 'Use "default".')
        return cls(name, name if desc is None else desc, tuple(sorted(dtypes, key=str)), int(dims), title)

    def checked_device(self, device: Any) -> str:
        return device_named(device, self.title)

    def checked_shape(self, shape: Any) -> tuple[int, ...]:
        try:
            extents = tuple(map(operator.index, shape))
        except TypeError:
            extents = None
        if extents is None or min(extents, default=0) < 0:
            raise ShapeError(f"{self.title} cannot have the shape {shape!r}", user_span(), "Give a tuple of extents.")
        if self.dims not in (ANY_RANK, len(extents)):
            problem = f"{self.title} must have rank {self.dims}, but has the shape {extents}"
            raise ShapeError(problem, user_span(), "Reshape it, or declare dims=-1 to allow any rank.")
        return extents

    def checked_dtype(self, spelling: Any) -> np.dtype[Any]:
        if (dtype := _dtype_named(spelling, self.title)) not in self.legal_dtypes:
            problem = f"{self.title} must be {self._dtypes}, but is {dtype}"
            raise ShapeError(problem, user_span(), "Convert it, or add its dtype to `legal_dtypes`.")
        return dtype

    def checked_format(self, form: Any) -> str:
        if form != "default":
            raise ShapeError(f"{self.title} cannot have the format {form!r}", user_span(), 'Use "default".')
        return "default"

    @property
    def _dtypes(self) -> str:
        return " or ".join(map(str, self.legal_dtypes))

    def __str__(self) -> str:
        rank = "any rank" if self.dims == ANY_RANK else f"rank {self.dims}"
        return f"{self.name}: {self._dtypes}, {rank}{_remark(self.name, self.desc)}"


@dataclass(frozen=True)
class ParamInfo:
    """A parameter has the type of its default: bool, int, float, str, a NumPy number, or a list of one of those."""

    name: str
    desc: str
    default: Any
    item_type: type | None  # None for an empty list, which leaves it to each call
    title: str

    @classmethod
    def declared(cls, title: str, name: str, desc: str, default: Any) -> Self:
        item_type = _type_of(default if _is_list(default) else [default], title)
        return cls(name, desc, _converted(default, item_type), item_type, title)

    def checked(self, value: Any) -> Any:
        """The value in this parameter's type. A list is copied."""
        value = value.tolist() if isinstance(value, np.ndarray) else value
        items = value if _is_list(value) else [value]
        if _is_list(value) == _is_list(self.default):
            item_type = self.item_type or _type_of(items, self.title)
            if all(_fits(item, item_type) for item in items):
                return _converted(value, item_type)
        problem = f"{self.title} must be of type {self._type}, but is {value!r}"
        raise ParameterError(problem, user_span(), f"Give a value like its default, {self.default!r}.")

    @property
    def _type(self) -> str:
        name = self.item_type.__name__ if self.item_type else "any"
        return f"list[{name}]" if _is_list(self.default) else name

    def __str__(self) -> str:
        return f"{self.name}: {self._type} = {self.default!r}{_remark(self.name, self.desc)}"


def _remark(name: str, desc: str) -> str:
    return "" if desc == name else f"  # {desc}"


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple)


def _type_of(items: Iterable[Any], title: str) -> type | None:
    """The type that all of the items fit."""
    sized = [type(item) for item in items if isinstance(item, np.integer | np.floating)]
    for item_type in (*sized, bool, int, float, str):
        if all(_fits(item, item_type) for item in items):
            return item_type if items else None
    remedy = "Use a bool, an int, a float, a string, or a list of one of those."
    raise ParameterError(f"{title} cannot hold {', '.join(map(repr, items))}", user_span(), remedy)


def _fits(item: Any, item_type: type | None) -> bool:
    """An integer serves as a float. Nothing else changes its kind."""
    if isinstance(item, bool | np.bool_):
        return item_type is bool
    if item_type is None or item_type in (bool, str):
        return item_type is str and isinstance(item, str)
    kind = numbers.Integral if issubclass(item_type, numbers.Integral) else numbers.Real
    dtype = DType.of(item_type)
    return isinstance(item, kind) and (item_type is int or dtype.holds(np.asarray(item).item()))


def _converted(value: Any, item_type: Any) -> Any:
    if _is_list(value):
        return (list if isinstance(value, list) else tuple)(item_type(item) for item in value)
    return item_type(value)
