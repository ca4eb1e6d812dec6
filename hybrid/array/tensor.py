"""The model layer's array."""

from __future__ import annotations

import operator
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import cache
from importlib import import_module
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from hybrid.array.arithmetic import Arithmetic
from hybrid.errors import HybridError, ShapeError
from hybrid.ir.dtypes import DType, is_supported
from hybrid.runtime import dlpack, foreign
from hybrid.runtime.cuda import device as devices
from hybrid.runtime.cuda.array import DeviceArray, Storage, device_of, moved, on_host

_STORAGES = (np.ndarray, DeviceArray)
_MOVING = threading.Lock()  # two threads that move one Parameter must end with the same copy

# While a graph is being traced, this is told of each tensor whose values Python looks at.
READER: ContextVar[Callable[[Tensor], None] | None] = ContextVar("reader", default=None)


@cache
def _ops() -> Any:
    """The operators are kernels, and kernels take Tensors. So they are found by name, when the first one is used."""
    return import_module("hybrid.ops")


@cache
def _views() -> Any:
    return import_module("hybrid.ops.views")


class _TensorType(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        """In a trace, `Tensor(x, dtype)` of a tensor is a node of the graph, and does not need the values."""
        if cls is Tensor and args and isinstance(args[0], Tensor) and READER.get() is not None:
            dtype = args[1] if args[1:] else kwargs.get("dtype")
            return args[0] if dtype is None else args[0].astype(dtype)
        return super().__call__(*args, **kwargs)


class Tensor(Arithmetic, metaclass=_TensorType):
    """An array on the CPU or a GPU. One made from another array of the same dtype shares its memory, until it moves.

    Python floats become float32, as they do in MindSpore.
    """

    __module__ = "hybrid"  # the name that pickles store, which must not move
    is_weak = False  # it stands for a Python number, and takes the dtype of the tensors that it meets
    owns_memory = False  # no array had its memory first
    _origin: Any = None  # set by `ops.views`: where in which tensors this was read from

    def __init__(self, data: Any, dtype: Any = None) -> None:
        is_ready = type(data) in _STORAGES and dtype is None and is_supported(data.dtype)
        self._array: Storage = data if is_ready else _storage_for(data, dtype)

    def _of(self, data: Any, dtype: Any) -> Tensor:
        return Tensor(data, dtype)

    @classmethod
    def from_numpy(cls, array: NDArray[Any]) -> Self:
        return cls(array)

    @classmethod
    def from_dlpack(cls, source: Any) -> Self:
        return cls(dlpack.imported(source))

    @property
    def shape(self) -> tuple[int, ...]:
        return self._array.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._array.dtype

    @property
    def ndim(self) -> int:
        return self._array.ndim

    @property
    def size(self) -> int:
        return self._array.size

    @property
    def device(self) -> str:
        """Either "cpu", or a name such as "cuda:0"."""
        return str(device_of(self._array) or "cpu")

    def to(self, device: Any) -> Tensor:
        """This tensor if it is on the device already, and otherwise a copy there."""
        place = devices.named(device)
        return self if self.device == str(place or "cpu") else Tensor(moved(self.storage(), place))

    move_to = to  # MindSpore's name

    def settle(self, device: devices.Device | None) -> None:
        """Moves this very tensor. It is not public."""
        with _MOVING:
            self._array = moved(self._array, device)

    def storage(self) -> Storage:
        """The memory, wherever it is. Everything that needs the values comes through here. It is not public."""
        if (note := READER.get()) is not None:
            note(self)
        return self._array

    def asnumpy(self) -> NDArray[Any]:
        """The values: on the CPU without a copy, and from a GPU as a copy that waits for them."""
        return on_host(self.storage())

    def numpy(self) -> NDArray[Any]:
        return self.asnumpy()

    def tolist(self) -> Any:
        return self.asnumpy().tolist()

    def item(self) -> Any:
        """The only value, as a Python number."""
        if self.size != 1:
            remedy = "Index it, or reduce it with `any`, `all` or `sum`."
            raise ShapeError(f"a tensor of shape {self.shape} is not a single value", remedy=remedy)
        return self.asnumpy().item()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __index__(self) -> int:
        if self.ndim or not DType.of(self.dtype).is_integer:
            raise TypeError(f"a {self.dtype} tensor of shape {self.shape} is not an integer")
        return operator.index(self.item())

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("a tensor of rank 0 has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[position] for position in range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return bool(_ops().equal(self, value).any())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False and self.device != "cpu":
            raise ValueError(f"a tensor on {self.device} cannot become a NumPy array without a copy")
        return np.asarray(self.asnumpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return dlpack.exported(self.storage(), **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.place_of(self.storage())

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self.device == "cpu" or not isinstance(array := self.storage(), DeviceArray):
            raise AttributeError("a tensor on the CPU has no __cuda_array_interface__")
        return array.interface()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_origin"}

    def __repr__(self) -> str:
        name = type(self).__name__
        values = np.array2string(self.asnumpy(), separator=", ", prefix=f"{name}(")
        where = "" if self.device == "cpu" else f", device={self.device}"
        return f"{name}({values}, dtype={self.dtype}{where})"

    def __format__(self, specification: str) -> str:
        return format(self.item(), specification) if specification else str(self)

    def reshape(self, *shape: Any) -> Tensor:
        return self._regrouped(_ops().reshape(self, _spread(shape)))

    def ravel(self) -> Tensor:
        return self.reshape(-1)

    def flatten(self) -> Tensor:
        """As in NumPy, a change to the result stays there."""
        flat: Tensor = _ops().reshape(self, -1)
        return flat

    def squeeze(self, axis: Any = None) -> Tensor:
        return self._regrouped(_ops().squeeze(self, axis))

    def expand_dims(self, axis: int) -> Tensor:
        return self._regrouped(_ops().expand_dims(self, axis))

    def transpose(self, *axes: Any) -> Tensor:
        """With no axes, reverses them."""
        part: Tensor = _views().transposed(self, _spread(axes) if axes else None)
        return part

    def swapaxes(self, axis0: int, axis1: int) -> Tensor:
        part: Tensor = _views().swapped(self, axis0, axis1)
        return part

    def _regrouped(self, cells: Tensor) -> Tensor:
        part: Tensor = _views().reshaped(self, cells)
        return part

    def __getitem__(self, key: Any) -> Any:
        return _ops().getitem(self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        _ops().setitem(self, key, value)

    def broadcast_to(self, shape: Any) -> Any:
        return _ops().broadcast_to(self, shape)

    view, permute, unsqueeze, T = reshape, transpose, expand_dims, property(transpose)


def _spread(items: tuple[Any, ...]) -> Any:
    """`f(2, 3)` and `f((2, 3))` mean the same."""
    return items[0] if len(items) == 1 and isinstance(items[0], tuple | list | None) else items


def _storage_for(data: Any, dtype: Any) -> Storage:
    if isinstance(data, Tensor):
        data = data.storage()
    elif not isinstance(data, np.ndarray) and foreign.is_array(data):
        data = foreign.shared(data)
    if not isinstance(data, DeviceArray):
        return _array_of(data, dtype)
    wanted = _array_of(np.empty(0, data.dtype), dtype).dtype
    plain = DeviceArray(data.flags, data.address, data.device, data.stream, data.owner)
    return plain if wanted == data.dtype else Tensor(plain).astype(wanted).storage()


def _holds_numbers(array: NDArray[Any]) -> bool:
    """NumPy keeps an int of more than 64 bits as an object."""
    return (
        all(isinstance(each, int | float) for each in array.flat)
        if array.dtype == object
        else array.dtype.kind in "biuf"
    )


def _array_of(data: Any, dtype: Any) -> NDArray[Any]:
    try:
        array = np.asarray(data)
        if dtype is not None and not hasattr(data, "dtype") and _holds_numbers(array):
            # Python's numbers are converted one by one, so that an int stays exact or raises OverflowError.
            kind = DType.of(dtype)
            array = np.asarray(data, kind.numpy if kind.is_integer else "float64" if array.dtype == object else None)
        if dtype is None:
            dtype = "float32" if array.dtype == np.float64 and not hasattr(data, "dtype") else array.dtype
        if array.dtype.kind in "biufV" and not isinstance(data, np.ma.MaskedArray):
            return array.astype(DType.of(dtype).numpy, copy=False)
    except (TypeError, ValueError) as error:
        if isinstance(error, HybridError):
            raise
    problem = f"cannot make a Tensor of dtype {dtype} from {type(data).__name__} data"
    raise ShapeError(problem, remedy=f"Give a regular array of numbers, and one of {', '.join(map(str, DType))}.")
