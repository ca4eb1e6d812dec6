"""Values that a function takes from its globals and closure, and whether they have changed since."""

import builtins
import difflib
from collections.abc import Callable, Hashable, Iterable, Mapping
from types import FunctionType
from typing import Any

from hybrid.frontends.guards.guard_set import MISSING, GuardSet, copied
from hybrid.frontends.script.intrinsics import SUPPLIED
from hybrid.frontends.script.values import Refusal
from hybrid.frontends.supplied import SUPPLIED_MODULES


class Captures:
    def __init__(self) -> None:
        self._guards = GuardSet(copied)

    def name(self, function: FunctionType, name: str, local_names: Iterable[str]) -> object:
        value = self._guards.variable(function, name)
        if value is MISSING and name not in function.__code__.co_freevars:
            value = getattr(builtins, name, None) or SUPPLIED.get(name) or SUPPLIED_MODULES.get(name) or MISSING
        if value is MISSING:
            known = [other for other in (*local_names, *SUPPLIED, *function.__globals__) if other != name]
            close = difflib.get_close_matches(name, known, n=1, cutoff=0.75)
            remedy = f"Did you mean `{close[0]}`?" if close else "Assign it first, or pass it as an argument."
            raise Refusal(f"unknown name `{name}`", remedy)
        return value

    def attribute(self, owner: object, name: str) -> object:
        value = self._read("getattr({0}, {1}, {2})", owner, name, MISSING)
        if value is MISSING:
            if owner is None:
                raise Refusal(f"None has no attribute `{name}`", "Pass an array, or test for None first.")
            label = getattr(owner, "__name__", type(owner).__name__)
            raise Refusal(f"{label} has no attribute `{name}`", "Check the spelling.")
        return value

    def item(self, table: Mapping[Any, object], key: object) -> object:
        return self._read("{0}[{1}]", table, key, key=(id(table), "item", repr(key)))

    def truth(self, value: object) -> bool:
        return bool(value if value is None or isinstance(value, str) else self._read("bool({0})", value))

    def watch(self, key: Hashable, read: Callable[[], object]) -> object:
        """What `read` gives now. The translation is good for as long as it gives the same."""
        return self._read("{0}()", read, key=key)

    def _read(self, form: str, *operands: object, key: Hashable = None) -> object:
        try:
            return self._guards.watch(form, *operands, key=key)
        except Exception as error:
            raise Refusal(f"reading this raised {error!r}", "Correct that, or pass the value as an argument.") from None

    @property
    def unchanged(self) -> Callable[[], bool]:
        """The check of all that has been read so far."""
        return self._guards.compiled()
