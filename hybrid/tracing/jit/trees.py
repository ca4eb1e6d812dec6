"""Nested tuples, lists and dicts, taken apart into their leaves and put together again."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

Outline = tuple[type, tuple[Any, ...] | None, tuple["Outline", ...]] | None  # a type, its keys and its items; or a leaf


def flatten(tree: Any, leaves: list[Any]) -> Outline:
    """Appends the tree's leaves."""
    if isinstance(tree, tuple | list):
        return type(tree), None, tuple([flatten(item, leaves) for item in tree])
    if isinstance(tree, dict):
        kind = OrderedDict if isinstance(tree, OrderedDict) else dict
        return kind, tuple(tree), tuple([flatten(item, leaves) for item in tree.values()])
    leaves.append(tree)
    return None


def rebuild(outline: Outline, leaves: Iterator[Any]) -> Any:
    if outline is None:
        return next(leaves)
    kind, keys, parts = outline
    items = [rebuild(part, leaves) for part in parts]
    return getattr(kind, "_make", kind)(items) if keys is None else kind(zip(keys, items, strict=True))


def leaves_of(tree: Any) -> list[Any]:
    leaves: list[Any] = []
    flatten(tree, leaves)
    return leaves


def map_leaves(change: Callable[[Any], Any], tree: Any) -> Any:
    leaves: list[Any] = []
    outline = flatten(tree, leaves)
    return rebuild(outline, map(change, leaves))
