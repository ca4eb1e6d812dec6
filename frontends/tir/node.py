"""What all of TVM's tree nodes have in common."""

from __future__ import annotations

from collections.abc import Iterable
from importlib import import_module
from typing import Any, ClassVar, Self, SupportsIndex, TypeVar, overload

from hybrid.errors import Span

T = TypeVar("T")


class Node:
    """A node is hashed by identity, and never changed once it is made."""

    FIELDS: ClassVar[tuple[str, ...]] = ()  # everything that it stores, other than its span
    span: Span | None = None

    def same_as(self, other: object) -> bool:
        return self is other

    def replace(self, **fields: object) -> Self:
        """A copy with other values, which are taken as they are, in some of its fields."""
        changed = object.__new__(type(self))
        vars(changed).update(vars(self), **fields)
        return changed

    def __copy__(self) -> Self:
        return self.replace()

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return _reduced(self)

    def __str__(self) -> str:
        from hybrid.frontends.tir.printer import show

        return show(self)

    def __repr__(self) -> str:
        from hybrid.frontends.tir.printer import show

        return show(self, typed=False)


class _EitherSequence:
    """Programs treat TVM's sequences as lists as often as tuples, so they compare with and join to both."""

    __slots__ = ()

    def __eq__(self: Any, other: object) -> bool:
        return isinstance(other, list | tuple) and tuple(self) == tuple(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __add__(self: Any, other: Iterable[Any]) -> Any:
        return (Slice if isinstance(other, list) or isinstance(self, list) else Array)([*self, *other])

    def __radd__(self: Any, other: Iterable[Any]) -> Any:
        return (Slice if isinstance(other, list) or isinstance(self, list) else Array)([*other, *self])


class Slice(_EitherSequence, list[T]):
    """A part of an Array. As in TVM it is a list, which a program may go on to change."""


class Array(_EitherSequence, tuple[T, ...]):
    __slots__ = ()
    __hash__ = tuple.__hash__

    @overload  # type: ignore[override]
    def __getitem__(self, key: SupportsIndex) -> T: ...
    @overload
    def __getitem__(self, key: slice) -> Slice[T]: ...
    def __getitem__(self, key: Any) -> Any:
        found = super().__getitem__(key)
        return Slice(found) if isinstance(key, slice) else found

    def __repr__(self) -> str:
        return repr(list(self))

    def __copy__(self) -> Self:
        return self

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return _reduced(self)


def _reduced(value: object) -> Any:
    """Pickle and `deepcopy` go through the stored format, which knows every kind of node, and so is found by name."""
    return import_module("hybrid.frontends.stored").reduced(value)
