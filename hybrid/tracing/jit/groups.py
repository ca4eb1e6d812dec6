"""Writes a run of kernel calls as one program, fuses it, and cuts it into groups wherever a tensor is still stored."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from hybrid.ir import nodes as ir
from hybrid.ir.traversal import (
    Access,
    Names,
    accesses,
    allocated,
    find,
    loops_in,
    statements,
    touched,
    transform,
    written,
)
from hybrid.planning.fusion.driver import fuse, fuse_loops
from hybrid.planning.schedule import Schedule
from hybrid.planning.targets import Target
from hybrid.tracing.jit.graph import Callee
from hybrid.tracing.jit.partition import partition

_LAUNCH_CYCLES = 4000  # what Python spends on one more launch
_NAMES_SHOWN = 4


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
