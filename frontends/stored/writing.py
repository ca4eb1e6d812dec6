"""Nodes as a flat table, so that the depth of a graph costs no stack.

A row is `[class, span, *fields]`. In it a JSON list is an Array, and a JSON object has one key, which says what it
holds: `{"node": row}`, `{"float": "nan"}`, `{"list": [...]}`, `{"tuple": [...]}` or `{"dict": [[key, value], ...]}`.
"""

import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import astuple
from typing import Any

import numpy as np

from hybrid.errors import Span, user_span
from hybrid.frontends.stored.schema import FORMAT, LINKS, SCHEMA, VERSION, fits
from hybrid.frontends.te.tensor import Operation, TensorSlice
from hybrid.frontends.tir.functor import post_order
from hybrid.frontends.tir.node import Array, Node, StorageError, unsupported

_NAMES = {cls: name for name, (cls, _) in SCHEMA.items()}


def checksum(document: dict[str, Any]) -> str:
    """Of the content, so a file may be reformatted. It catches the damage that leaves another valid program."""
    content = [document["spans"], document["nodes"], document["root"]]
    return hashlib.sha256(json.dumps(content, separators=(",", ":")).encode()).hexdigest()[:16]


def write(root: object) -> tuple[str, list[Node]]:
    """The text, and the node of each row."""
    try:
        root = _plain(root)
    except RecursionError:
        problem = "cannot save a list or a dict that holds itself, or is nested so deep"
        raise StorageError(problem, user_span()) from None
    nodes, fields = _ordered(root)
    rows = {id(node): row for row, node in enumerate(nodes)}
    spans: dict[Span, int] = {}
    table = [
        [_NAMES[type(node)], node.span and spans.setdefault(node.span, len(spans))]
        + [_encoded(value, rows) for value in fields[id(node)].values()]
        for node in nodes
    ]
    document = {"format": FORMAT, "version": VERSION, "spans": list(map(astuple, spans)), "nodes": table}
    document["root"] = _encoded(root, rows)
    return json.dumps(document | {"checksum": checksum(document)}, allow_nan=False), nodes


def _ordered(root: object) -> tuple[list[Node], dict[int, dict[str, Any]]]:
    """Each node after those that it holds, and the fields of each."""
    fields: dict[int, dict[str, Any]] = {}
    starts = list(_nodes_in(root))

    def held(node: Node) -> Iterator[Node]:
        own = fields[id(node)] = _fields(node)
        starts.extend(_nodes_in([value for name, value in own.items() if name in LINKS]))
        return _nodes_in([value for name, value in own.items() if name not in LINKS])

    return list(post_order(starts, held)), fields


def _fields(node: Node) -> dict[str, Any]:
    if type(node) not in _NAMES:
        raise unsupported(node)
    kinds = SCHEMA[_NAMES[type(node)]][1]
    fields = {name: getattr(node, name) for name in kinds}
    if isinstance(node, Operation):
        fields["outputs"] = Array({"shape": tensor.shape, "dtype": tensor.dtype} for tensor in node.outputs)
    fields = {name: _plain(value) for name, value in fields.items()}
    for name, kind in kinds.items():
        if not fits(fields[name], kind):
            raise StorageError(f"cannot save a {type(node).__name__} whose `{name}` is {fields[name]!r}", user_span())
    return fields


def _plain(value: Any) -> Any:
    """With only the types that a file can hold."""
    if value is None or isinstance(value, Node | bool):
        return value
    if isinstance(value, np.generic):
        return _plain(value.item())
    if isinstance(value, TensorSlice):
        return value.asobject()
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    for sequence in (Array, tuple, list):
        if isinstance(value, sequence):
            return sequence(map(_plain, value))
    for scalar in (int, float, str):
        if isinstance(value, scalar):
            return scalar(value)
    raise unsupported(value)


def _nodes_in(value: object) -> Iterator[Node]:
    if isinstance(value, Node):
        yield value
    elif isinstance(value, dict | tuple | list):
        for item in value.items() if isinstance(value, dict) else value:
            yield from _nodes_in(item)


def _encoded(value: object, rows: dict[int, int]) -> object:
    match value:
        case Node():
            return {"node": rows[id(value)]}
        case float():
            return {"float": repr(value)}
        case dict():
            return {"dict": [[_encoded(key, rows), _encoded(item, rows)] for key, item in value.items()]}
        case tuple() | list():
            items = [_encoded(item, rows) for item in value]
            return items if isinstance(value, Array) else {type(value).__name__: items}
    return value
