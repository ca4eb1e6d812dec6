"""Everything that a Python function can get at other than through its arguments, found without running it.

Code reaches an attribute by a name that it spells. So the search keeps the set of names in all of the code found so
far, and follows those in every object. It finds too much rather than too little.
"""

import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from enum import Enum, auto
from functools import partial
from io import IOBase
from types import (
    BuiltinMethodType,
    CellType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np

from hybrid.array.tensor import Tensor
from hybrid.dispatch.kernel import Kernel
from hybrid.errors import HybridError
from hybrid.frontends.guards.spelling import spelling
from hybrid.runtime.buffers import Array
from hybrid.runtime.cuda.array import Storage
from hybrid.runtime.foreign import Library, library_of

Reading = Callable[[], Iterable[object]]

_PLAIN = (bool, int, float, str, bytes, type(None), np.generic, np.dtype)
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_TO_STATE = (ModuleType, MethodType, BuiltinMethodType)
_LIBRARIES = frozenset({*sys.stdlib_module_names, "hybrid", "ml_dtypes", "numpy"}) - {"__main__"}
_ANY_ATTRIBUTE = frozenset({"getattr", "vars", "__dict__", "attrgetter", "globals"})
_CALLED_BY_SYNTAX = ("__call__", "__getitem__", "__getattr__", "__iter__", "__len__", "__bool__", "__enter__")
_WRAPPED = {
    MethodType: ("__func__", "__self__"),
    BuiltinMethodType: ("__self__",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
    partial: ("func", "args", "keywords"),
}


def _is_library(module: object) -> bool:
    """Whether it is code whose own globals and class attributes nobody changes."""
    return isinstance(module, str) and module.partition(".")[0] in _LIBRARIES


def _is_foreign(kind: type) -> bool:
    return _is_library(kind.__module__) and not kind.__module__.startswith("hybrid")


class _Space(Enum):
    NAMED = auto()  # the names that code spells are followed and watched
    OPEN = auto()  # and so are all the others, if any code computes a name
    STOCK = auto()  # one of our own classes: followed for the names that its methods spell, but not watched
    LIBRARY = auto()  # a library's module, whose only state of interest is a random generator


class Reach:
    def __init__(self, roots: Iterable[object], only_consulted: bool = False) -> None:
        """With `only_consulted`, a count or a log that the code updates but never looks at is out of reach."""
        self.readings: list[Reading] = []  # each gives the objects that some places hold now
        self.arrays: list[Array] = []
        self.loans: list[Callable[[], Storage]] = []  # each gives another library's array, wherever it now lies
        self.tensors: list[Tensor] = []
        self.generators: list[Any] = []
        self.has_hidden_state = False  # such as an iterator's, which cannot be watched
        self._only_consulted = only_consulted
        self._names = {*_CALLED_BY_SYNTAX, "__wrapped__"}
        self._seen: dict[int, object] = {}
        self._pending = list(roots)
        self._spaces: dict[int, tuple[Mapping[str, object], _Space]] = {}
        while self._pending:
            while self._pending:
                self._visit(self._pending.pop())
            for space, kind in self._spaces.values():
                found = (each for each in map(space.get, self._followed(space, kind)) if id(each) not in self._seen)
                self._pending += (each for each in found if kind is not _Space.LIBRARY or isinstance(each, _TO_STATE))
        for space, kind in self._spaces.values():
            if self._is_wide_open(kind):
                self.readings.append(partial(_entries, space))
            elif kind in (_Space.NAMED, _Space.OPEN):
                self.readings.append(partial(_named, space, self._followed(space, kind), self._names - space.keys()))

    def _is_wide_open(self, kind: _Space) -> bool:
        return kind is _Space.OPEN and not self._names.isdisjoint(_ANY_ATTRIBUTE)

    def _followed(self, space: Mapping[str, object], kind: _Space) -> list[str]:
        return list(space if self._is_wide_open(kind) else self._names & space.keys())

    def _visit(self, item: Any) -> None:
        if id(item) in self._seen:
            return
        self._seen[id(item)] = item
        if isinstance(item, (*_PLAIN, Kernel)):  # a kernel watches what it captures itself
            return
        if isinstance(item, np.ndarray):
            self.arrays.append(np.asarray(item))
        elif isinstance(item, Tensor):
            self.tensors.append(item)
            if public := [name for name in vars(item) if not name.startswith("_")]:
                self._watch(partial(map, vars(item).get, public))
        elif isinstance(item, _GENERATORS):
            self.generators.append(item)
        elif isinstance(item, FunctionType):
            self._function(item)
        elif isinstance(item, ModuleType):
            self._namespace(vars(item), _Space.LIBRARY if _is_library(item.__name__) else _Space.NAMED)
        elif isinstance(item, type):
            self._class(item)
        elif parts := [part for kind, parts in _WRAPPED.items() if isinstance(item, kind) for part in parts]:
            self._pending += [getattr(item, part) for part in parts]
        elif library := library_of(item):
            self._foreign_array(library, item)
        else:
            self._object(item)

    def _foreign_array(self, library: Library, item: object) -> None:
        """Its own library may have computed with it, as NumPy may with an array."""
        try:
            array = library.borrow(item)
        except (HybridError, BufferError):
            self.has_hidden_state = True
            return
        if array.flags.writeable and isinstance(array, np.ndarray):
            self.loans.append(partial(library.borrow, item))
        else:
            self.has_hidden_state |= array.flags.writeable

    def _namespace(self, space: Mapping[str, object], kind: _Space) -> None:
        self._spaces.setdefault(id(space), (space, kind))

    def _watch(self, reading: Reading) -> None:
        self.readings.append(reading)
        self._pending += reading()

    def _function(self, function: FunctionType) -> None:
        code, is_library = function.__code__, _is_library(function.__globals__.get("__name__"))
        names, global_names, cell_names = spelling(code, self._only_consulted)
        self._names |= names - _ANY_ATTRIBUTE if is_library and self._only_consulted else names
        self._pending += [function.__defaults__, function.__kwdefaults__]
        closure = zip(code.co_freevars, function.__closure__ or (), strict=True)
        if cells := [cell for name, cell in closure if name in cell_names]:
            self._watch(partial(map, _contents, cells))
        if not is_library:
            self._watch(partial(map, function.__globals__.get, global_names))
            if "globals" in global_names:
                self._namespace(function.__globals__, _Space.OPEN)
            if vars(function):
                self._namespace(vars(function), _Space.NAMED)

    def _class(self, kind: type) -> None:
        self._pending += kind.__bases__
        if not _is_foreign(kind):
            self._namespace(vars(kind), _Space.STOCK if _is_library(kind.__module__) else _Space.NAMED)

    def _object(self, item: Any) -> None:
        kind = type(item)
        self._pending.append(kind)
        self.has_hidden_state |= isinstance(item, Iterator) and not isinstance(item, IOBase)
        if isinstance(item, tuple | frozenset):
            self._pending += item
        elif isinstance(item, list | set | deque):
            self._watch(item.__iter__)
        elif isinstance(item, dict):
            self._watch(partial(_entries, item))
        if kind.__dictoffset__:
            is_open = kind is SimpleNamespace or not _is_foreign(kind)
            self._namespace(object.__getattribute__(item, "__dict__"), _Space.OPEN if is_open else _Space.NAMED)
        slotted = (base for base in kind.__mro__ if "__slots__" in vars(base) and not _is_library(base.__module__))
        if slots := [each for base in slotted for each in vars(base).values() if type(each) is MemberDescriptorType]:
            self._watch(partial(map, partial(_slot, item), slots))


def _entries(table: Mapping[Any, object]) -> tuple[object, ...]:
    return *table, *table.values()


def _named(space: Mapping[str, object], present: list[str], absent: set[str]) -> tuple[object, ...]:
    """A name that was absent matters too: it would hide a class's attribute."""
    return space.keys().isdisjoint(absent), *map(space.get, present)


def _contents(cell: CellType) -> object:
    with suppress(ValueError):
        return cell.cell_contents
    return cell


def _slot(owner: object, slot: MemberDescriptorType) -> object:
    with suppress(AttributeError):
        return slot.__get__(owner)
    return slot
