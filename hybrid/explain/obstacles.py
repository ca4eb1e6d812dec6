"""Says why a loop's iterations cannot run at once, in the user's own names."""

import re
from collections.abc import Sequence
from dataclasses import replace

from hybrid.analysis.dependence import Dependence, sole_reducer
from hybrid.ir import nodes as ir
from hybrid.ir.nodes import LoopKind
from hybrid.ir.traversal import Access, accesses
from hybrid.transforms.rewrites.kinds import control_obstacle, obstacle


def why_in_order(program: ir.Program, loop: ir.For, dependences: Sequence[Dependence]) -> str | None:
    """None if nothing stands in the way. A true dependence says more than a reduction, whose order is free."""
    if (reason := control_obstacle(loop, LoopKind.PARALLEL)) or not dependences:
        return reason or obstacle(program, loop, LoopKind.PARALLEL, [])
    dependence = min(dependences, key=lambda each: (each.reducer is not None, not each.iterations))
    uses = accesses(loop.body, dependence.buffer)
    buffer = replace(dependence.buffer, name=_as_written(dependence.buffer.name, uses))
    cell = f"the same cell of {buffer.name}" if buffer.shape else buffer.name
    if program.strict and buffer.dtype.is_float and sole_reducer(uses):
        return f"strict=True keeps the order in which it accumulates into {cell}"
    if dependence.reducer:
        return f"its iterations {'' if dependence.iterations else 'may '}accumulate into {cell}"
    return replace(dependence, buffer=buffer).describe(loop.numbering)


def _as_written(name: str, uses: Sequence[Access]) -> str:
    """The user's `total`, where a pass has made a `total_2` or a `total_wide` of it."""
    words = {word for use in uses if use.span for word in re.findall(r"\w+", use.span.text)}
    return max((word for word in words if f"{name}_".startswith(f"{word}_")), key=len, default=name)
