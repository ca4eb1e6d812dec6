"""Where a call runs, and what kind of array it gives back.

It runs on the device that holds its arguments. Two things are copied there: what is no more than a number (an array
of rank 0, or an empty one), and, under `device_target="GPU"`, whatever is on the host in a call that has a Tensor.
The Tensors among those move for good. So is what the caller cannot put there: a random key, or a captured array.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any, Self

import numpy as np

from hybrid.errors import DeviceError
from hybrid.runtime.arrays import Operand
from hybrid.runtime.buffers import Array
from hybrid.runtime.cuda.array import DeviceArray, Storage, device_of, moved
from hybrid.runtime.cuda.device import Device
from hybrid.runtime.foreign import Library, library_of

Wrap = Callable[..., Any]  # takes a result's memory, and perhaps whether NumPy would have a scalar

PLAIN = frozenset({np.ndarray, int, float, bool, str, type(None)})  # a call on only these needs no placing

TARGET: Device | None = None  # where calls on Tensors run, unless the Tensors are on a GPU already


def set_target(device: Device | None) -> None:
    global TARGET
    TARGET = device


class Visitor(DeviceArray):
    """A copy of a host array, made for one call. Writing to it would change nothing that the caller can see."""

    __slots__ = ()


class HostCopies:
    """Gives Python code NumPy arrays for the length of a `with` block. What it changed in them is then copied back."""

    def __init__(self) -> None:
        self.device: Device | None = None
        self._copies: dict[int, tuple[DeviceArray, Array, bytes]] = {}

    def __enter__(self) -> Self:
        return self

    def __call__(self, leaf: Any) -> Any:
        if not isinstance(array := storage_of(leaf), DeviceArray):
            return array
        if id(array) not in self._copies:
            self.device, host = array.device, array.to_host()
            host.flags.writeable = array.flags.writeable and not isinstance(array, Visitor)
            self._copies[id(array)] = array, host, host.tobytes()
        return self._copies[id(array)][1]

    def __exit__(self, *_: object) -> None:
        for array, host, before in self._copies.values():
            if host.tobytes() != before:
                array[...] = host

    def result(self, array: Storage) -> Storage:
        """On the device that the arguments came from."""
        return moved(array, self.device)


def follow_target(leaf: Any) -> None:
    """Moves a Tensor that is on the host to where `device_target` says."""
    if TARGET and isinstance(leaf, Operand) and leaf.device == "cpu":
        leaf.settle(TARGET)


def foreign_library(leaf: Any) -> Library | None:
    """None unless it is another library's array."""
    return None if type(leaf) in PLAIN or isinstance(leaf, Operand) else library_of(leaf)


def storage_of(leaf: Any) -> Any:
    """The memory of an array of any kind, wherever it is. Anything else stands for itself."""
    if isinstance(leaf, Operand):
        return leaf.storage()
    return library.borrow(leaf) if (library := library_of(leaf)) else leaf


def place(leaves: Sequence[Any], roaming: Collection[int] = ()) -> tuple[list[Any], Wrap | None]:
    """The leaves with each array as its memory, all on one device; and what wraps a result like the first of them.

    Those at the `roaming` positions are copied from the host to wherever the others are.
    """
    placed: list[Any] = []
    wrap: Wrap | None = None
    device, is_mixed, has_tensor = None, False, False
    for leaf in leaves:
        if isinstance(leaf, Operand):
            wrap, has_tensor, leaf = wrap or leaf.wrap, True, leaf.storage()
        elif type(leaf) not in PLAIN and (library := library_of(leaf)):
            leaf, wrap = library.borrow(leaf), wrap or library
        if isinstance(leaf, DeviceArray):
            is_mixed |= device is not None and leaf.device is not device
            device = leaf.device
        elif isinstance(leaf, np.ndarray):
            is_mixed = True
        placed.append(leaf)
    if is_mixed and (device := device or (TARGET if has_tensor else None)):
        placed = [brought(leaf, placed[at], device, has_tensor, at in roaming) for at, leaf in enumerate(leaves)]
    return placed, wrap


def brought(leaf: Any, array: Any, device: Device, among_tensors: bool, roams: bool = False) -> Any:
    """`array`, which is the memory of `leaf`, where a call on the device can read it."""
    if not isinstance(array, np.ndarray | DeviceArray) or device_of(array) is device:
        return array
    if isinstance(array, np.ma.MaskedArray) or array.dtype.hasobject:
        return array  # to be refused by name
    follows = among_tensors and TARGET is not None and not isinstance(array, DeviceArray)
    if follows and isinstance(leaf, Operand):
        leaf.settle(device)
        return leaf.storage()
    if follows or (isinstance(array, np.ndarray) and (roams or not (array.ndim and array.size))):
        copy = moved(array, device)
        assert isinstance(copy, DeviceArray)
        return Visitor(copy.flags, copy.address, device, copy.stream, copy.owner)
    raise apart(f"an argument of shape {array.shape}", device_of(array), device)


def destination(leaf: Any, device: Device | None) -> Any:
    """The memory of an array that a call on the device is to write."""
    if device:
        follow_target(leaf)
    array = storage_of(leaf)
    own = None if isinstance(array, Visitor) else device_of(array)
    if isinstance(array, np.ndarray | DeviceArray) and own is not device:
        raise apart("`out`", own, device)
    return array


def apart(subject: str, own: Device | None, others: Device | None) -> DeviceError:
    problem = f"{subject} is on {own or 'the CPU'}, but the call's other arguments are on {others or 'the CPU'}"
    return DeviceError(problem, remedy=f'Put them on one device, as `hybrid.Tensor(x).to("{others or own}")` does.')
