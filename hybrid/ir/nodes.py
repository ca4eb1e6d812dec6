"""The whole IR. Nodes are immutable and compare by structure; spans do not take part.

Names are unique within a program, so a name identifies a loop or a buffer.
Every conversion is an explicit Cast, and no operator computes in a 16-bit float.
Only Check, Assert and Call can fault: an index that has no Check around it is known to be in range where it stands.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Literal, TypeVar

from hybrid.errors import Span
from hybrid.ir.dtypes import INT64, DType, Number

T = TypeVar("T")

FACTS = "_facts"  # where a node keeps what is `remembered` about it
SMALLEST_SIZE = 2  # a kernel's extents of 0 or 1 are always compiled as constants


@dataclass(frozen=True)
class Buffer:
    """A tensor, or with rank 0 a mutable scalar. Strides count elements; None means dense and row-major."""

    name: str
    dtype: DType
    shape: tuple[Expr, ...] = ()
    strides: tuple[Expr, ...] | None = None
    scope: str = ""  # the memory that the user asked for, such as "shared" or "local"

    def __hash__(self) -> int:
        return hash(self.name)


@dataclass(frozen=True)
class Fault:
    """The built-in exception to raise. `{0}` in the message is the checked value, `{1}` its upper bound."""

    error: type[Exception]
    message: str
    remedy: str = ""
    is_possible: bool = True  # False if its frontend knows that the check passes, though no analysis may


@dataclass(frozen=True)
class Node:
    span: Span | None = field(default=None, compare=False, repr=False, kw_only=True)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != FACTS}


def facts_of(node: Node) -> dict[object, Any]:
    """What has been worked out about it. It is no part of the node's value, nor of a copy or a pickle."""
    facts: dict[object, Any] = node.__dict__.get(FACTS) or node.__dict__.setdefault(FACTS, {})
    return facts


def remembered(fact: Callable[[Any], T]) -> Callable[[Any], T]:
    """A function of one node, worked out once. A rewrite shares the nodes that it leaves alone, and so their facts."""

    def recall(node: Any) -> T:
        if fact not in (facts := node.__dict__.get(FACTS) or facts_of(node)):
            facts[fact] = fact(node)
        return facts[fact]  # type: ignore[no-any-return]

    return recall


@dataclass(frozen=True, eq=False)
class Const(Node):
    value: Number
    dtype: DType = INT64

    # By spelling, so that NaN equals itself and the two zeros differ.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, Const) and self.dtype is other.dtype and repr(self.value) == repr(other.value)

    def __hash__(self) -> int:
        return hash(self.value) if self.value == self.value else 0


@dataclass(frozen=True)
class Var(Node):
    """A value that is never assigned: a loop's variable, a size or a scalar argument."""

    name: str
    dtype: DType = INT64

    def __hash__(self) -> int:
        return hash(self.name)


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


@dataclass(frozen=True)
class Window(Node):
    """A box of elements that a Call may read and write. It starts at `indices`, and `shape` spans the last axes.

    Its buffer is in memory, never a scalar variable. The callee gets it as an array, as an address, or, where it is
    "result", not at all: then its one element receives what the callee returns.
    """

    buffer: Buffer
    indices: tuple[Expr, ...]
    shape: tuple[Expr, ...]
    passed_as: Literal["array", "address", "result"] = "array"
    writable: bool = True

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype


@dataclass(frozen=True)
class Text(Node):
    """A string that a Call is given."""

    value: str
    dtype: DType = DType.UINT8


Expr = Const | Var | Load | Op | Cast | Select | Check | Window | Text
Indices = tuple[Expr, ...]


@dataclass(frozen=True)
class Allocate(Node):
    """Brings a buffer into being, with undefined contents, until the end of the enclosing block."""

    buffer: Buffer


@dataclass(frozen=True)
class Store(Node):
    buffer: Buffer
    indices: tuple[Expr, ...]
    value: Expr
    streaming: bool = field(default=False, kw_only=True)  # it will not be read soon, so it may go past the caches
    # It fills a stage of a pipeline. Nothing else touches the element until that stage is used, so it may finish late.
    asynchronous: bool = field(default=False, kw_only=True)


@dataclass(frozen=True)
class Update(Node):
    """`element = op(element, value)` for a reducing operator. Updates by one operator may be reordered."""

    buffer: Buffer
    indices: tuple[Expr, ...]
    value: Expr
    op: str
    atomic: bool = False  # other threads of a GPU, or other lanes of a vector, may update the element at the same time


class LoopKind(Enum):
    """How a loop's iterations are run. The kind never changes what the loop computes."""

    SERIAL = "serial"
    PARALLEL = "parallel"  # on threads, at least `width` iterations to a task; directly nested ones share the tasks
    VECTOR = "vector"  # `width` iterations in lock-step, one to a SIMD lane
    JAM = "jam"  # `width` iterations in lock-step, each with its own copy of the statements
    UNROLL = "unroll"  # `width` iterations written out one after another
    BLOCK = "block"  # each iteration is a block of a GPU grid; directly nested ones make one grid
    THREAD = "thread"  # the iterations are shared among the threads of the block around it
    MATRIX = "matrix"  # it heads a small matrix product, which a warp gives to its tensor cores


GPU_KINDS = (LoopKind.BLOCK, LoopKind.THREAD, LoopKind.MATRIX)  # they say who does the work, even of one iteration
# The user's loop variable is `first + step * var`, for these two numbers. None where they are not constants.
Numbering = tuple[int, int] | None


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
    thread: str = ""  # the GPU axis that the user bound it to, such as "threadIdx.x"
    fixed: bool = False  # it is part of a nest that the user scheduled: a planner keeps its order and obeys its hint
    ahead: tuple[tuple[str, int], ...] = ()  # buffers whose vectors also fetch the lines this many elements further on
    numbering: Numbering = field(default=(0, 1), compare=False, repr=False)  # for messages; rewrites do not update it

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
    is_likely: bool = field(default=False, compare=False, kw_only=True)  # the first arm is the one to make fast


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


@dataclass(frozen=True)
class Barrier(Node):
    """Every iteration of the `threadIdx` loops around it gets here before any goes on.

    So those loops do not run in order, and a target deals with barriers before any other pass sees the program.
    """


@dataclass(frozen=True)
class Call(Node):
    """Calls a registered Python function, which is looked up when the call runs. Nothing is reordered around it."""

    function: str
    args: tuple[Expr, ...]


@dataclass(frozen=True)
class Poll(Node):
    """A chance to be interrupted, after work of this cost. Only the CPU's code generator makes one, or sees one."""

    cost: Expr


Stmt = Allocate | Store | Update | For | While | If | Assert | Break | Continue | Barrier | Call | Poll
Block = tuple[Stmt, ...]

for _kind in (Load, Op, For):  # the usual keys of tables, whose hashes would each time visit all that is under them
    _kind.__hash__ = remembered(_kind.__hash__)  # type: ignore[assignment, method-assign]


@dataclass(frozen=True)
class Program(Node):
    """A kernel for one signature. Outputs start with undefined contents, and no written buffer overlaps another."""

    name: str
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    body: Block
    scalars: tuple[Var, ...] = ()  # run-time arguments, of any value
    sizes: tuple[tuple[Var, int], ...] = ()  # run-time extents, each with a typical value to plan for
    strict: bool = False
    smallest_size: int = SMALLEST_SIZE  # that any of `sizes` can have; never negative


def in_register(program: Program, buffer: Buffer) -> bool:
    """Whether a buffer is a scalar variable. An argument of rank 0 is not: it lives in the caller's memory."""
    return not buffer.shape and buffer not in program.inputs and buffer not in program.outputs
