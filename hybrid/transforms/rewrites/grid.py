"""Which loops may run on the blocks and threads of a GPU. A launch's blocks are marked before its threads.

Iterations may share a cell only by accumulating into it. A scalar of their block is then reduced across its threads,
and a cell of memory is updated atomically.
"""

from dataclasses import replace

from hybrid.analysis.dependence import Dependence, carried, sole_reducer
from hybrid.analysis.places import Guard, Path, Place, band, loops_on
from hybrid.ir import nodes as ir
from hybrid.ir.nodes import LoopKind
from hybrid.ir.operators import may_reorder
from hybrid.ir.traversal import (
    accesses,
    allocated,
    calls_out,
    jumps,
    loops_in,
    may_fault,
    touched,
    transform,
    variables,
    written,
)

WARP = 32
MOST_THREADS = 1024
MATRIX = (16, 8, 16)  # the rows, columns and terms that tensor cores take at once


def runs_on_host(frame: ir.For | Guard) -> bool:
    """Whether the host can steer it without reading the device's memory."""
    if isinstance(frame, ir.For):
        return not (touched((frame.start, frame.stop)) or jumps(frame.body))
    return frame.condition is not None and not (touched(frame.condition) or may_fault(frame.condition))


def obstacle(place: Place, loop: ir.For, kind: LoopKind, width: int, dependences: list[Dependence]) -> str | None:
    """Why the loop cannot be of this kind, if it cannot."""
    if jumps(loop.body):
        return "a break or continue leaves it"
    if calls_out(loop.body):
        return "it calls a Python function"
    if inner := next((each for each in loops_in(loop.body) if each.kind in ir.GPU_KINDS), None):
        return f"{inner.name} is already a {inner.kind.value} loop"
    if kind is LoopKind.MATRIX:
        return _not_a_fragment(place, loop, dependences)
    if reason := _misplaced_block(place.path, loop) if kind is LoopKind.BLOCK else _misplaced(place.path, loop, width):
        return reason
    scalars = _block_scalars(place)
    for scalar in sorted(scalars & written(loop.body) - allocated(loop.body), key=lambda buffer: buffer.name):
        if not (sole_reducer(accesses(loop.body, scalar)) and may_reorder(scalar.dtype, place.program.strict)):
            return f"it assigns {scalar.name}, which outlives an iteration"
    return next((each.describe() for each in dependences if not each.reducer), None)


def with_atomics(place: Place, loop: ir.For, dependences: list[Dependence]) -> ir.For:
    shared = {(each.buffer, each.reducer) for each in dependences if each.buffer not in _block_scalars(place)}

    def mark(node: ir.Expr | ir.Stmt) -> ir.Expr | ir.Stmt:
        return replace(node, atomic=True) if isinstance(node, ir.Update) and (node.buffer, node.op) in shared else node

    return transform(loop, mark) if shared else loop


def _block_scalars(place: Place) -> set[ir.Buffer]:
    """Each thread has its own copy of these. A scalar that outlives the launch is in memory instead."""
    grid = [loop for loop in loops_on(place.path) if loop.kind is LoopKind.BLOCK]
    return {buffer for buffer in allocated(grid[-1:]) if not buffer.shape}


def _not_a_fragment(place: Place, loop: ir.For, dependences: list[Dependence]) -> str | None:
    """The lanes of a warp share both of the loops, and the tensor cores add up the terms in an order of their own."""
    loops = band(loop)[:2]
    if [(each.start, each.stop) for each in loops] != [(ir.Const(0), ir.Const(extent)) for extent in MATRIX[:2]]:
        return "it does not head a perfect nest of {} by {}".format(*MATRIX)
    if not any(outer.kind is LoopKind.THREAD and outer.width % WARP == 0 for outer in loops_on(place.path)):
        return "it is not inside a loop over warps"
    if place.program.strict:
        return "strict=True keeps the order of its terms"
    if any(not buffer.shape for buffer in written(loop.body) - allocated(loops[1].body)):
        return "it assigns a scalar that outlives an iteration"
    return next((each.describe() for each in dependences + carried(place.within(loop), loops[1])), None)


def _band_above(path: Path, loop: ir.For, kind: LoopKind) -> list[ir.For]:
    """The loops of one kind that the loop would make a perfect nest with, outermost first."""
    above: list[ir.For] = []
    for frame in reversed(path):
        if not (isinstance(frame, ir.For) and frame.kind is kind and len(frame.body) == 1):
            break
        above.insert(0, frame)
    return above


def _ragged(above: list[ir.For], loop: ir.For) -> str | None:
    bounds = (loop.start, loop.stop)
    if variables(bounds) & {outer.var for outer in above} or (above and any(b.shape for b in touched(bounds))):
        return "its bounds depend on the loops that it shares the work with"
    return None


def _misplaced_block(path: Path, loop: ir.For) -> str | None:
    above = _band_above(path, loop, LoopKind.BLOCK)
    host = path[: len(path) - len(above)]
    if any(outer.kind is not LoopKind.SERIAL for outer in loops_on(host)):
        return "it is inside another launch"
    if not all(map(runs_on_host, (*host, loop))):
        return "the host would have to read a tensor to launch it"
    return _ragged(above, loop)


def _misplaced(path: Path, loop: ir.For, width: int) -> str | None:
    """Threads inside other threads, unless they make one perfect nest, are a team within a warp."""
    above = _band_above(path, loop, LoopKind.THREAD)
    outside = loops_on(path[: len(path) - len(above)])
    if not any(outer.kind is LoopKind.BLOCK for outer in outside):
        return "it is not inside a launch"
    if width > MOST_THREADS:
        return f"a block has at most {MOST_THREADS} threads"
    teams = [outer for outer in outside if outer.kind is LoopKind.THREAD]
    if teams and (above or len(teams) > 1 or width.bit_count() > 1 or width > WARP):
        return f"the threads of one iteration of {teams[0].name} have to be one loop, and a power of two up to {WARP}"
    return _ragged(above, loop)
