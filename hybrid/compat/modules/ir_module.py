"""What `lower` gives: functions by name, as TVM's nodes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from hybrid.compat.modules.module import MissingFunctionError
from hybrid.errors import CompileError
from hybrid.frontends.tir.lowered import Lowered
from hybrid.frontends.tir.stmt import PrimFunc, Stmt
from hybrid.frontends.tir.translate import translate
from hybrid.frontends.tir.view import view


class IRModule:
    """A lowered function is shown through a view, which is made when it is first asked for. Building needs none."""

    def __init__(self, functions: Mapping[str, PrimFunc | Lowered] | None = None) -> None:
        self._entries: dict[str, PrimFunc | Lowered] = {}
        self._views: dict[Lowered, PrimFunc] = {}
        for name, function in (functions or {}).items():
            self[name] = function

    @staticmethod
    def from_expr(expr: PrimFunc) -> IRModule:
        attrs = expr.attrs if isinstance(expr, PrimFunc) else None
        return IRModule({(attrs or {}).get("global_symbol", "main"): expr})

    @property
    def functions(self) -> dict[str, PrimFunc]:
        return {name: self[name] for name in self._entries}

    @property
    def name(self) -> str:
        """That of the first function. In TVM 0.6, `lower` gives the function itself."""
        return next(iter(self._entries))

    @property
    def body(self) -> Stmt:
        return self[self.name].body

    def __getitem__(self, name: str) -> PrimFunc:
        if name not in self._entries:
            remedy = f"It has {', '.join(self._entries) or 'none'}."
            raise MissingFunctionError(f"the module has no function `{name}`", remedy=remedy)
        entry = self._entries[name]
        if isinstance(entry, PrimFunc):
            return entry
        if entry not in self._views:
            self._views[entry] = view(entry)
        return self._views[entry]

    def __setitem__(self, name: str, function: PrimFunc | Lowered) -> None:
        if not isinstance(function, PrimFunc | Lowered):
            raise CompileError(f"a module holds PrimFuncs, and `{name}` is a {type(function).__name__}")
        self._entries[name] = function

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def update(self, other: IRModule | Mapping[str, PrimFunc]) -> None:
        for name, function in (other._entries if isinstance(other, IRModule) else other).items():
            self[name] = function

    def get_global_vars(self) -> list[str]:
        return list(self._entries)

    def lowered(self) -> dict[str, Lowered]:
        return {
            name: entry if isinstance(entry, Lowered) else translate(name, entry.arguments, entry.body)
            for name, entry in self._entries.items()
        }

    def astext(self, *_: Any, **__: Any) -> str:
        return "\n\n".join(f"@{name} = {function}" for name, function in self.functions.items())

    __repr__ = script = astext
