"""What a traced function finds as it runs: `tvm` without an import, and attributes that read as TVM's constants."""

import threading
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any

import numpy as np

from hybrid.frontends.guards.spelling import global_names
from hybrid.frontends.supplied import SUPPLIED_MODULES
from hybrid.frontends.tir.expr import const

_LOCK = threading.Lock()
_BORROWERS: Counter[tuple[int, str]] = Counter()  # for each module's globals and name; traces nest, and run on threads


@contextmanager
def supplied_names(functions: Iterable[FunctionType]) -> Iterator[None]:
    """Lends the missing names to the modules of the functions that are reached. Copies would not serve for methods."""
    wanted = {
        (id(function.__globals__), name): function.__globals__
        for function in functions
        for name in global_names(function.__code__) & SUPPLIED_MODULES.keys()
    }
    with _LOCK:
        lent = {key: namespace for key, namespace in wanted.items() if key[1] not in namespace or _BORROWERS[key]}
        _BORROWERS.update(lent.keys())
        for (_, name), namespace in lent.items():
            namespace.setdefault(name, SUPPLIED_MODULES[name])
    try:
        yield
    finally:
        with _LOCK:
            _BORROWERS.subtract(lent.keys())
            for (owner, name), namespace in lent.items():
                if not _BORROWERS[owner, name]:
                    del _BORROWERS[owner, name]
                    if namespace.get(name) is SUPPLIED_MODULES[name]:
                        del namespace[name]


class _Constant:
    value: Any

    @property
    def dtype(self) -> str:
        return const(self.value).dtype

    def astype(self, dtype: str) -> Any:
        return const(self.value, dtype)


class _Int(_Constant, int):
    value = property(int.__int__)


class _Bool(_Constant, int):
    value = property(bool)


class _Float(_Constant, float):
    value = property(float.__float__)


class _Text(str):
    value = property(str.__str__)


def as_attribute(value: object, attributes_read: Collection[str]) -> object:
    """`attributes_read` are the names that the function puts after a dot. Without need, a value stays what it is."""
    if isinstance(value, np.generic):
        value = value.item()
    if type(value) is bool:  # which has no subclasses, so its stand-in fails `is True`
        return _Bool(value) if "value" in attributes_read else value
    if type(value) is str:
        return _Text(value) if "value" in attributes_read else value
    kind = {int: _Int, float: _Float}.get(type(value))
    return kind(value) if kind else value
