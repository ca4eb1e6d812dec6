"""A graph that is ready to run: a launch for each group and each opaque node, and when each array is let go."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from math import prod
from typing import Any

from hybrid.dispatch.launcher import Launcher
from hybrid.dispatch.shortcuts import Direct
from hybrid.driver.cache import AnyBuild, Runnable, load, machine_for, warn_about
from hybrid.errors import CompileError, Span
from hybrid.frontends.signature import Result, Translation
from hybrid.ir.dtypes import Number
from hybrid.ir.nodes import Program
from hybrid.ir.traversal import walk
from hybrid.planning.targets import Target
from hybrid.runtime import native
from hybrid.runtime.cuda.array import Storage, moved
from hybrid.runtime.cuda.device import Device
from hybrid.tracing.jit.graph import Graph, KernelNode, Node, OpaqueNode, Value, bypass_copies, drop_dead, share_common
from hybrid.tracing.jit.groups import Wiring, groups_of
from hybrid.tracing.jit.sizes import SizeHistory

# Fusion looks at a window of nodes at a time, so that its cost grows with the graph's length and no faster.
_MOST_NODES = 48
_MOST_SIZE = 4000  # IR nodes


@dataclass(frozen=True)
class Launch:
    nodes: tuple[Node, ...]  # a cheap node may be computed again in several launches
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    run: Callable[[tuple[Storage, ...]], Sequence[Storage]]
    build: "AnyBuild | None"
    reasons: dict[Value, str]  # why fusion kept each of these outputs
    sizes: tuple[int, ...] = ()  # the values of the compiled program's
    scalars: tuple[Number, ...] = ()


class Plan:
    def __init__(self, graph: Graph, fuse: bool, device: Device | None, history: SizeHistory) -> None:
        shared = share_common(graph)
        with native.COMPILER_LOCK:
            self.graph = drop_dead(bypass_copies(shared))
            self.launches = launches_of(self.graph, fuse, device, history)
        self.shared_count = len(graph.nodes) - len(shared.nodes)
        self.dropped_count = len(shared.nodes) - len(self.graph.nodes)
        self.result_slots = {old: new.slot for old, new in zip(graph.results, self.graph.results, strict=True)}
        needed, steps = set(self.graph.results), []
        for launch in reversed(self.launches):
            finished = {*launch.inputs, *launch.outputs} - needed
            needed.update(launch.inputs)
            slots = ([value.slot for value in values] for values in (launch.inputs, launch.outputs, finished))
            steps.append((launch.run, *slots))
        self._steps: list[Any] = steps[::-1]

    def run(self, arrays: list[Any]) -> None:
        """Fills in `arrays`, by slot. The memory of one that is let go is what the runtime hands out next."""
        at = arrays.__getitem__
        for run, inputs, outputs, finished in self._steps:
            made = run((*map(at, inputs),))
            for number, slot in enumerate(outputs):
                arrays[slot] = made[number]
            del made
            for slot in finished:
                arrays[slot] = None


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
        size = sum(each.callee.size for each in pending if isinstance(each, KernelNode))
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
    strict = [node for node in nodes if isinstance(node, KernelNode) and node.callee.program.strict]
    return f"{strict[0].name} is strict, and its neighbour is not" if len(strict) == 1 else ""


def _cheapest_cut(nodes: list[Node], uses: Counter[Value]) -> int:
    """The last place in the second half at which the fewest elements are waiting to be used."""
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
    return _launch((node,), node.callee.program, node.inputs, node.scalars, node.outputs, reasons, device, history)


def _run_opaque(node: OpaqueNode, device: Device, inputs: tuple[Storage, ...]) -> list[Storage]:
    """A call that takes no array makes its results on the host."""
    return [moved(array, device) for array in node.run(inputs)]


def _fused(
    nodes: list[KernelNode], uses: Counter[Value], ending: str, device: Device | None, history: SizeHistory
) -> Iterator[Launch]:
    values = list(dict.fromkeys(value for node in nodes for value in (*node.inputs, *node.outputs)))
    number = {value: position for position, value in enumerate(values)}.__getitem__
    used_here = Counter(value for node in nodes for value in node.inputs)
    wiring = Wiring(
        tuple(node.callee for node in nodes),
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
    copied, scalars = [number for number, value in enumerate(inputs) if value.needs_copy], (*scalars, *numbers)
    returns = tuple(Result("output", number) for number in range(len(outputs)))
    translation = Translation(executable.build.scheduled, (*range(len(inputs)),), (), returns, lambda: True, scalars)
    launcher = Launcher(translation, executable, sizes, device, copied)
    run = launcher.run if device or copied else Direct(launcher, inputs, ()).run
    return Launch(nodes, inputs, outputs, run, executable.build, reasons, sizes, scalars)


def _loaded(program: Program, device: Device | None) -> Runnable:
    return _compiled(program, (program.span, *(node.span for node in walk(program.body))), device, machine_for(device))


@lru_cache(maxsize=512)
def _compiled(program: Program, _spans: tuple[Span | None, ...], device: Device | None, machine: Target) -> Runnable:
    executable = load(program, device, machine)
    warn_about(executable.build)
    return executable
