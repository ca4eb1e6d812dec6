"""Schedules, tensors, expressions and statements as JSON, which is also what their pickles hold."""

from __future__ import annotations

import copyreg
from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

from hybrid.frontends.stored.schema import SCHEMA
from hybrid.frontends.stored.tables import read, write
from hybrid.frontends.tir.node import Array, Node


def save_json(node: object) -> str:
    """Takes a node, or lists and dicts of them. What they share is shared again after loading."""
    return write(node)[0]


def load_json(json_str: str | bytes, _slots: Sequence[list[Node]] | None = None) -> Any:
    """What `save_json` was given. It runs no code, and refuses damaged text."""
    return read(json_str, _slots)


load_json.__module__ = "hybrid"  # the one name of ours that a pickle holds


class _Slot:
    """Stands for a node's identity in a pickle, and is loaded as an empty list.

    Each node that pickle meets, such as each item of `[s, A, B]`, is written with its whole graph. Where the graphs
    overlap they have the same slots, which pickle keeps shared: the first to be loaded fills them for the others.
    """

    def __init__(self, node: Node) -> None:
        self.node = node  # so that no other takes its id

    def __reduce__(self) -> tuple[Any, ...]:
        return list, ()


_SLOTS: WeakValueDictionary[int, _Slot] = WeakValueDictionary()  # a pickler holds them for as long as it lives


def _reduced(root: object) -> tuple[Any, ...]:
    text, nodes = write(root)
    return load_json, (text, [_SLOTS.setdefault(id(node), _Slot(node)) for node in nodes])


# Pickle and `deepcopy` go through this format. Each public module that hands out nodes imports this one.
copyreg.pickle(Array, _reduced)
for _class, _ in SCHEMA.values():
    copyreg.pickle(_class, _reduced)
