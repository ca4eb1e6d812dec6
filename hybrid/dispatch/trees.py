"""Nested tuples, lists and dicts, taken apart into their leaves and put together again."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

# A container's type, its keys if it has any, and its items. A leaf is None.
TreeDef = tuple[type, tuple[Any, ...] | None, tuple["TreeDef", ...]] | None

CONTAINERS = (tuple, list, dict)


def flatten(tree: Any) -> tuple[list[Any], TreeDef]:
    if not isinstance(tree, CONTAINERS):
        return [tree], None
    leaves: list[Any] = []
    return leaves, _flatten(tree, leaves)


def _flatten(tree: Any, leaves: list[Any]) -> TreeDef:
    items: list[TreeDef] = []
    kind, keys = type(tree), None
    if isinstance(tree, dict):
        kind, keys, tree = kind if kind is OrderedDict else dict, tuple(tree), tree.values()
    for item in tree:
        if isinstance(item, CONTAINERS):
            items.append(_flatten(item, leaves))
        else:
            leaves.append(item)
            items.append(None)
    return kind, keys, tuple(items)


def unflatten(treedef: TreeDef, leaves: Iterable[Any], plain: bool = False) -> Any:
    """With `plain`, a subclass such as `torch.Size`, which takes only some items, becomes a tuple."""
    return _unflatten(treedef, iter(leaves), plain)


def _unflatten(treedef: TreeDef, leaves: Iterator[Any], plain: bool) -> Any:
    if treedef is None:
        return next(leaves)
    kind, keys, children = treedef
    items = [next(leaves) if child is None else _unflatten(child, leaves, plain) for child in children]
    if kind is tuple:
        return tuple(items)
    if keys is not None:
        return kind(zip(keys, items, strict=True))
    return getattr(kind, "_make", tuple if plain and not issubclass(kind, list) else kind)(items)


def outermost(container: Any) -> TreeDef:
    """With each of its items as a leaf."""
    kind, keys, items = _flatten(container, []) or (tuple, None, ())
    return kind, keys, (None,) * len(items)


def leaves_of(tree: Any) -> list[Any]:
    return flatten(tree)[0]


def map_leaves(change: Callable[[Any], Any], tree: Any) -> Any:
    if not isinstance(tree, CONTAINERS):
        return change(tree)
    leaves, treedef = flatten(tree)
    return unflatten(treedef, map(change, leaves))


def leaf_count(treedef: TreeDef) -> int:
    return 1 if treedef is None else sum(map(leaf_count, treedef[2]))


def has_any(treedef: TreeDef, kinds: tuple[type, ...]) -> bool:
    """Whether one of its containers is of one of these types."""
    return treedef is not None and (treedef[0] in kinds or any(has_any(child, kinds) for child in treedef[2]))
