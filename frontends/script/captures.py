"""Values that a function takes from its globals and closure, and whether they have changed since."""

import builtins
import difflib
from collections.abc import Callable, Iterable
from functools import partial
from types import CellType, FunctionType

import numpy as np

from hybrid.frontends.script.intrinsics import SUPPLIED
from hybrid.frontends.script.values import Refusal

_MISSING = object()
_COMPARED_BY_VALUE = (bool, int, float, str, np.generic)


class Captures:
    def __init__(self) -> None:
        self._seen: dict[object, tuple[Callable[[], object], object]] = {}

    def name(self, function: FunctionType, name: str, local_names: Iterable[str]) -> object:
        code = function.__code__
        if name in code.co_freevars:
            value = self._watch(
                (function, name), partial(_contents, (function.__closure__ or ())[code.co_freevars.index(name)])
            )
        else:
            value = self._watch((function, name), partial(function.__globals__.get, name, _MISSING))
            if value is _MISSING:
                value = SUPPLIED.get(name, getattr(builtins, name, _MISSING))
        if value is _MISSING:
            close = difflib.get_close_matches(name, [*local_names, *SUPPLIED, *function.__globals__], n=1, cutoff=0.75)
            remedy = f"Did you mean `{close[0]}`?" if close else "Assign it first, or pass it as an argument."
            raise Refusal(f"unknown name `{name}`", remedy)
        return value

    def attribute(self, owner: object, name: str) -> object:
        value = self._watch((id(owner), name), partial(getattr, owner, name, _MISSING))
        if value is _MISSING:
            label = getattr(owner, "__name__", type(owner).__name__)
            raise Refusal(f"{label} has no attribute `{name}`", "Check the spelling.")
        return value

    def _watch(self, key: object, read: Callable[[], object]) -> object:
        value = read()
        self._seen[key] = read, _snapshot(value)
        return value

    def unchanged(self) -> bool:
        for read, before in self._seen.values():
            now = read()
            if now is not before and not _same(now, before):
                return False
        return True


def _contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


def _snapshot(value: object) -> object:
    """Lists can change in place, so a copy is kept."""
    return [_snapshot(item) for item in value] if isinstance(value, list | tuple) else value


def _same(now: object, before: object) -> bool:
    if isinstance(now, list | tuple):
        return isinstance(before, list) and len(now) == len(before) and all(map(_same, now, before))
    # By spelling, which tells 1 from 1.0 and 0.0 from -0.0.
    return now is before or (
        type(now) is type(before) and isinstance(now, _COMPARED_BY_VALUE) and repr(now) == repr(before)
    )
