"""A graph that is ready to run: a launch for each group and each opaque node, and when each array is let go."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from math import prod
from typing import Any

from hybrid.dispatch.launcher import Launcher
from hybrid.dispatch.shapes import EXACT_VARIANTS, ShapeHistory
from hybrid.dispatch.shortcuts import repeatable
from hybrid.driver.cache import AnyBuild, Runnable, load, machine_for, warn_about
from hybrid.errors import CompileError, Span
from hybrid.frontends.signature import Result, Size, TensorArgument, Translation
from hybrid.ir import linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import FLOAT32, FLOAT64, INT64, Number
from hybrid.ir.nodes import Program
from hybrid.ir.rebuilding import Names, map_operands, transform
from hybrid.ir.traversal import Access, statements, walk
from hybrid.planning.targets import Target
from hybrid.runtime import native
from hybrid.runtime.bounded import BoundedCache
from hybrid.runtime.cuda.array import Storage, moved
from hybrid.runtime.cuda.device import Device
from hybrid.tracing.jit.graph import Graph, KernelNode, Node, OpaqueNode, Value, bypass_copies, drop_dead, share_common
from hybrid.tracing.jit.groups import Wiring, groups_of

# Fusion looks at a window of nodes at a time, so that its cost grows with the graph's length and no faster.
_MOST_NODES = 48
_MOST_SIZE = 4000  # IR nodes
_MOST_FAMILIES = 2048
_SCALING = ("mul", "floordiv", "mod")  # an index is affine only while their constants are known


@dataclass(frozen=True)
class Unit:
    """What one launch will do: a group, or an opaque node, which has no program."""

    nodes: tuple[Node, ...]  # a cheap node may be computed again in several
    program: Program | None
    inputs: tuple[Value, ...]
    scalars: tuple[Number, ...]
    outputs: tuple[Value, ...]
    reasons: dict[Value, str]  # why fusion kept each of these outputs


@dataclass(frozen=True)
class Launch(Unit):
    run: Callable[[tuple[Storage, ...]], Sequence[Storage]]
    build: AnyBuild | None = None
    sizes: tuple[int, ...] = ()  # the values of the compiled program's


class Plan:
    def __init__(self, graph: Graph, fuse: bool, device: Device | None, history: SizeHistory) -> None:
        shared, self.fuse, self.device = share_common(graph), fuse, device
        with native.COMPILER_LOCK:
            self.graph = drop_dead(bypass_copies(shared))
            self.launches = [_launch(each, device, history) for each in units_of(self.graph, fuse, machine_for(device))]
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


def units_of(graph: Graph, fuse: bool, machine: Target) -> Iterator[Unit]:
    uses = Counter(value for node in graph.nodes for value in node.inputs) + Counter(graph.results)
    windows = _windows(graph.nodes, uses) if fuse else (([node], "fusion is off") for node in graph.nodes)
    for nodes, ending in windows:
        if len(nodes) > 1:
            yield from _fused([node for node in nodes if isinstance(node, KernelNode)], uses, ending, machine)
        else:
            yield _alone(nodes[0], ending)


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


def _alone(node: Node, ending: str) -> Unit:
    program, scalars = (node.callee.program, node.scalars) if isinstance(node, KernelNode) else (None, ())
    return Unit((node,), program, node.inputs, scalars, node.outputs, dict.fromkeys(node.outputs, ending))


def _run_opaque(node: OpaqueNode, device: Device, inputs: tuple[Storage, ...]) -> list[Storage]:
    """A call that takes no array makes its results on the host."""
    return [moved(array, device) for array in node.run(inputs)]


def _fused(nodes: list[KernelNode], uses: Counter[Value], ending: str, machine: Target) -> Iterator[Unit]:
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
    for group in groups_of(wiring, machine):
        yield Unit(
            tuple(nodes[at] for at in group.members),
            group.program,
            tuple(values[at] for at in group.inputs),
            tuple(scalars[at] for at in group.scalars),
            tuple(values[at] for at in group.outputs),
            {values[at]: group.reasons.get(at, ending if at in wiring.kept else "") for at in group.outputs},
        )


def _launch(unit: Unit, device: Device | None, history: SizeHistory) -> Launch:
    program, inputs, outputs = unit.program, unit.inputs, unit.outputs
    if program is None:
        (node,) = unit.nodes
        assert isinstance(node, OpaqueNode)
        return Launch(**vars(unit), run=partial(_run_opaque, node, device) if device else node.run)
    general, sizes, numbers = history.generalise(tuple(value.slot for value in outputs), program)
    try:
        executable = _loaded(general, device)
    except CompileError:  # a back end may need an extent as a constant
        executable, sizes, numbers = _loaded(program, device), (), []
    copied, scalars = [number for number, value in enumerate(inputs) if value.needs_copy], (*unit.scalars, *numbers)
    returns = tuple(Result("output", number) for number in range(len(outputs)))
    translation = Translation(executable.build.scheduled, (*range(len(inputs)),), (), returns, lambda: True, scalars)
    run = repeatable(Launcher(translation, executable, sizes, device, copied), inputs)
    return Launch(unit.nodes, program, inputs, scalars, outputs, unit.reasons, run, executable.build, sizes)


def _loaded(program: Program, device: Device | None) -> Runnable:
    return _compiled(program, (program.span, *(node.span for node in walk(program.body))), device, machine_for(device))


@lru_cache(maxsize=512)
def _compiled(program: Program, _spans: tuple[Span | None, ...], device: Device | None, machine: Target) -> Runnable:
    executable = load(program, device, machine)
    warn_about(executable.build)
    return executable


@dataclass
class _Family:
    """Programs that differ only in their constants."""

    exact_floats: list[list[ir.Const]]  # the first sets of them
    shapes: ShapeHistory = field(default_factory=ShapeHistory)
    changed_floats: set[int] = field(default_factory=set)


class SizeHistory:
    """Lets a group that keeps meeting new shapes share one compile among them, as a kernel does.

    Its program is always made for exact shapes. The constants that have changed from trace to trace then become
    arguments. The general program runs only with values that make it the exact one again, so it needs no proofs.
    """

    def __init__(self) -> None:
        self._families = BoundedCache[Hashable, _Family](_MOST_FAMILIES)

    def generalise(self, group: Hashable, program: ir.Program) -> tuple[ir.Program, tuple[int, ...], list[Number]]:
        """The program to compile, the values of its sizes, and those of the scalars that it has gained."""
        constants: list[ir.Const] = []

        def note(constant: ir.Const) -> ir.Expr:
            constants.append(constant)
            return ir.Const(0, constant.dtype)

        outline = _map_constants(program, note)
        floats = [constant for constant in constants if constant.dtype is not INT64]
        if (family := self._families.get((group, outline))) is None:
            family = self._families[group, outline] = _Family([floats])
        family.changed_floats |= {at for at, constant in enumerate(floats) if constant != family.exact_floats[0][at]}
        if floats not in family.exact_floats and len(family.exact_floats) < EXACT_VARIANTS:
            family.exact_floats.append(floats)
        integers = tuple(int(constant.value) for constant in constants if constant.dtype is INT64)
        (general,), values = family.shapes.generalise((TensorArgument(0, INT64, integers),))
        if not values and floats in family.exact_floats:
            return program, (), []
        assert isinstance(general, TensorArgument)

        names = Names(program)
        typical = {each.number: each.typical for each in general.shape if isinstance(each, Size)}
        sizes = [ir.Var(names.fresh("size")) for _ in values]
        scalars = {at: ir.Var(names.fresh("number"), floats[at].dtype) for at in sorted(family.changed_floats)}
        next_integer = (_extent(each, sizes) for each in general.shape)
        next_float = (scalars.get(at, constant) for at, constant in enumerate(floats))
        program = _map_constants(
            program, lambda constant: next(next_integer if constant.dtype is INT64 else next_float)
        )
        planned_for = tuple((size, typical[number]) for number, size in enumerate(sizes))
        program = replace(program, scalars=(*program.scalars, *scalars.values()), sizes=planned_for)
        return program, values, [floats[at].value for at in scalars]


def _extent(number: int | Size, sizes: list[ir.Var]) -> ir.Expr:
    if isinstance(number, int):
        return ir.Const(number)
    return linear.mul(linear.add(sizes[number.number], number.offset), -1 if number.negated else 1)


def _map_constants(program: ir.Program, change: Callable[[ir.Const], ir.Expr]) -> ir.Program:
    """Changes each constant that could as well be an argument, in a fixed order."""

    def operand(expr: ir.Expr) -> ir.Expr:
        return change(expr) if isinstance(expr, ir.Const) and expr.dtype in (INT64, FLOAT32, FLOAT64) else expr

    temporaries = (stmt.buffer for stmt in statements(program.body) if isinstance(stmt, ir.Allocate))
    buffers = {
        old: replace(
            old, shape=tuple(map(operand, old.shape)), strides=old.strides and tuple(map(operand, old.strides))
        )
        for old in (*program.inputs, *program.outputs, *temporaries)
    }

    def visit(node: Any) -> Any:
        if isinstance(node, Access | ir.Allocate):
            node = replace(node, buffer=buffers[node.buffer])
        scales = isinstance(node, ir.Op) and node.dtype is INT64 and node.name in _SCALING
        return node if scales else map_operands(node, operand)

    inputs, outputs = (tuple(buffers[old] for old in each) for each in (program.inputs, program.outputs))
    return replace(program, inputs=inputs, outputs=outputs, body=transform(program.body, visit))
