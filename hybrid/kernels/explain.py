"""The report that `k.explain` gives."""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING

from hybrid.analysis.dependence import carried
from hybrid.analysis.places import Place, statement_paths
from hybrid.errors import Span
from hybrid.ir import nodes as ir
from hybrid.ir.nodes import LoopKind
from hybrid.ir.printer import show
from hybrid.ir.traversal import loops_in, walk
from hybrid.runtime.builds import Build
from hybrid.runtime.loading import AnyBuild
from hybrid.schedule.rewrites.kinds import obstacle

if TYPE_CHECKING:
    from hybrid.codegen.cuda.abi import Module

_KIND_WORDS = {
    LoopKind.PARALLEL: "threads",
    LoopKind.VECTOR: "vectors of {}",
    LoopKind.JAM: "register tiles of {}",
    LoopKind.UNROLL: "unrolled by {}",
    LoopKind.BLOCK: "blocks",
    LoopKind.THREAD: "{} threads a block",
    LoopKind.MATRIX: "tensor cores",
}


def explain(build: AnyBuild) -> str:
    checks = {node.span: node.fault for node in walk(build.scheduled.body) if isinstance(node, ir.Check | ir.Assert)}
    sections = {
        "Loops": _loops(build),
        "Checks left to run time": [f"{_where(span)}: {fault.error.__name__}" for span, fault in checks.items()],
        **({} if isinstance(build, Build) else {"Launches": _launches(build.module)}),
        "Schedule": [step.describe() for step in build.steps],
        "Scheduled program": show(build.scheduled).splitlines(),
    }
    return "\n\n".join("\n  ".join([title, *(lines or ["none"])]) for title, lines in sections.items())


def _where(span: Span | None) -> str:
    return f"line {span.line}, `{span.text[span.start : span.end]}`" if span else "generated code"


def _launches(module: Module) -> list[str]:
    lines = [
        f"{kernel.function.name}: {show(kernel.blocks)} blocks of {kernel.threads} threads, "
        f"{kernel.shared_bytes} bytes of shared memory"
        for kernel in module.kernels
    ]
    return [*lines, "the call waits for the GPU, to hear of a fault" if module.may_fault else "the call does not wait"]


def _loops(build: AnyBuild) -> list[str]:
    parts: dict[Span, list[ir.For]] = defaultdict(list)
    for part in loops_in(build.scheduled.body):
        if part.span:
            parts[part.span].append(part)
    lines: dict[Span, str] = {}
    for loop, path in statement_paths(build.unscheduled.body):
        if isinstance(loop, ir.For) and loop.span and loop.span not in lines:
            fate = _fate(loop, Place(build.unscheduled, path), parts[loop.span])
            lines[loop.span] = f"{_where(loop.span)} {fate}"
    return list(lines.values())


def _fate(loop: ir.For, place: Place, parts: list[ir.For]) -> str:
    if not parts:
        return "merged with another loop"
    words = {_KIND_WORDS[part.kind].format(part.width): None for part in parts if part.kind in _KIND_WORDS}
    if words:
        return ", ".join(words)
    reason = obstacle(place.program, loop, LoopKind.PARALLEL, carried(place, loop))
    return f"serial: {reason or 'its iterations are independent, but other loops or one thread serve better'}"
