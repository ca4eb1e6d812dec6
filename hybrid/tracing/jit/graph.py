"""A graph is a list of nodes, in the order of the calls that made them. A value is an array that a run will have."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from hybrid.errors import Span
from hybrid.ir.dtypes import Number
from hybrid.ir.nodes import For, Load, Program, Store
from hybrid.ir.traversal import may_fault, statements, walk
from hybrid.runtime.cuda.array import Storage
from hybrid.transforms.passes.pipeline import BEFORE_SCHEDULING, run_passes


@dataclass(frozen=True, eq=False)
class Value:
    slot: int  # its place in a run's list of arrays
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    strides: tuple[int, ...] | None = None  # in elements, unless it is dense
    needs_copy: bool = False  # compiled code cannot read it where it lies


class Callee:
    """A kernel for one signature. Equal programs get the same object, so it compares by identity."""

    def __init__(self, program: Program) -> None:
        self.program = program

    @staticmethod
    def of(program: Program) -> "Callee":
        return _callee(program, program.span)

    @cached_property
    def canonical(self) -> Program:
        return run_passes(self.program, BEFORE_SCHEDULING)

    @cached_property
    def size(self) -> int:
        return sum(1 for _ in walk(self.canonical.body))

    @cached_property
    def may_fault(self) -> bool:
        return may_fault(self.canonical.body)

    @cached_property
    def is_copy(self) -> bool:
        program = self.canonical
        match program.inputs, program.outputs, [each for each in statements(program.body) if not isinstance(each, For)]:
            case [source], [copy], [Store(_, indices, value)]:
                return (source.shape, source.strides) == (copy.shape, None) and value == Load(source, indices)
        return False


@lru_cache(maxsize=1024)
def _callee(program: Program, _definition: Span | None) -> Callee:
    return Callee(program)


@dataclass(frozen=True, eq=False)
class KernelNode:
    """A call that only reads its inputs. They are in the order of the program's, as are its scalars and outputs."""

    callee: Callee
    inputs: tuple[Value, ...]
    scalars: tuple[Number, ...]
    outputs: tuple[Value, ...]
    span: Span | None

    @property
    def name(self) -> str:
        return self.callee.program.name


@dataclass(frozen=True, eq=False)
class OpaqueNode:
    """A call that is made just as it would be eagerly, and that no other moves past."""

    name: str
    reason: str
    run: Callable[[tuple[Storage, ...]], Sequence[Storage]]
    inputs: tuple[Value, ...]
    written: tuple[Value, ...]  # the inputs that it may change, keep or return
    outputs: tuple[Value, ...]
    span: Span | None


Node = KernelNode | OpaqueNode


@dataclass(frozen=True)
class Graph:
    nodes: tuple[Node, ...]
    results: tuple[Value, ...]


def share_common(graph: Graph) -> Graph:
    """Two equal calls stay apart if that could be seen: if either's result is written, or both are returned."""
    written = {value for node in graph.nodes if isinstance(node, OpaqueNode) for value in node.written}
    returned = set(graph.results)
    same: dict[Value, Value] = {}
    earlier: dict[Hashable, tuple[Value, ...]] = {}
    nodes: list[Node] = []
    for node in graph.nodes:
        node = replace(node, inputs=tuple(same.get(value, value) for value in node.inputs))
        if isinstance(node, OpaqueNode):
            earlier.clear()  # any argument may be another name for what it writes
        elif written.isdisjoint(node.outputs):
            first = earlier.setdefault((node.callee, node.inputs, repr(node.scalars)), node.outputs)
            twins = dict(zip(node.outputs, first, strict=True))
            if first is not node.outputs and not any({*pair} <= returned for pair in twins.items()):
                same |= twins
                returned |= {twin for value, twin in twins.items() if value in returned}
                continue
        nodes.append(node)
    return Graph(tuple(nodes), tuple(same.get(value, value) for value in graph.results))


def bypass_copies(graph: Graph) -> Graph:
    """Until something is written, a kernel may read the original in place of a copy, which is then often dead."""
    originals: dict[Value, Value] = {}
    nodes: list[Node] = []
    for node in graph.nodes:
        if isinstance(node, OpaqueNode):
            originals.clear()
        else:
            node = replace(node, inputs=tuple(originals.get(value, value) for value in node.inputs))
            if node.callee.is_copy and not node.inputs[0].needs_copy:
                originals[node.outputs[0]] = node.inputs[0]
        nodes.append(node)
    return Graph(tuple(nodes), graph.results)


def drop_dead(graph: Graph) -> Graph:
    """A node that can raise is not dead, because the eager function would raise."""
    needed = set(graph.results)
    nodes: list[Node] = []
    for node in reversed(graph.nodes):
        if isinstance(node, OpaqueNode) or not needed.isdisjoint(node.outputs) or node.callee.may_fault:
            nodes.append(node)
            needed.update(node.inputs)
    return Graph(tuple(reversed(nodes)), graph.results)
