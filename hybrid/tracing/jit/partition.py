"""Sorts the statements of a fused program into launches."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter

from hybrid.ir import nodes as ir
from hybrid.ir.interpreter import evaluate
from hybrid.ir.traversal import touched, written

_LONGEST_ROW = 8192  # cells

_Flow = tuple[int, int, ir.Buffer]  # from one statement to a later one
_Parts = list[int]  # for each statement, the position of the last one in its part


def partition(work: Sequence[ir.Stmt], makers: Mapping[str, int]) -> list[list[int]]:
    """The statements' positions, in parts that can run one after another. `makers` gives each graph value's node.

    What is left of one node stays together. So do parts between which only numbers and rows pass.
    """
    parts, flows = _by_node(work, makers)
    order: list[int] | None = None
    while order is None:
        try:
            order = _in_order(parts, flows)
        except CycleError as cycle:
            parts = _joined(parts, cycle.args[1])
    for source, target, _ in flows:
        pair = parts[source], parts[target]
        passing = [buffer for a, b, buffer in flows if (parts[a], parts[b]) == pair]
        if pair[0] != pair[1] and _are_slight(passing, work[target]):
            with suppress(CycleError):
                order = _in_order(together := _joined(parts, pair), flows)
                parts = together
    return [[position for position, part in enumerate(parts) if part == each] for each in order]


def _by_node(work: Sequence[ir.Stmt], makers: Mapping[str, int]) -> tuple[_Parts, list[_Flow]]:
    parts, flows = list(range(len(work))), []
    last_of_node: dict[int, int] = {}
    writer: dict[ir.Buffer, int] = {}
    users: dict[ir.Buffer, list[int]] = defaultdict(list)
    for position, stmt in enumerate(work):
        changes = written((stmt,))
        nodes = {makers[buffer.name] for buffer in changes if buffer.name in makers}
        sources = sorted(touched(stmt) & writer.keys(), key=lambda buffer: buffer.name)
        kin = [last_of_node[node] for node in nodes & last_of_node.keys()]
        kin += [writer[buffer] for buffer in sources if buffer.name not in makers]  # a kernel's own temporaries
        if position and not written((work[position - 1],)):  # an assertion goes with what it stands before
            kin.append(position - 1)
        kin += [at for buffer in changes for at in users[buffer]]  # what read its earlier contents
        for buffer in touched(stmt):
            users[buffer].append(position)
        parts = _joined(parts, [parts[at] for at in (position, *kin)])
        flows += [(writer[buffer], position, buffer) for buffer in sources]
        writer |= dict.fromkeys(changes, position)
        last_of_node |= dict.fromkeys(nodes, position)
    return parts, flows


def _are_slight(passing: Sequence[ir.Buffer], reader: ir.Stmt) -> bool:
    """Whether they are numbers and short rows, and the reader uses some of them again and again."""
    ranks = list(map(_rank, passing))
    cells = [math.prod(evaluate(extent, {}) for extent in buffer.shape) for buffer in passing]
    return max(ranks) <= 1 and max(cells) <= _LONGEST_ROW and (0 in ranks or max(map(_rank, touched(reader))) > 1)


def _rank(buffer: ir.Buffer) -> int:
    return sum(evaluate(extent, {}) != 1 for extent in buffer.shape)


def _joined(parts: _Parts, some: Sequence[int]) -> _Parts:
    return [max(some) if part in some else part for part in parts]


def _in_order(parts: _Parts, flows: Sequence[_Flow]) -> list[int]:
    """As near to the order of the text as may be, since that is the order in which the function let tensors go."""
    sorter = TopologicalSorter[int](dict.fromkeys(parts, ()))
    for source, target, _ in flows:
        if parts[source] != parts[target]:
            sorter.add(parts[target], parts[source])
    sorter.prepare()
    order: list[int] = []
    ready: set[int] = set()
    while ready := ready.union(sorter.get_ready()):
        order.append(min(ready))
        ready.remove(order[-1])
        sorter.done(order[-1])
    return order
