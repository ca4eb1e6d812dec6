"""Shares common subexpressions, and drops copies and dead nodes. Opaque nodes stay as they are, and where they are."""

from collections.abc import Hashable
from dataclasses import replace

from hybrid.tracing.jit.nodes import Graph, Node, OpaqueNode, Value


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
            first = earlier.setdefault((node.operation, node.inputs, repr(node.scalars)), node.outputs)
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
            if node.operation.is_copy and not node.inputs[0].needs_copy:
                originals[node.outputs[0]] = node.inputs[0]
        nodes.append(node)
    return Graph(tuple(nodes), graph.results)


def drop_dead(graph: Graph) -> Graph:
    """A node that can raise is not dead, because the eager function would raise."""
    needed = set(graph.results)
    nodes: list[Node] = []
    for node in reversed(graph.nodes):
        if isinstance(node, OpaqueNode) or not needed.isdisjoint(node.outputs) or node.operation.may_fault:
            nodes.append(node)
            needed.update(node.inputs)
    return Graph(tuple(reversed(nodes)), graph.results)
