"""What generated kernels and the runtime agree on. All of it is plain data.

A kernel is launched on a one-dimensional grid of one-dimensional blocks, with its `dynamic_bytes`. For a buffer
it takes the 64-bit address of the element whose indices are all zero. For an expression it takes the value, which is an
int64, a float32 or a float64.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum

from hybrid.codegen.function import Function
from hybrid.errors import Span
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import INT64, Number
from hybrid.ir.interpreter import evaluate, fault_error

WARP = 32
ALIGNMENT = 16  # bytes in the widest access
MOST_THREADS = 1024
MOST_BLOCKS = 2**31 - 1
MOST_STATIC_BYTES = 48 * 1024  # of shared memory. A kernel that needs more has all of it as dynamic shared memory
MOST_LOCAL_BYTES = 512 * 1024
MOST_PARAMETER_BYTES = 4096

KernelLaunch = tuple[int, int, list[ir.Buffer | Number]]  # a kernel's position, its blocks and its arguments


class Status(IntEnum):
    """The words of the record that the first thread to fault fills in. They must be zero before the first launch."""

    FAULT = 0  # 1 more than its number in `Module.faults`
    VALUE = 1
    BOUND = 2


STATUS = ir.Buffer("fault status", INT64, (ir.Const(len(Status)),))  # the space keeps it apart from a program's names


@dataclass(frozen=True)
class Kernel:
    function: Function
    parameters: tuple[ir.Buffer | ir.Expr, ...]  # expressions are of sizes, scalars and the host's induction variables
    blocks: ir.Expr
    threads: int
    shared_bytes: int

    @property
    def dynamic_bytes(self) -> int:
        """What each launch asks for, once the function's MAX_DYNAMIC_SHARED_SIZE_BYTES has been set to it."""
        return self.shared_bytes if self.shared_bytes > MOST_STATIC_BYTES else 0


@dataclass(frozen=True)
class Module:
    """It is right only where `requires` holds and each buffer in `aligned` starts at a multiple of ALIGNMENT."""

    kernels: tuple[Kernel, ...]
    host: ir.Block  # loops, branches and assertions around the launches: calls, each with its kernel's position
    temporaries: tuple[ir.Buffer, ...]  # dense, in device memory, and always aligned
    faults: tuple[tuple[ir.Fault, Span | None], ...]
    aligned: frozenset[ir.Buffer]
    requires: ir.Expr  # a condition on the sizes and scalars

    @property
    def may_fault(self) -> bool:
        """If not, no kernel takes STATUS, and the host need not wait for the device."""
        return bool(self.faults)

    @property
    def source(self) -> str:
        return "\n\n".join(kernel.function.source for kernel in self.kernels)

    def error(self, status: Sequence[int]) -> Exception | None:
        """What to raise, given the words of STATUS after the last launch."""
        if not status[Status.FAULT]:
            return None
        fault, span = self.faults[status[Status.FAULT] - 1]
        return fault_error(fault, span, int(status[Status.VALUE]), int(status[Status.BOUND]))

    def launches(self, values: Mapping[str, Number], steps: ir.Block | None = None) -> Iterator[KernelLaunch]:
        """For these sizes and scalars. Empty grids are left out, and a fault of the host's is raised in its turn."""
        for step in self.host if steps is None else steps:
            match step:
                case ir.Call(_, (ir.Const(int(number)),)):
                    kernel = self.kernels[number]
                    if (blocks := evaluate(kernel.blocks, values)) > 0:
                        given = [p if isinstance(p, ir.Buffer) else evaluate(p, values) for p in kernel.parameters]
                        yield number, blocks, given
                case ir.For(var, start, stop, body):
                    for count in range(evaluate(start, values), evaluate(stop, values)):
                        yield from self.launches({**values, var.name: count}, body)
                case ir.If(condition, then, otherwise):
                    yield from self.launches(values, then if evaluate(condition, values) else otherwise)
                case ir.Assert(condition, fault) if not evaluate(condition, values):
                    raise fault_error(fault, step.span)
