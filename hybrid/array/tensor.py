"""The model layer's array."""

from __future__ import annotations

import operator
import threading
from collections.abc import Iterator
from copy import deepcopy
from functools import reduce
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from hybrid.array import indexing, views
from hybrid.array.arithmetic import Arithmetic
from hybrid.array.functions import broadcast_copy, integers, numbers_of
from hybrid.dispatch.call import ACTIVE, INTERCEPTOR, note_read
from hybrid.dispatch.complex_numbers import is_complex, to_pairs
from hybrid.errors import DeviceError, ShapeError, user_span
from hybrid.frontends.arrays.axes import completed_shape, exchange, expansion, permutation, picked, squeezing
from hybrid.frontends.arrays.primitives import Unsupported
from hybrid.ir.dtypes import is_supported
from hybrid.runtime import dlpack, foreign
from hybrid.runtime.arrays import complex_view, real_view
from hybrid.runtime.cuda import device as devices
from hybrid.runtime.cuda.array import DeviceArray, Storage, device_of, moved, on_host

_STORAGES = (np.ndarray, DeviceArray)
_LINKS = ("base", "_parent", "_step", "_seen", "is_scalar")  # which a copy does not have
_MOVING = threading.Lock()  # two threads that move one Parameter must end with the same copy
_new = object.__new__


class TensorType(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        """In a trace, `Tensor(x, dtype)` of a tensor does not need its values. A scalar is copied, as by NumPy."""
        try:
            if cls is Tensor and args and isinstance(x := args[0], Tensor) and (x.is_scalar or INTERCEPTOR.get()):
                dtype = numbers_of(np.empty(0, x.dtype), args[1] if args[1:] else kwargs.get("dtype")).dtype
                return _converted(x, dtype)
            return super().__call__(*args, **kwargs)
        except ShapeError:  # it is not of a real dtype
            if cls is Tensor and (tensor := _complex_tensor(*args, **kwargs)) is not None:
                return tensor
            raise


class Tensor(Arithmetic, metaclass=TensorType):
    """An array on the CPU or a GPU. One made from another array of the same dtype shares its memory, until it moves.

    Python floats become float32, as they do in MindSpore.
    """

    __module__ = "hybrid"  # the name that pickles store, which must not move
    traced_by: Any = None  # a tracer's trace
    owns_memory = False  # no array had its memory first
    base: Tensor | None = None  # for a view, the tensor whose memory it has

    # A view is one step from its parent. It takes the steps again if its base is given other memory than it has seen.
    _parent: Any = None
    _step: Any = None
    _seen: Any = None

    def __init__(self, data: Any, dtype: Any = None) -> None:
        is_ready = type(data) in _STORAGES and dtype is None and is_supported(data.dtype)
        self._array: Storage = data if is_ready else _storage_for(data, dtype)

    @staticmethod
    def wrap(array: Storage, is_scalar: bool = False) -> Tensor:
        """It is not public."""
        tensor = _new(Tensor)
        tensor._array = array
        if is_scalar:
            tensor.is_scalar = True
        return tensor

    def as_complex(self, is_scalar: bool = False) -> Tensor:
        """It is not public."""
        tensor = _new(ComplexTensor)
        tensor.pairs, tensor.is_scalar = self, is_scalar
        return tensor

    @staticmethod
    def _of(data: Any, dtype: Any = None) -> Tensor:
        return Tensor(data, dtype)

    @classmethod
    def from_numpy(cls, array: NDArray[Any]) -> Self:
        return cls(array)

    @classmethod
    def from_dlpack(cls, source: Any) -> Self:
        return cls(foreign.shared(source))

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
        return str(device_of(self.root._array) or "cpu")

    def to(self, device: Any) -> Tensor:
        """This tensor if it is on the device already, and otherwise a copy there."""
        place = devices.named(device)
        return self if self.device == str(place or "cpu") else Tensor(moved(self.storage(), place))

    move_to = to  # MindSpore's name

    def settle(self, device: devices.Device | None) -> None:
        """Moves this very tensor, or the one that it is a view of. It is not public."""
        with _MOVING:
            self.root._array = moved(self.root._array, device)

    def storage(self) -> Storage:
        """The memory, wherever it is. Everything that needs the values comes through here. It is not public."""
        if (base := self.base) is None:
            if ACTIVE:
                note_read(self)
        elif (memory := base.storage()) is not self._seen:
            self._follow(memory)
        return self._array

    @property
    def root(self) -> Tensor:
        """Its base, or else itself. It is not public."""
        return self if self.base is None else self.base

    def steps(self) -> list[views.Step]:
        """From its base. It is not public."""
        steps, tensor = [], self
        while tensor is not self.root:
            steps.append(tensor._step)
            tensor = tensor._parent
        return steps[::-1]

    def _follow(self, memory: Storage) -> None:
        if memory.shape == self._seen.shape:
            try:
                self._array, self._seen = reduce(views.viewed, self.steps(), memory), memory
            except ValueError:
                problem = "a tensor was laid out anew on another device, and this reshaped view of it cannot follow"
                raise DeviceError(problem, remedy="Move the tensor with `to` before making views of it.") from None
            return
        self._array = moved(self._array, device_of(memory))  # a Parameter with a new shape leaves its views behind
        self.base = self._seen = None

    def viewed(self, step: views.Step) -> Tensor:
        """It is not public."""
        if self.is_scalar or step.is_dynamic or self.traced_by is not None:
            return self._viewed_otherwise(step)  # type: ignore[no-any-return]
        view, array = _new(Tensor), self._array
        view._array, view._parent, view._step = views.viewed(array, step), self, step
        view.base, view._seen = (self, array) if self.base is None else (self.base, self._seen)
        return view

    def _viewed_otherwise(self, step: views.Step) -> Any:
        if not self.is_scalar:
            trace: Any = INTERCEPTOR.get() if step.is_dynamic else self.traced_by
            return trace.view(self, step)
        copy = step.read(self)  # a scalar has no views
        copy.is_scalar = not copy.ndim
        return copy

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

    def __complex__(self) -> complex:
        return complex(self.item())

    def __index__(self) -> int:
        if self.ndim or self.dtype.kind not in "iu":
            raise TypeError(f"a {self.dtype} tensor of shape {self.shape} is not an integer")
        return operator.index(self.item())

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("a tensor of rank 0 has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[position] for position in range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return bool((self == value).any())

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
        return {name: value for name, value in vars(self).items() if name not in _LINKS} | {"_array": self.storage()}

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A view of a Parameter is taken again from that one's copy, so that tied weights stay tied."""
        method = views.METHODS.get(type(self._step)) if self.base is not None and self.base.owns_memory else None
        if method is None:
            return super().__reduce_ex__(protocol)
        return operator.call, (operator.methodcaller(method, self._step[0]), self._parent)

    def __copy__(self) -> Any:
        """As in NumPy, the values are copied too."""
        return deepcopy(self) if self.base is None else self.copy()

    def __repr__(self) -> str:
        name = "Tensor" if self.pairs is not None else type(self).__name__
        values = np.array2string(self.asnumpy(), separator=", ", prefix=f"{name}(")
        where = "" if self.device == "cpu" else f", device={self.device}"
        return f"{name}({values}, dtype={self.dtype}{where})"

    def __format__(self, specification: str) -> str:
        return format(self.item(), specification) if specification else str(self)

    def reshape(self, *shape: Any) -> Tensor:
        """A view where NumPy would give one, and otherwise a copy. One extent may be -1."""
        step = views.Reshape(completed_shape(self.shape, integers("reshape", "shape", _spread(shape))))
        try:
            return self.viewed(step)
        except ValueError:
            return step.read(self)  # type: ignore[no-any-return]

    def ravel(self) -> Tensor:
        return self.reshape(-1) if self._array.flags.c_contiguous else self.flatten()

    def flatten(self) -> Tensor:
        """Always a copy."""
        return views.Reshape((self.size,)).read(self)  # type: ignore[no-any-return]

    def squeeze(self, axis: Any = None) -> Tensor:
        return self.viewed(views.Reshape(picked(self.shape, squeezing(axis, self.shape))))

    def expand_dims(self, axis: int) -> Tensor:
        return self.viewed(views.Reshape(picked(self.shape, expansion(axis, self.ndim))))

    def transpose(self, *axes: Any) -> Tensor:
        """With no axes, reverses them."""
        order = permutation(_spread(axes), self.ndim) if axes else tuple(range(self.ndim - 1, -1, -1))
        return self.viewed(views.Transpose(order))

    def swapaxes(self, axis0: int, axis1: int) -> Tensor:
        return self.viewed(views.Transpose(exchange(axis0, axis1, self.ndim)))

    def __getitem__(self, key: Any) -> Any:
        if (step := views.index_of(key)) is None:
            return indexing.read("getitem", self, key)
        try:
            view = self.viewed(step)
        except (IndexError, ValueError):
            indexing.selection_of(self.shape, key)  # which says what is wrong in our own words
            raise
        if (
            view.base is None
            or view._array.ndim
            or any(item is ... for item in (key if type(key) is tuple else (key,)))
        ):
            return view
        # As in NumPy, one element is a copy, so that `x[0], x[1] = x[1], x[0]` swaps them.
        element = step.read(self) if INTERCEPTOR.get() else Tensor.wrap(view.storage().copy())
        element.is_scalar = True
        return element

    def __setitem__(self, key: Any, value: Any) -> None:
        if isinstance(value, Tensor) and value._parent is self and value.base is self.root:
            step = views.index_of(key) if isinstance(value._step, views.Index) and not value._step.is_dynamic else None
            if step and not step.is_dynamic and step == value._step:
                return  # it ends `x[key] += y`, which has been done in place
        indexing.write("setitem", self, key, value)

    def broadcast_to(self, shape: Any) -> Any:
        """A copy. An extent of -1 keeps the tensor's."""
        return broadcast_copy(self, shape)

    @property
    def real(self) -> Any:
        return self

    @property
    def imag(self) -> Any:
        return np.zeros_like(self)

    view, permute, unsqueeze, T = reshape, transpose, expand_dims, property(transpose)


class ComplexTensor(Tensor):
    """A view of a real tensor, its `pairs`, whose last axis has each element's two parts. Only that one is traced."""

    pairs: Tensor

    @property
    def _array(self) -> Storage:  # type: ignore[override]
        return complex_view(self.pairs._array)  # type: ignore[no-any-return]

    @property
    def base(self) -> Tensor:  # type: ignore[override]
        return self.pairs.root

    @property
    def has_memory(self) -> bool:  # type: ignore[override]
        return self.pairs.has_memory

    @property
    def device(self) -> str:
        return self.pairs.device

    @property
    def real(self) -> Any:
        return self.pairs[0] if self.is_scalar else self.pairs[..., 0]

    @property
    def imag(self) -> Any:
        return self.pairs[1] if self.is_scalar else self.pairs[..., 1]

    def to(self, device: Any) -> Tensor:
        return self if (pairs := self.pairs.to(device)) is self.pairs else pairs.as_complex()

    move_to = to

    def settle(self, device: devices.Device | None) -> None:
        self.pairs.settle(device)

    def storage(self) -> Storage:
        return complex_view(self.pairs.storage())  # type: ignore[no-any-return]

    def asnumpy(self) -> NDArray[Any]:
        return complex_view(self.pairs.asnumpy())  # type: ignore[no-any-return]

    def viewed(self, step: views.Step) -> Tensor:
        if not isinstance(step, views.Step):
            raise Unsupported("a complex tensor has no such view", user_span(), "Take it of `.real` and `.imag`.")
        whole = self.pairs.copy() if self.is_scalar else self.pairs  # a scalar has no views
        pairs = whole.viewed(views.with_last_axis(step, 2))
        return pairs.as_complex(self.is_scalar and pairs.ndim == 1)

    def __getitem__(self, key: Any) -> Any:
        pairs = self.pairs[views.sparing_last_axis(key)]
        is_element = pairs.ndim == 1 and not any(item is ... for item in (key if type(key) is tuple else (key,)))
        return (pairs.copy() if is_element or self.is_scalar else pairs).as_complex(is_element)

    def __setitem__(self, key: Any, value: Any) -> None:
        if not isinstance(value, Tensor):
            value = Tensor(value, self.dtype).to(self.device)
        self.pairs[views.sparing_last_axis(key)] = (
            value if value.pairs is not None else value.astype(self.dtype)
        ).pairs

    def __reduce_ex__(self, protocol: Any) -> Any:
        return Tensor, (self.storage(),)

    def __repr__(self) -> str:
        return super().__repr__() if self.has_memory else f"Tensor(<traced>, shape={self.shape}, dtype={self.dtype})"


def _converted(x: Tensor, dtype: np.dtype[Any]) -> Tensor:
    if dtype != x.dtype or (x.is_scalar and not x.is_weak):
        x = x.astype(dtype)
        x.is_scalar = False
    return x


def _complex_tensor(data: Any, dtype: Any = None) -> Tensor | None:
    """None unless it is to be complex. Python's numbers become complex64, as its floats become float32."""
    if foreign.library_of(data) and not isinstance(data, Tensor):
        data = Tensor(to_pairs(data)).as_complex() if is_complex(data) else Tensor.wrap(_storage_for(data, None))
    elif isinstance(data, DeviceArray):
        data = Tensor(real_view(data)).as_complex() if data.dtype.kind == "c" else Tensor.wrap(data)
    try:
        array = data if isinstance(data, Tensor) else np.asarray(data)
        is_default = dtype is None and array.dtype.kind == "c" and not hasattr(data, "dtype")
        wanted = np.dtype("complex64" if is_default else array.dtype.name if dtype is None else dtype)
    except (TypeError, ValueError):
        return None
    if (
        wanted not in (np.complex64, np.complex128)
        or array.dtype.kind not in "biufc"
        or isinstance(data, np.ma.MaskedArray)
    ):
        return None
    if isinstance(array, Tensor):
        return _converted(array, wanted)
    return Tensor.wrap(real_view(array.astype(wanted, copy=False))).as_complex()


def _spread(items: tuple[Any, ...]) -> Any:
    """`f(2, 3)` and `f((2, 3))` mean the same."""
    return items[0] if len(items) == 1 and isinstance(items[0], tuple | list | None) else items


def _storage_for(data: Any, dtype: Any) -> Storage:
    if is_complex(data) or (isinstance(data, DeviceArray) and data.dtype.kind == "c"):
        remedy = "A plain Tensor may be complex64 or complex128. For anything else, use `.real` and `.imag`."
        raise ShapeError("cannot make a Tensor of a real dtype, or a Parameter, from complex data", remedy=remedy)
    if isinstance(data, Tensor):
        data = data.storage()
    elif not isinstance(data, np.ndarray) and foreign.is_array(data):
        data = foreign.shared(data)
    if not isinstance(data, DeviceArray):
        return numbers_of(data, dtype)
    wanted = numbers_of(np.empty(0, data.dtype), dtype).dtype
    plain = DeviceArray(data.flags, data.address, data.device, data.stream, data.owner)
    return plain if wanted == data.dtype else Tensor(plain).astype(wanted).storage()
