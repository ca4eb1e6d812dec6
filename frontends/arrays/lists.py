"""The methods of a list whose length depends on data. They are built on indexing and two primitives."""

from collections.abc import Callable
from typing import Any

from hybrid.frontends.arrays.primitives import primitive

LIST_METHODS: dict[str, Callable[..., Any]] = {}


def _method(function: Callable[..., Any]) -> Callable[..., Any]:
    return LIST_METHODS.setdefault(function.__name__.lstrip("_"), function)


@_method
@primitive
def append(items: Any, item: Any, /) -> None:
    items.append(item)


@primitive
def truncate(items: Any, length: Any) -> None:
    del items[length:]


@_method
def _extend(items: Any, more: Any, /) -> None:
    for item in more:
        append(items, item)


@_method
def _clear(items: Any, /) -> None:
    truncate(items, 0)


@_method
def _pop(items: Any, index: Any = None, /) -> Any:
    if not items:
        raise IndexError("pop from an empty list")
    item = items[-1 if index is None else index]
    if index is not None:
        for k in range(index % len(items) + 1, len(items)):
            items[k - 1] = items[k]
    truncate(items, len(items) - 1)
    return item


@_method
def _insert(items: Any, index: Any, item: Any, /) -> None:
    place = min(max(index + len(items) if index < 0 else index, 0), len(items))
    append(items, item)
    for k in range(len(items) - 1, place, -1):
        items[k] = items[k - 1]
    items[place] = item


@_method
def _reverse(items: Any, /) -> None:
    for k in range(len(items) // 2):
        items[k], items[-1 - k] = items[-1 - k], items[k]


@_method
def _index(items: Any, value: Any, /) -> Any:
    for k in range(len(items)):
        if items[k] == value:
            return k
    raise ValueError("the value is not in the list")


@_method
def _remove(items: Any, value: Any, /) -> None:
    _pop(items, _index(items, value))


@_method
def _count(items: Any, value: Any, /) -> Any:
    return sum(1 for item in items if item == value)


@_method
def copy(items: Any, /) -> Any:
    return [item for item in items]  # noqa: C416


def sliced(items: Any, positions: Any) -> Any:
    return [items[k] for k in positions]


def contains(items: Any, value: Any) -> Any:
    return any(item == value for item in items)


def least(items: Any) -> Any:
    return min(item for item in items)


def greatest(items: Any) -> Any:
    return max(item for item in items)
