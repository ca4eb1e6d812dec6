"""Values that a function takes from its globals and closure, and whether they have changed since."""

import builtins
import difflib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from operator import is_not
from types import CellType, FunctionType, MethodType
from typing import Any

import numpy as np

from hybrid.frontends.script.intrinsics import SUPPLIED
from hybrid.frontends.script.values import Refusal
from hybrid.frontends.supplied import SUPPLIED_MODULES

MISSING = object()
_COMPARED_BY_VALUE = (bool, int, float, str, np.generic)
_KERNEL_PARTS = ("hybrid_source", "hybrid_owner", "hybrid_strict")


class Captures:
    def __init__(self) -> None:
        self._seen: dict[object, tuple[Callable[[], object], object]] = {}

    def name(self, function: FunctionType, name: str, local_names: Iterable[str]) -> object:
        value = self.watch((function, name), reader_of(function, name))
        if value is MISSING and name not in function.__code__.co_freevars:
            value = getattr(builtins, name, None) or SUPPLIED.get(name) or SUPPLIED_MODULES.get(name) or MISSING
        if value is MISSING:
            known = [other for other in (*local_names, *SUPPLIED, *function.__globals__) if other != name]
            close = difflib.get_close_matches(name, known, n=1, cutoff=0.75)
            remedy = f"Did you mean `{close[0]}`?" if close else "Assign it first, or pass it as an argument."
            raise Refusal(f"unknown name `{name}`", remedy)
        return value

    def attribute(self, owner: object, name: str) -> object:
        value = self.watch((id(owner), name), partial(getattr, owner, name, MISSING))
        if value is MISSING:
            if owner is None:
                raise Refusal(f"None has no attribute `{name}`", "Pass an array, or test for None first.")
            label = getattr(owner, "__name__", type(owner).__name__)
            raise Refusal(f"{label} has no attribute `{name}`", "Check the spelling.")
        return value

    def item(self, table: Mapping[Any, object], key: object) -> object:
        return self.watch((id(table), "item", repr(key)), partial(table.__getitem__, key))

    def truth(self, value: object) -> bool:
        return bool(value if value is None or isinstance(value, str) else self.watch(id(value), partial(bool, value)))

    def watch(self, key: object, read: Callable[[], object]) -> object:
        """What `read` gives now. The translation is good for as long as it gives the same."""
        try:
            value = read()
        except Exception as error:
            raise Refusal(f"reading this raised {error!r}", "Correct that, or pass the value as an argument.") from None
        if key not in self._seen:
            self._seen[key] = read, _snapshot(value)
        return value

    def unchanged(self) -> bool:
        try:
            for read, before in self._seen.values():
                now = read()
                if now is not before and not _same(now, before):
                    return False
        except Exception:
            return False  # translating again reports it, at its line
        return True


def reader_of(function: FunctionType, name: str) -> Callable[[], object]:
    """What reads a name from a function's closure or globals. It gives MISSING while the name is unbound."""
    code = function.__code__
    if name in code.co_freevars:
        return partial(_contents, (function.__closure__ or ())[code.co_freevars.index(name)])
    return partial(function.__globals__.get, name, MISSING)


def _contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


@dataclass(frozen=True)
class _Copy:
    kind: type
    items: list[object]


def _snapshot(value: object) -> object:
    """Lists can change in place, so they are copied, with any tuple that holds one."""
    if not isinstance(value, list | tuple):
        return value
    items = [_snapshot(item) for item in value]
    return _Copy(type(value), items) if isinstance(value, list) or any(map(is_not, items, value)) else value


def _same(now: object, before: object) -> bool:
    if now is before:
        return True
    if isinstance(now, list | tuple):
        kind, items = (before.kind, before.items) if isinstance(before, _Copy) else (type(before), before)
        return (
            type(now) is kind and isinstance(items, Sequence) and len(now) == len(items) and all(map(_same, now, items))
        )
    if type(now) is not type(before):
        return False
    if isinstance(now, MethodType | range):
        return now == before
    if hasattr(now, "hybrid_source"):  # a kernel, which is bound afresh each time that it is read from an object
        return all(getattr(now, part) == getattr(before, part) for part in _KERNEL_PARTS)
    return isinstance(now, _COMPARED_BY_VALUE) and repr(now) == repr(before)  # which tells 0.0 from -0.0
