"""The whole IR. Nodes are immutable and compare by structure; spans do not take part.

Names are unique within a program, so a name identifies a loop or a buffer.
Every conversion is an explicit Cast, and no operator computes in a 16-bit float.
Only Check and Assert can fault: an index that has no Check around it is known to be in range where it stands.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum

from hybrid.errors import Span
from hybrid.ir.dtypes import INT64, DType, Number


@dataclass(frozen=True)
class Buffer:
    """A tensor, or with rank 0 a mutable scalar. Strides count elements; None means dense and row-major."""

    name: str
    dtype: DType
    shape: tuple[Expr, ...] = ()
    strides: tuple[Expr, ...] | None = None

    def __hash__(self) -> int:
        return hash(self.name)


@dataclass(frozen=True)
class Fault:
    """The built-in exception to raise. `{0}` in the message is the checked value, `{1}` its upper bound."""

    error: type[Exception]
    message: str
    remedy: str = ""


@dataclass(frozen=True)
class Node:
    span: Span | None = field(default=None, compare=False, repr=False, kw_only=True)


@dataclass(frozen=True, eq=False)
class Const(Node):
    value: Number
    dtype: DType = INT64

    # By spelling, so that NaN equals itself and the two zeros differ.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, Const) and self.dtype is other.dtype and repr(self.value) == repr(other.value)

    def __hash__(self) -> int:
        return hash(repr(self.value))


@dataclass(frozen=True)
class Var(Node):
    """A value that is never assigned: a loop's counter, a size or a scalar argument."""

    name: str
    dtype: DType = INT64


@dataclass(frozen=True)
class Load(Node):
    buffer: Buffer
    indices: tuple[Expr, ...] = ()

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype


@dataclass(frozen=True)
class Op(Node):
    """A row of the operator table, applied to operands of one dtype. It never faults."""

    name: str
    args: tuple[Expr, ...]
    dtype: DType


@dataclass(frozen=True)
class Cast(Node):
    value: Expr
    dtype: DType


@dataclass(frozen=True)
class Select(Node):
    """Evaluates only the chosen arm."""

    condition: Expr
    then: Expr
    otherwise: Expr

    @property
    def dtype(self) -> DType:
        return self.then.dtype


@dataclass(frozen=True)
class Check(Node):
    """Gives `value`, or faults unless `low <= value < high`. With no bounds it faults on zero."""

    value: Expr
    bounds: tuple[Expr, ...]
    fault: Fault

    @property
    def dtype(self) -> DType:
        return self.value.dtype


Expr = Const | Var | Load | Op | Cast | Select | Check


@dataclass(frozen=True)
class Allocate(Node):
    """Brings a buffer into being, with undefined contents, until the end of the enclosing block."""

    buffer: Buffer


@dataclass(frozen=True)
class Store(Node):
    buffer: Buffer
    indices: tuple[Expr, ...]
    value: Expr


@dataclass(frozen=True)
class Update(Node):
    """`cell = op(cell, value)` for a reducing operator. Updates of a cell by the same operator may be reordered."""

    buffer: Buffer
    indices: tuple[Expr, ...]
    value: Expr
    op: str


class LoopKind(Enum):
    """How a loop's iterations are run. The kind never changes what the loop computes."""

    SERIAL = "serial"
    PARALLEL = "parallel"  # on threads, at least `width` iterations to a task; directly nested ones share the tasks
    VECTOR = "vector"  # `width` iterations in lock-step, one to a SIMD lane
    JAM = "jam"  # `width` iterations in lock-step, each with its own copy of the statements


@dataclass(frozen=True)
class For(Node):
    """Counts up by one. The bounds cannot fault, and the body cannot change them."""

    var: Var
    start: Expr
    stop: Expr
    body: Block
    kind: LoopKind = LoopKind.SERIAL
    width: int = 1
    hint: str = ""  # what the user asked for in place of `range`

    @property
    def name(self) -> str:
        return self.var.name


@dataclass(frozen=True)
class While(Node):
    condition: Expr
    body: Block


@dataclass(frozen=True)
class If(Node):
    condition: Expr
    then: Block
    otherwise: Block = ()


@dataclass(frozen=True)
class Assert(Node):
    condition: Expr
    fault: Fault


@dataclass(frozen=True)
class Break(Node):
    pass


@dataclass(frozen=True)
class Continue(Node):
    pass


Stmt = Allocate | Store | Update | For | While | If | Assert | Break | Continue
Block = tuple[Stmt, ...]


@dataclass(frozen=True)
class Program(Node):
    """A kernel for one signature. Outputs start with undefined contents, and no written buffer overlaps another."""

    name: str
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    body: Block
    scalars: tuple[Var, ...] = ()  # run-time arguments, of any value
    sizes: tuple[tuple[Var, int], ...] = ()  # run-time extents, never negative, each with a typical value to plan for
    strict: bool = False


def in_register(program: Program, buffer: Buffer) -> bool:
    """Whether a buffer is a scalar variable. An argument of rank 0 is not: it lives in the caller's memory."""
    return not buffer.shape and buffer not in program.inputs and buffer not in program.outputs
