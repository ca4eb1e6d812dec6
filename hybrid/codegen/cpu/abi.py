"""What generated code and the runtime agree on.

Every function takes five 64-bit integers and gives one: 0, or 1 more than the number of the fault that stopped it.

    kernel(frame, report, scratch, begin, end)

`frame` is the address of one call's words: a header, the tasks' addresses, the buffers' addresses, the scalars and
sizes, and then room for the values that the main function passes to its tasks. A fault leaves its two numbers at
`report`. A task runs the iterations from `begin` to `end`, and `scratch` is its thread's own memory.

    callback(frame, number, words, 0, 0)

makes the call of a Python function that has this number in `Module.calls`. The callback sets the first of the `words`
to 1 if the function returned; if it is still 0, the kernel gives CALL_FAILED. The arguments follow it: for a number, an
int64 or a float64; for a window, its address, extents and strides; for a text, nothing.

    poll(watch, 0, 0, 0, 0)

is the first word of a watch. A long loop calls it now and then, and gives INTERRUPTED unless it says 0.
"""

from dataclasses import dataclass
from enum import IntEnum

from hybrid.codegen.function import Function
from hybrid.errors import Span
from hybrid.ir.nodes import Call, Expr, Fault

WORD = 8
ALIGNMENT = 64
PARAMETERS = ("frame", "report", "scratch", "begin", "end")
CALL_FAILED, INTERRUPTED = -1, -2


class Header(IntEnum):
    FAULT_VALUE = 0  # the main function's `report` is the frame itself
    FAULT_BOUND = 1
    SHARED = 2  # the address of the temporaries that all threads see
    SCRATCH = 3  # and of the first thread's own
    SCRATCH_STEP = 4  # from one thread's to the next
    LAUNCH = 5  # launch(frame, task, iterations, grain, pool)
    POOL = 6
    CALLBACK = 7
    WATCH = 8  # 0 for a call that nothing can interrupt


@dataclass(frozen=True)
class Module:
    functions: tuple[Function, ...]  # the main one, and then the tasks
    faults: tuple[tuple[Fault, Span | None], ...]
    shared_bytes: Expr
    scratch_bytes: Expr  # for each thread
    capture_words: int
    calls: tuple[Call, ...]

    @property
    def source(self) -> str:
        return "\n\n".join(function.source for function in self.functions)
