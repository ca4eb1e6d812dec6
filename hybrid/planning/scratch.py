"""How much memory a plan's temporaries may take: a few times what the program needs, and a fixed sum for each thread.

A `Schedule` that has a budget refuses any step that goes past it, so no rule has to think of memory.
"""

import math
from collections.abc import Iterable

from hybrid.analysis.ranges import Ranges
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import allocated, loops_in

_FEW = 3
_FOR_EACH_THREAD = 16 << 20  # bytes
_GROWTH = 16  # of the run-time sizes, for which the same plan may be called later


class Budget:
    def __init__(self, program: ir.Program, threads: int) -> None:
        self._threads = threads
        scales = (1, _GROWTH) if program.sizes else (1,)
        self._sizes = [Ranges({size: (n * by, n * by) for size, n in program.sizes}, {}) for by in scales]
        self._bytes: dict[tuple[int, tuple[ir.Expr, ...]], list[int]] = {}
        given = self._total((buffer, 1) for buffer in program.inputs + program.outputs)
        self._for_one = [_FEW * each + threads * _FOR_EACH_THREAD for each in given]
        self._as_written = set(filter(self.is_oversized, allocated(program.body)))  # they earn a plan no more room
        self._for_all = [most + _FEW * own for most, own in zip(self._for_one, self._scratch(program), strict=True)]

    def allows(self, program: ir.Program) -> bool:
        return all(used <= most for used, most in zip(self._scratch(program), self._for_all, strict=True))

    def is_oversized(self, buffer: ir.Buffer) -> bool:
        """Whether a temporary dwarfs the arguments, as a stored broadcast does. Loops would not have needed it."""
        return any(used > most for used, most in zip(self._of(buffer), self._for_one, strict=True))

    def _scratch(self, program: ir.Program) -> list[int]:
        """Any loop may yet go to threads, so each of them may have its own copy of what a loop allocates."""
        private = allocated(loops_in(program.body))
        return self._total(
            (buffer, self._threads if buffer in private else 1)
            for buffer in allocated(program.body) - self._as_written
            if buffer.shape
        )

    def _total(self, copies: Iterable[tuple[ir.Buffer, int]]) -> list[int]:
        totals = [0] * len(self._sizes)
        for buffer, count in copies:
            totals = [total + count * each for total, each in zip(totals, self._of(buffer), strict=True)]
        return totals

    def _of(self, buffer: ir.Buffer) -> list[int]:
        """Its bytes at each scale of the sizes."""
        if (key := (buffer.dtype.size, buffer.shape)) not in self._bytes:
            lengths = ([max(0, sizes.interval(extent)[1]) for extent in buffer.shape] for sizes in self._sizes)
            self._bytes[key] = [buffer.dtype.size * math.prod(shape) for shape in lengths]
        return self._bytes[key]
