"""Writes a run of kernel calls as one program, fuses it, and cuts it into groups wherever a tensor is still stored."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from graphlib import CycleError, TopologicalSorter
from typing import Any

from hybrid.ir import nodes as ir
from hybrid.ir.interpreter import evaluate
from hybrid.ir.rebuilding import Names, transform
from hybrid.ir.traversal import Access, accesses, allocated, find, loops_in, statements, touched, written
from hybrid.planning.fusion.driver import fuse, fuse_loops
from hybrid.planning.schedule import Schedule
from hybrid.planning.targets import Target
from hybrid.tracing.jit.graph import Callee

_LAUNCH_CYCLES = 4000  # what Python spends on one more launch
_NAMES_SHOWN = 4
_LONGEST_ROW = 8192  # cells

_Flow = tuple[int, int, ir.Buffer]  # from one statement to a later one
_Parts = list[int]  # for each statement, the position of the last one in its part


@dataclass(frozen=True)
class Wiring:
    """The calls, with their values numbered in order of appearance. Equal layers of a model have equal wirings."""

    callees: tuple[Callee, ...]
    inputs: tuple[tuple[int, ...], ...]
    outputs: tuple[tuple[int, ...], ...]
    kept: frozenset[int]  # the outputs that are needed afterwards


def compose(wiring: Wiring, machine: Target) -> tuple[ir.Program, dict[str, int]]:
    """The program, and the number of the value in each of its buffers."""
    names = Names()
    buffers: dict[int, ir.Buffer] = {}
    inputs, outputs = [], []
    scalars: list[ir.Var] = []
    body: list[ir.Stmt] = []
    for callee, given, made in zip(wiring.callees, wiring.inputs, wiring.outputs, strict=True):
        program = _prepared(callee, machine)
        for number, buffer in zip(given, program.inputs, strict=True):
            if number not in buffers:
                buffers[number] = replace(buffer, name=names.fresh(buffer.name))
                inputs.append(buffers[number])
        for number, buffer in zip(made, program.outputs, strict=True):
            buffers[number] = replace(buffer, name=names.fresh(program.name if len(made) == 1 else buffer.name))
            if number in wiring.kept:
                outputs.append(buffers[number])
            else:
                body.append(ir.Allocate(buffers[number]))
        arguments = zip(program.inputs + program.outputs, given + made, strict=True)
        program = renamed(program, names, {buffer: buffers[number] for buffer, number in arguments})
        scalars += program.scalars
        body += program.body
    whole = ir.Program("graph", tuple(inputs), tuple(outputs), tuple(body), tuple(scalars), strict=program.strict)
    return whole, {buffer.name: number for number, buffer in buffers.items()}


@lru_cache(maxsize=1024)
def _prepared(callee: Callee, machine: Target) -> ir.Program:
    """The kernel with its own nests merged, which is done once however often it is called.

    A product that is a result is rounded by a cast, so that no later kernel's sum makes a multiply-add of it.
    """
    schedule = Schedule(callee.canonical)
    fuse_loops(schedule, machine)
    program = schedule.program

    def rounded(node: Any) -> Any:
        match node:
            case ir.Store(buffer, _, ir.Op("mul" | "square" | "neg") as value) if buffer in program.outputs:
                return replace(node, value=ir.Cast(value, value.dtype)) if value.dtype.is_float else node
        return node

    return program if program.strict else replace(program, body=transform(program.body, rounded))


def renamed(program: ir.Program, names: Names, chosen: Mapping[ir.Buffer, ir.Buffer]) -> ir.Program:
    """With the chosen buffers in place of its own, and fresh names for all else, given in the order of the text."""

    def fresh(name: str) -> str:
        return names.fresh(re.sub(r"(?<=.)(_\d+)+$", "", name))

    own = dict.fromkeys(
        [*program.inputs, *program.outputs, *(s.buffer for s in statements(program.body) if isinstance(s, ir.Allocate))]
    )
    buffers = {old: chosen.get(old) or replace(old, name=fresh(old.name)) for old in own}
    counters = [loop.var for loop in loops_in(program.body)]
    variables = {old: replace(old, name=fresh(old.name)) for old in (*program.scalars, *counters)}

    def rename(node: Any) -> Any:
        if isinstance(node, ir.Var):
            return variables[node]
        if isinstance(node, ir.For):
            return replace(node, var=variables[node.var])
        return replace(node, buffer=buffers[node.buffer]) if isinstance(node, Access | ir.Allocate) else node

    return replace(
        program,
        inputs=tuple(buffers[buffer] for buffer in program.inputs),
        outputs=tuple(buffers[buffer] for buffer in program.outputs),
        scalars=tuple(variables[scalar] for scalar in program.scalars),
        body=transform(program.body, rename),
    )


@dataclass(frozen=True)
class Group:
    """One program. Its arguments are given by their numbers in the wiring, and its members by their positions."""

    program: ir.Program
    members: tuple[int, ...]
    inputs: tuple[int, ...]
    scalars: tuple[int, ...]
    outputs: tuple[int, ...]
    reasons: dict[int, str]


@lru_cache(maxsize=256)
def groups_of(wiring: Wiring, machine: Target) -> tuple[Group, ...]:
    whole, numbers = compose(wiring, machine)
    schedule = Schedule(whole)
    reasons = fuse(schedule, machine, _LAUNCH_CYCLES)
    work = [stmt for stmt in schedule.program.body if not isinstance(stmt, ir.Allocate)]
    maker = {number: position for position, made in enumerate(wiring.outputs) for number in made}
    makers = {name: maker[number] for name, number in numbers.items() if number in maker}
    parts = [tuple(work[at] for at in part) for part in partition(work, makers)]
    remaining = {numbers[buffer.name] for buffer in written(work) if buffer.name in numbers}

    def group(body: ir.Block) -> Group:
        elsewhere = touched([stmt for part in parts if part is not body for stmt in part]) | set(whole.outputs)
        own, made = allocated(body), written(body) | allocated(body)
        used = list(dict.fromkeys(access.buffer for access in accesses(body)))
        inputs = tuple(buffer for buffer in used if buffer not in made)
        outputs = tuple(buffer for buffer in used if buffer in made and buffer in elsewhere)
        locals_ = (ir.Allocate(b) for b in used if b in made and b not in own and b not in elsewhere)
        scalars = tuple(var for var in dict.fromkeys(find(body, ir.Var)) if var in whole.scalars)
        members = _members(wiring, {makers[buffer.name] for buffer in made if buffer.name in makers}, remaining)
        name = _name(wiring.callees[position].program.name for position in members)
        program = ir.Program(name, inputs, outputs, (*locals_, *body), scalars, strict=whole.strict)
        return Group(
            renamed(program, Names(), {}),
            members,
            tuple(numbers[buffer.name] for buffer in inputs),
            tuple(map(whole.scalars.index, scalars)),
            tuple(numbers[buffer.name] for buffer in outputs),
            {numbers[buffer.name]: reasons[buffer.name] for buffer in outputs if buffer.name in reasons},
        )

    return tuple(map(group, parts))


def _members(wiring: Wiring, writers: set[int], remaining: set[int]) -> tuple[int, ...]:
    """The calls whose results a group stores, and those that were inlined into them."""
    members: list[int] = []
    inlined: set[int] = set()
    for position in reversed(range(len(wiring.callees))):
        if position in writers or inlined.intersection(wiring.outputs[position]):
            members.insert(0, position)
            inlined |= set(wiring.inputs[position]) - remaining
    return tuple(members)


def _name(names: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(names))
    return "_".join(distinct[:_NAMES_SHOWN] + ["etc"] * (len(distinct) > _NAMES_SHOWN)) or "checks"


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
