"""Schedules, tensors, expressions and statements as JSON, which is also what their pickles hold.

The nodes are a flat table, so that the depth of a graph costs no stack.
A row is `[class, span, *fields]`. In it a JSON list is an Array, and a JSON object has one key, which says what it
holds: `{"node": row}`, `{"float": "nan"}`, `{"list": [...]}`, `{"tuple": [...]}` or `{"dict": [[key, value], ...]}`.
Reading trusts nothing in a table: only the classes of the schema are made, and no code is run.
"""

import copyreg
import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from hybrid.errors import Span, user_span
from hybrid.frontends.stored.consistency import contradiction
from hybrid.frontends.stored.schema import FORMAT, LINKS, SCHEMA, VERSION, fits
from hybrid.frontends.te.tensor import Operation, Tensor, TensorSlice
from hybrid.frontends.tir.functor import post_order
from hybrid.frontends.tir.node import Array, Node, StorageError, unsupported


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
        [type(node).__name__, node.span and spans.setdefault(node.span, len(spans))]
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
    cls, kinds = SCHEMA.get(type(node).__name__, (None, {}))
    if cls is not type(node):
        raise unsupported(node)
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


def _damaged(problem: str) -> StorageError:
    return StorageError(f"the saved data is damaged: {problem}", user_span(), "Save it again from its source.")


def load_json(json_str: str | bytes, _slots: Sequence[list[Node]] | None = None) -> Any:
    """What `save_json` was given. It runs no code, and refuses damaged text."""
    document = _document(json_str)
    try:
        root = _Reader(document, _slots).root()
    except RecursionError:
        raise _damaged("it is nested too deep") from None
    if document.get("checksum") != checksum(document):
        raise _damaged("it does not match its checksum")
    return root


def _document(text: str | bytes) -> dict[str, Any]:
    if not isinstance(text, str | bytes | bytearray):
        raise StorageError(f"cannot load from a {type(text).__name__}", user_span(), "Give the text of `save_json`.")
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise _damaged(f"it is not JSON ({error})") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        remedy = "Files that TVM wrote cannot be read: run the program that made them under hybrid."
        raise StorageError("this JSON was not written by hybrid's `save_json`", user_span(), remedy)
    version = document.get("version")
    if type(version) is int and version > VERSION:
        problem = f"the saved data has format version {version}, and this hybrid reads only up to {VERSION}"
        raise StorageError(problem, user_span(), "Upgrade hybrid.")
    if not fits(version, range(1, VERSION + 1)):
        raise _damaged("it has no format version")
    if not (fits(document.get("spans"), [list]) and fits(document.get("nodes"), [list]) and "root" in document):
        raise _damaged("it lacks its spans, its nodes or its root")
    return document


class _Reader:
    """`slots` has a list for each row. One that is filled holds the row's node already; the others are filled."""

    def __init__(self, document: dict[str, Any], slots: Sequence[list[Node]] | None) -> None:
        self._document, self._slots = document, slots or [[] for _ in document["nodes"]]
        if len(self._slots) != len(document["nodes"]):
            raise _damaged("it has the wrong number of nodes")
        if any(list(map(type, span)) != [str, int, int, int, str] for span in document["spans"]):
            raise _damaged("a span is not a file, a line, two columns and a text")
        self._spans = [Span(*span) for span in document["spans"]]
        self._nodes: list[Node] = []
        self._links: list[tuple[int, str, object]] = []

    def root(self) -> Any:
        for row, slot in zip(self._document["nodes"], self._slots, strict=True):
            if not slot:
                slot.append(self._node(row))
            self._nodes.append(slot[0])
        for number, name, value in self._links:
            setattr(self._nodes[number], name, self._field(self._document["nodes"][number][0], number, name, value))
        for number, node in enumerate(self._nodes):
            if problem := contradiction(node):
                raise _damaged(f"in node {number} ({type(node).__name__}), {problem}")
        return self._value(self._document["root"], "the root")

    def _node(self, row: list[Any]) -> Node:
        number = len(self._nodes)
        if not (row and isinstance(row[0], str) and row[0] in SCHEMA):
            raise _damaged(f"node {number} has the unknown class {_excerpt(row[0] if row else None)}")
        (cls, kinds), values = SCHEMA[row[0]], row[2:]
        if len(row) != 2 + len(kinds):
            raise _damaged(f"node {number} ({row[0]}) has {len(row) - 2} fields, not {len(kinds)}")
        if not (row[1] is None or fits(row[1], range(len(self._spans)))):
            raise _damaged(f"node {number} ({row[0]}) refers to a span that does not exist")
        stored = dict(zip(kinds, values, strict=True))
        self._links += [(number, name, stored.pop(name)) for name in LINKS if name in stored]
        fields = {name: self._field(row[0], number, name, value) for name, value in stored.items()}
        if cls is Tensor:
            if not 0 <= fields["value_index"] < fields["op"].num_outputs:
                raise _damaged(f"node {number} (Tensor) is an output that its operation lacks")
            output: Tensor = fields["op"].output(fields["value_index"])
            return output
        node = object.__new__(cls)
        vars(node).update(fields, span=None if row[1] is None else self._spans[row[1]])
        if isinstance(node, Operation):
            types = fields["outputs"]
            if not all(fits(each.get("shape"), tuple) and fits(each.get("dtype"), str) for each in types):
                raise _damaged(f"an output of node {number} ({row[0]}) lacks its shape or its dtype")
            node.outputs = Array(Tensor(node, index, each["shape"], each["dtype"]) for index, each in enumerate(types))
        return node

    def _field(self, cls: str, number: int, name: str, stored: object) -> Any:
        place = f"`{name}` of node {number} ({cls})"
        value = self._value(stored, place)
        if not fits(value, SCHEMA[cls][1][name]):
            raise _damaged(f"{place} cannot be {_excerpt(stored)}")
        return value

    def _value(self, stored: object, place: str) -> Any:
        match list(stored.items()) if isinstance(stored, dict) else None:
            case None if isinstance(stored, list):
                return Array(self._value(item, place) for item in stored)
            case None if not isinstance(stored, float):
                return stored
            case [("node", row)] if type(row) is int:
                if not 0 <= row < len(self._nodes):
                    raise _damaged(f"{place} refers to node {row}, which does not come before it")
                return self._nodes[row]
            case [("list" | "tuple" as kind, list(items))]:
                return (list if kind == "list" else tuple)(self._value(items, place))
            case [("float", str(digits))]:
                with suppress(ValueError):
                    return float(digits)
            case [("dict", list(pairs))] if all(isinstance(pair, list) for pair in pairs):
                items = self._value(pairs, place)
                with suppress(TypeError, ValueError):
                    return dict(items)
        raise _damaged(f"{place} cannot be {_excerpt(stored)}")


def _excerpt(stored: object) -> str:
    text = json.dumps(stored)
    return text if len(text) <= 60 else f"{text[:57]}..."


def save_json(node: object) -> str:
    """Takes a node, or lists and dicts of them. What they share is shared again after loading."""
    return write(node)[0]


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
