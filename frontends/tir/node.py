"""What all of TVM's tree nodes have in common."""

from collections.abc import Iterable
from typing import Any, Self, SupportsIndex, TypeVar, overload

from hybrid.errors import HybridError, Span, user_span
from hybrid.frontends.tir.datatypes import spelled
from hybrid.frontends.tir.printer import Printer

T = TypeVar("T")


class Node:
    """A node is hashed by identity, and never changed once it is made."""

    span: Span | None = None

    def stored_fields(self) -> dict[str, Any]:
        """All but its span, in the order that its constructor sets them."""
        return {name: value for name, value in vars(self).items() if name != "span"}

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
        """`frontends/stored` tells `copyreg` how to pickle the classes that it knows. This is reached for any other."""
        raise unsupported(self)

    def __str__(self) -> str:
        return "\n".join(Printer(typed=True).lines(self)) if type(self).__repr__ is Node.__repr__ else repr(self)

    def __repr__(self) -> str:
        return "\n".join(Printer(typed=False).lines(self))


class Stmt(Node): ...


class PrimType(Node):
    def __init__(self, dtype: object) -> None:
        self.dtype = spelled(dtype)


class PointerType(Node):
    def __init__(self, element_type: PrimType, storage_scope: str = "") -> None:
        self.element_type, self.storage_scope = element_type, storage_scope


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


def listed(value: Any) -> list[Any]:
    """For an argument that may be one item, several, or None."""
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


class StorageError(HybridError, ValueError, RuntimeError):
    """Something cannot be saved, or a file cannot be loaded."""


def unsupported(value: object) -> StorageError:
    remedy = "Give schedules, tensors, expressions and statements, with numbers and strings, in lists and dicts."
    return StorageError(f"cannot save a {type(value).__name__}", user_span(), remedy)
