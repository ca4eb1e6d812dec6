"""Turns a graph's nodes into launches: one for each group, and one for each opaque node."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from math import prod
from typing import Any

from hybrid.driver.loading import AnyBuild, Runnable, load, machine_for, warn_about
from hybrid.errors import CompileError, Span
from hybrid.ir.dtypes import Number
from hybrid.ir.nodes import Program
from hybrid.ir.traversal import walk
from hybrid.planning.targets import Target
from hybrid.runtime.arrays import plain_copy
from hybrid.runtime.cuda.array import DeviceArray, Storage, moved
from hybrid.runtime.cuda.device import Device
from hybrid.runtime.foreign import library_of
from hybrid.tracing.jit.compose import Wiring
from hybrid.tracing.jit.groups import groups_of
from hybrid.tracing.jit.nodes import Graph, KernelNode, Node, OpaqueNode, Value
from hybrid.tracing.jit.sizes import SizeHistory

# Fusion looks at a window of nodes at a time, so that its cost grows with the graph's length and no faster.
_MOST_NODES = 48
_MOST_SIZE = 4000  # IR nodes


@dataclass(frozen=True)
class Launch:
    nodes: tuple[Node, ...]  # a cheap node may be computed again in several launches
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    run: Callable[[list[Storage]], Sequence[Storage]]
    build: "AnyBuild | None"
    reasons: dict[Value, str]  # why fusion kept each of these outputs
    sizes: tuple[int, ...] = ()  # the values of the compiled program's
    scalars: tuple[Number, ...] = ()


def launches_of(graph: Graph, fuse: bool, device: Device | None, history: SizeHistory) -> list[Launch]:
    uses = Counter(value for node in graph.nodes for value in node.inputs) + Counter(graph.results)
    windows = _windows(graph.nodes, uses) if fuse else (([node], "fusion is off") for node in graph.nodes)
    launches: list[Launch] = []
    for nodes, ending in windows:
        kernels = [node for node in nodes if isinstance(node, KernelNode)]
        if len(nodes) > 1:
            launches += _fused(kernels, uses, ending, device, history)
        else:
            launches.append(_alone(nodes[0], ending, device, history))
    return launches


def _windows(nodes: Sequence[Node], uses: Counter[Value]) -> Iterator[tuple[list[Node], str]]:
    """Runs of nodes that may be fused, each with the reason why it ends."""
    pending: list[Node] = []
    for node in nodes:
        if pending and (ending := _barrier(pending[-1]) or _barrier(node) or _clash(pending[-1], node)):
            yield pending, ending
            pending = []
        pending.append(node)
        size = sum(each.operation.size for each in pending if isinstance(each, KernelNode))
        if len(pending) > _MOST_NODES or (len(pending) > 1 and size > _MOST_SIZE):
            cut = _cheapest_cut(pending, uses)
            yield pending[:cut], "the group is as large as one may be"
            pending = pending[cut:]
    if pending:
        yield pending, ""


def _barrier(node: Node) -> str:
    if isinstance(node, OpaqueNode):
        return f"{node.name} {node.reason}, so nothing moves past it"
    return f"{node.name} makes an empty tensor" if any(0 in value.shape for value in node.outputs) else ""


def _clash(*nodes: Node) -> str:
    strict = [node for node in nodes if isinstance(node, KernelNode) and node.operation.program.strict]
    return f"{strict[0].name} is strict, and its neighbour is not" if len(strict) == 1 else ""


def _cheapest_cut(nodes: list[Node], uses: Counter[Value]) -> int:
    """The last place in the second half at which the fewest cells are waiting to be used."""
    waiting: Counter[Value] = Counter()
    cells = []
    for node in nodes[:-1]:
        waiting -= Counter(node.inputs)
        waiting += Counter({value: uses[value] for value in node.outputs})
        cells.append(sum(prod(value.shape) for value in waiting))
    return min(range(len(cells), len(cells) // 2, -1), key=lambda cut: cells[cut - 1])


def _alone(node: Node, ending: str, device: Device | None, history: SizeHistory) -> Launch:
    reasons = dict.fromkeys(node.outputs, ending)
    if isinstance(node, OpaqueNode):
        run = partial(_run_opaque, node, device) if device else node.run
        return Launch((node,), node.inputs, node.outputs, run, None, reasons)
    return _launch((node,), node.operation.program, node.inputs, node.scalars, node.outputs, reasons, device, history)


def _run_opaque(node: OpaqueNode, device: Device, inputs: list[Storage]) -> list[Storage]:
    """A call that takes no array makes its results on the host."""
    return [moved(array, device) for array in node.run(inputs)]


def _fused(
    nodes: list[KernelNode], uses: Counter[Value], ending: str, device: Device | None, history: SizeHistory
) -> Iterator[Launch]:
    values = list(dict.fromkeys(value for node in nodes for value in (*node.inputs, *node.outputs)))
    number = {value: position for position, value in enumerate(values)}.__getitem__
    used_here = Counter(value for node in nodes for value in node.inputs)
    wiring = Wiring(
        tuple(node.operation for node in nodes),
        tuple(tuple(map(number, node.inputs)) for node in nodes),
        tuple(tuple(map(number, node.outputs)) for node in nodes),
        frozenset(number(value) for node in nodes for value in node.outputs if uses[value] > used_here[value]),
    )
    scalars = [scalar for node in nodes for scalar in node.scalars]
    for group in groups_of(wiring, machine_for(device)):
        yield _launch(
            tuple(nodes[at] for at in group.members),
            group.program,
            tuple(values[at] for at in group.inputs),
            tuple(scalars[at] for at in group.scalars),
            tuple(values[at] for at in group.outputs),
            {values[at]: group.reasons.get(at, ending if at in wiring.kept else "") for at in group.outputs},
            device,
            history,
        )


def _launch(
    nodes: tuple[Node, ...],
    program: Program,
    inputs: tuple[Value, ...],
    scalars: tuple[Number, ...],
    outputs: tuple[Value, ...],
    reasons: dict[Value, str],
    device: Device | None,
    history: SizeHistory,
) -> Launch:
    general, sizes, numbers = history.generalise(tuple(value.slot for value in outputs), program)
    try:
        executable = _loaded(general, device)
    except CompileError:  # a back end may need an extent as a constant
        executable, sizes, numbers = _loaded(program, device), (), []
    copied = tuple(number for number, value in enumerate(inputs) if value.needs_copy)
    run = partial(_run, executable, executable.extents(sizes), (*scalars, *numbers), copied)
    return Launch(nodes, inputs, outputs, run, executable.build, reasons, sizes, (*scalars, *numbers))


def _loaded(program: Program, device: Device | None) -> Runnable:
    return _compiled(program, (program.span, *(node.span for node in walk(program.body))), device, machine_for(device))


@lru_cache(maxsize=512)
def _compiled(program: Program, _spans: tuple[Span | None, ...], device: Device | None, machine: Target) -> Runnable:
    executable = load(program, device, machine)
    warn_about(executable.build)
    return executable


def _run(
    executable: Runnable, extents: Any, scalars: tuple[Number, ...], copied: tuple[int, ...], inputs: list[Storage]
) -> list[Storage]:
    for number in copied:
        inputs[number] = plain_copy(inputs[number])
    outputs = _new_outputs(executable, extents, inputs)
    executable.run(inputs + outputs, scalars, extents)
    return outputs


def _new_outputs(executable: Runnable, extents: Any, inputs: list[Storage]) -> list[Storage]:
    """What is computed from torch's or CuPy's arrays on a GPU is that library's too, and so stays on its stream."""
    for array in inputs:
        if isinstance(array, DeviceArray) and (library := library_of(array.owner)):
            return [library.empty(layout, array.device) for layout in extents.output_layouts]
    return executable.new_outputs(extents)
