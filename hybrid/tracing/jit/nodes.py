"""A graph is a list of nodes, in the order of the calls that made them. A value is an array that a run will have."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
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


class Operation:
    """A kernel for one signature. Equal programs get the same object, so it compares by identity."""

    def __init__(self, program: Program) -> None:
        self.program = program

    @staticmethod
    def of(program: Program) -> "Operation":
        return _operation(program, program.span)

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
def _operation(program: Program, _definition: Span | None) -> Operation:
    return Operation(program)


@dataclass(frozen=True, eq=False)
class KernelNode:
    """A call that only reads its inputs. They are in the order of the program's, as are its scalars and outputs."""

    operation: Operation
    inputs: tuple[Value, ...]
    scalars: tuple[Number, ...]
    outputs: tuple[Value, ...]
    span: Span | None

    @property
    def name(self) -> str:
        return self.operation.program.name


@dataclass(frozen=True, eq=False)
class OpaqueNode:
    """A call that is made just as it would be eagerly, and that no other moves past."""

    name: str
    reason: str
    run: Callable[[list[Storage]], Sequence[Storage]]
    inputs: tuple[Value, ...]
    written: tuple[Value, ...]  # the inputs that it may change, keep or return
    outputs: tuple[Value, ...]
    span: Span | None


Node = KernelNode | OpaqueNode


@dataclass(frozen=True)
class Graph:
    nodes: tuple[Node, ...]
    results: tuple[Value, ...]
