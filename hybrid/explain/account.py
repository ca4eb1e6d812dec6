"""The account of one compiled program. A kernel's report is one account, and a graph's has one for each group."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from hybrid.explain import figures
from hybrid.explain.checks import remaining_checks
from hybrid.explain.document import Note, Tone, counted
from hybrid.explain.fates import Fates
from hybrid.explain.lineage import trace
from hybrid.explain.margin import Margin
from hybrid.explain.work import known, size_in_bytes, work_of
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import Number
from hybrid.ir.printer import show
from hybrid.ir.traversal import allocated, loops_in
from hybrid.runtime.builds import Build

if TYPE_CHECKING:
    from hybrid.driver.loading import AnyBuild


class Account:
    def __init__(self, build: AnyBuild, sizes: Sequence[int], scalars: Sequence[Number]) -> None:
        """The sizes and scalars are those of one call: the code may serve many."""
        self._build, self._program = build, build.unscheduled
        parameters = (*(size for size, _ in self._program.sizes), *self._program.scalars)
        self._values = {var.name: value for var, value in zip(parameters, (*sizes, *scalars), strict=True)}
        self._lineage = trace(build.unscheduled, build.steps)
        self._fates = Fates(build.unscheduled, self._lineage)
        self._checks = remaining_checks(build.unscheduled, build.scheduled)
        self.margin = Margin(build.unscheduled, self._fates, self._values)
        for span, caution in (*self._checks, *((span, message) for message, span in build.warnings)):
            self.margin.add(span, Note(caution, Tone.CAUTION))

    def terms(self) -> list[str]:
        return list(map(str, self._fates.terms))

    def ways(self) -> list[str]:
        """How the loops run, without saying which is which."""
        return list(self._fates.ways)

    def signature(self) -> str:
        def typed(buffer: ir.Buffer) -> str:
            return f"{buffer.name}: {buffer.dtype}{[known(extent, self._values) for extent in buffer.shape]}"

        program = self._program
        scalars = [f"{var.name}={self._values[var.name]}" for var in program.scalars]
        results = f" -> {', '.join(map(typed, program.outputs))}" if program.outputs else ""
        return f"{program.name}({', '.join([*map(typed, program.inputs), *scalars])}){results}"

    def work(self, names_tensors: bool = True) -> list[str]:
        program = self._program
        lines = list(figures.totals(work_of(program, program.body, self._values), program, names_tensors))
        scratch = sorted((each for each in allocated(self._build.scheduled.body) if each.shape), key=lambda b: b.name)
        if scratch and names_tensors:
            sizes = (f"{each.name} ({figures.size(size_in_bytes(each, self._values))})" for each in scratch)
            lines.append(f"scratch: {', '.join(sizes)}")
        return lines

    def checks(self) -> list[str]:
        return [f"line {span.line}: {check}" if span else check for span, check in self._checks]

    def launches(self) -> list[str]:
        if isinstance(self._build, Build):
            return []
        module, lines = self._build.module, []
        for kernel in module.kernels:
            blocks = known(kernel.blocks, self._values)
            grid = f"{show(kernel.blocks)} blocks" if blocks is None else counted(blocks, "block")
            memory = f"{kernel.shared_bytes:,} bytes of shared memory"
            lines.append(f"{kernel.function.name}: {grid} of {counted(kernel.threads, 'thread')}, {memory}")
        return [
            *lines,
            "the call waits for the GPU, to hear of a fault" if module.may_fault else "the call does not wait",
        ]

    def steps(self) -> list[str]:
        """Each after the lines of the loops that it concerns."""
        lines = {loop.name: loop.span.line for loop in loops_in(self._program.body) if loop.span}
        places = [sorted({lines[name] for name in names if name in lines}) for names in self._lineage.subjects]
        labels = [f"line{'s' * (len(each) > 1)} {', '.join(map(str, each[:3]))}" if each else "" for each in places]
        width = max(map(len, labels), default=0)
        return [f"{label:<{width}}  {step.describe()}" for label, step in zip(labels, self._build.steps, strict=True)]
