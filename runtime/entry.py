"""The builtins through which Python enters compiled code. ctypes would take longer than a small kernel does."""

import ctypes
import functools
import inspect
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from hybrid.codegen.cpu.abi import WORD
from hybrid.runtime import entry_program as layout
from hybrid.runtime import native, threads
from hybrid.runtime.buffers import Array

_FUNCTIONS = (layout.fingerprint, layout.fill, layout.run, layout.invoke, layout.poll)
_PYTHON_FUNCTIONS = {
    layout.TUPLE_SIZE: "PyTuple_Size",
    layout.TUPLE_ITEM: "PyTuple_GetItem",
    layout.NEW_BYTES: "PyBytes_FromStringAndSize",
    layout.NEW_INT: "PyLong_FromLongLong",
    layout.NEW_FLOAT: "PyNumber_Float",
    layout.INT_BITS: "PyLong_AsUnsignedLongLongMask",
    layout.INT_OR_OVERFLOW: "PyLong_AsLongLongAndOverflow",
    layout.DROP: "Py_DecRef",
    layout.RAISED: "PyErr_Occurred",
    layout.RELEASE_GIL: "PyEval_SaveThread",
    layout.TAKE_GIL: "PyEval_RestoreThread",
    layout.RUN_HANDLERS: "PyErr_CheckSignals",
    layout.THIS_THREAD: "PyThread_get_thread_ident",
}
_FASTCALL = 0x80
_TABLE = np.zeros(layout.TABLE_BYTES // WORD, np.uint64)


def recognise_device_arrays(kind: type) -> None:
    """Its instances have the slots that `entry_program` names."""
    _TABLE[layout.DEVICE_ARRAY_TYPE // WORD] = id(kind)


class Slot(NamedTuple):
    """The fields that `entry_program` names."""

    offset: int
    position: int
    kind: int
    low: int = 0
    high: int = 0


def packed(slots: Sequence[Slot]) -> Array:
    return np.array(slots, np.int64).reshape(len(slots), len(Slot._fields))


class _MethodDef(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


class Entry:
    """The builtins check none of their own arguments."""

    def __init__(self) -> None:
        self._library = threads.library_of(layout, {each.__name__: inspect.getsource(each) for each in _FUNCTIONS})
        words = {at: _address(ctypes.pythonapi[name]) for at, name in _PYTHON_FUNCTIONS.items()} | {
            layout.CLOCK: _address(ctypes.CDLL(None).clock_gettime),
            layout.ARRAY_TYPE: id(np.ndarray),
            layout.INT_TYPE: id(int),
            layout.MAIN_THREAD: threading.main_thread().ident or 0,
            layout.POLL: self._library.addresses[_FUNCTIONS.index(layout.poll)],
        }
        for offset, word in words.items():
            _TABLE[offset // WORD] = word
        self._definitions: list[_MethodDef] = []
        self.fingerprint: Callable[[tuple[Any, ...]], bytes] = self._builtin(layout.fingerprint)
        self.fill: Callable[[Array, Array, tuple[Any, ...]], int] = self._builtin(layout.fill)
        self.run: Callable[[int, Array], int] = self._builtin(layout.run)
        self.invoke: Callable[[int, int, int, int, int], int] = self._builtin(layout.invoke)
        os.register_at_fork(after_in_child=self._adopt_thread)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))  # a builtin reads its definition even while it is freed

    def _builtin(self, function: Callable[..., int]) -> Any:
        address = self._library.addresses[_FUNCTIONS.index(function)]
        self._definitions.append(definition := _MethodDef(function.__name__.encode(), address, _FASTCALL, None))
        new = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
        return new(("PyCFunction_NewEx", ctypes.pythonapi))(ctypes.addressof(definition), _TABLE, None)

    def _adopt_thread(self) -> None:
        """The thread that forked is the child's main one."""
        _TABLE[layout.MAIN_THREAD // WORD] = threading.get_ident()


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


_only_entry = functools.cache(Entry)


def entry() -> Entry:
    with native.COMPILER_LOCK:
        return _only_entry()
