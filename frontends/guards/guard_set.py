"""The one record of what a translation or a trace read, and the check that all of it is still the same."""

from collections.abc import Callable, Container, Hashable, Iterable
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import count, islice
from operator import is_, is_not
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from hybrid.runtime.cuda.array import Storage, on_host

MISSING = object()
_EMPTY_CELL = CellType()
_KERNEL_PARTS = ("hybrid_source", "hybrid_owner", "hybrid_strict")


class _Guard(NamedTuple):
    form: str  # an expression of our own. Whatever is the user's, even a name, is an operand
    operands: tuple[object, ...]
    expected: object


class GuardSet:
    def __init__(self, keep: Callable[[Any], object] = lambda value: value) -> None:
        """`keep` gives what is remembered of a value."""
        self.guards: dict[Hashable, _Guard] = {}
        self._keep = keep

    def watch(self, form: str, *operands: object, key: Hashable = None, is_array: bool = False) -> Any:
        """Evaluates `form`, such as "{0}.__code__", and requires that it goes on giving the same object or number.

        Of an array the elements have to stay the same, since nothing shows whether NumPy computed with them.
        """
        value = _reader(form)(*operands)
        key = key or (form, *[each if type(each) is str else id(each) for each in operands])
        if key not in self.guards:
            self.guards[key] = _Guard(form, operands, _shared_contents(value) if is_array else self._keep(value))
        return value

    def entry(self, table: dict[Any, Any], name: object) -> Any:
        """MISSING if the name is unbound, which it then has to stay."""
        if name in table:
            return self.watch("{0}[{1}]", table, name, key=(id(table), name))
        self.watch("{1} in {0}", table, name, key=(id(table), name))
        return MISSING

    def nested(self, value: object, keys: Iterable[object]) -> object:
        """What the keys lead to through plain dicts, whose other entries may change."""
        for key in keys:
            if type(value) is not dict:
                break
            value = self.entry(value, key)
        return value

    def variable(self, function: FunctionType, name: str) -> Any:
        """A name in a function's closure or globals, or MISSING."""
        if name not in (free := function.__code__.co_freevars):
            return self.entry(function.__globals__, name)
        cell = (function.__closure__ or ())[free.index(name)]
        if cell != _EMPTY_CELL:
            return self.watch("{0}.cell_contents", cell, key=id(cell))
        self.watch("{0} == {1}", cell, _EMPTY_CELL, key=id(cell))
        return MISSING

    def hold_for(self, keys: Container[Hashable]) -> bool:
        """Whether these of the guards hold, and nothing that any of them reads has been deleted."""
        try:
            found = ((key, _reader(form)(*operands), was) for key, (form, operands, was) in self.guards.items())
            return all(key not in keys or _same(now, was) for key, now, was in found)
        except Exception:
            return False

    def compiled(self) -> Callable[[], bool]:
        """The check runs on every call, so it is one function without a loop, which tries identity first."""
        values = [value for guard in self.guards.values() for value in (*guard.operands, guard.expected)]
        code = _check(tuple((guard.form, len(guard.operands)) for guard in self.guards.values()))
        names = {f"g{place}": value for place, value in enumerate(values)}
        return FunctionType(code.replace(), names | {"same": _same})  # Python tunes each copy to its own globals


@cache
def _reader(form: str) -> Callable[..., Any]:
    reader: Callable[..., Any] = eval(f"lambda a, b=None, c=None: ({form.format(*'abc')})", {})
    return reader


@lru_cache(maxsize=256)
def _check(forms: tuple[tuple[str, int], ...]) -> CodeType:
    tests, names = [], map("g{}".format, count())
    for form, arity in forms:
        *operands, expected = islice(names, arity + 1)
        tests.append(f"((now := ({form.format(*operands)})) is {expected} or same(now, {expected}))")
    # After an error the function is translated or traced again, which reports it at its line.
    source = f"def check():\n try: return {' and '.join(tests) or True}\n except Exception: return False"
    return next(each for each in compile(source, "<guards>", "exec").co_consts if isinstance(each, CodeType))


class Contents:
    """What an array holds now."""

    def __init__(self, array: Storage) -> None:
        self.array, self._layout, self._bytes = array, (array.shape, array.dtype), on_host(array).tobytes()

    def unchanged(self) -> bool:
        return self.equal(self.array)

    def equal(self, other: Storage) -> bool:
        array = np.asarray(on_host(other))
        if (array.shape, array.dtype) != self._layout:
            return False
        if array.flags.c_contiguous and not array.dtype.hasobject:  # compared in place
            return self._bytes.startswith(array.ravel().view("uint8").data)
        return self._bytes == array.tobytes()


_CONTENTS = WeakValueDictionary[int, Contents]()


def _shared_contents(array: Storage) -> Contents:
    """All the traces that depend on an array share one copy of it."""
    if (contents := _CONTENTS.get(id(array))) is None or not contents.unchanged():
        contents = _CONTENTS[id(array)] = Contents(array)
    return contents


def owner(array: Storage) -> object:
    """The object whose memory an array views."""
    found: object = array
    while (base := getattr(found, "base", None)) is not None:
        found = base
    return found


@dataclass(frozen=True)
class _Copy:
    kind: type
    items: list[object]


def copied(value: object) -> object:
    """Lists can change in place, so they are copied, with any tuple that holds one."""
    if not isinstance(value, list | tuple):
        return value
    items = [copied(item) for item in value]
    return _Copy(type(value), items) if isinstance(value, list) or any(map(is_not, items, value)) else value


def _same(now: Any, before: Any) -> bool:
    if now is before:
        return True
    kind = type(before)
    if kind is tuple or kind is _Copy:
        kind, items = (tuple, before) if kind is tuple else (before.kind, before.items)
        is_alike = type(now) is kind and len(now) == len(items)
        return is_alike and (all(map(is_, now, items)) or all(map(_same, now, items)))
    if kind is Contents:
        return bool(before.unchanged() and (now is before.array or before.equal(now)))
    if type(now) is not kind:
        return False
    if kind in (MethodType, BuiltinMethodType, range):
        return bool(now == before)
    if isinstance(now, tuple) and not hasattr(now, "__dict__"):
        return _same((*now,), (*before,))
    if kind in (int, float, str) or isinstance(now, np.number | np.bool):
        return repr(now) == repr(before)  # which tells 0.0 from -0.0
    # A kernel is bound afresh each time that it is read from an object.
    return hasattr(kind, "interpret") and all(getattr(now, part) is getattr(before, part) for part in _KERNEL_PARTS)
