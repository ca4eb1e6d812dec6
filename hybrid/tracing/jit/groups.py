"""Fuses a run of kernel calls, and cuts the result into groups wherever a tensor still passes through memory."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

from hybrid.ir import nodes as ir
from hybrid.ir.traversal import Names, accesses, allocated, find, touched, written
from hybrid.planning.fusion.driver import fuse
from hybrid.planning.schedule import Schedule
from hybrid.planning.targets import Target
from hybrid.tracing.jit.compose import Wiring, compose, renamed
from hybrid.tracing.jit.partition import partition

_LAUNCH_CYCLES = 4000  # what Python spends on one more launch
_NAMES_SHOWN = 4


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
        name = _name(wiring.operations[position].program.name for position in members)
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
    for position in reversed(range(len(wiring.operations))):
        if position in writers or inlined.intersection(wiring.outputs[position]):
            members.insert(0, position)
            inlined |= set(wiring.inputs[position]) - remaining
    return tuple(members)


def _name(names: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(names))
    return "_".join(distinct[:_NAMES_SHOWN] + ["etc"] * (len(distinct) > _NAMES_SHOWN)) or "checks"
