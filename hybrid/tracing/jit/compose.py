"""Writes a run of kernel calls as one program, in which fusion can see all of their loops."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from hybrid.ir import nodes as ir
from hybrid.ir.traversal import Access, Names, loops_in, statements, transform
from hybrid.planning.fusion.driver import fuse_loops
from hybrid.planning.schedule import Schedule
from hybrid.planning.targets import Target
from hybrid.tracing.jit.nodes import Operation


@dataclass(frozen=True)
class Wiring:
    """The calls, with their values numbered in order of appearance. Equal layers of a model have equal wirings."""

    operations: tuple[Operation, ...]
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
    for operation, given, made in zip(wiring.operations, wiring.inputs, wiring.outputs, strict=True):
        program = _prepared(operation, machine)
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
def _prepared(operation: Operation, machine: Target) -> ir.Program:
    """The kernel with its own nests merged, which is done once however often it is called.

    A product that is a result is rounded by a cast, so that no later kernel's sum makes a multiply-add of it.
    """
    schedule = Schedule(operation.canonical)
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
