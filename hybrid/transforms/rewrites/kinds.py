"""The rewrite that says how a loop runs: on threads, in SIMD lanes, jammed, unrolled, or on the parts of a GPU.

On a GPU, a launch's blocks are marked before its threads. Iterations may share an element only by accumulating into
it. A scalar of their block is then reduced across its threads, and an element in memory is updated atomically.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from itertools import takewhile

from hybrid.analysis.dependence import Dependence, carried, sole_reducer
from hybrid.analysis.lockstep import dependences_in_lanes, varying_in
from hybrid.analysis.places import Guard, Path, Place, band, loops_on
from hybrid.analysis.scans import scans_of
from hybrid.ir import nodes as ir
from hybrid.ir import traversal
from hybrid.ir.nodes import LoopKind, in_register
from hybrid.ir.operators import may_reorder
from hybrid.ir.rebuilding import replace_each
from hybrid.transforms.rewrites.step import Step, replace_loop

WIDEST_VECTOR = 256
WARP = 32
MOST_THREADS = 1024
MATRIX = (16, 8)  # the rows and columns that tensor cores take at once
MATRIX_BYTES = 32  # of each one's terms


@dataclass(frozen=True)
class SetKind(Step):
    kind: LoopKind
    width: int = 1
    atomic: bool = False  # the lanes of a CPU's vector may accumulate into the same elements of a tensor
    scans: bool = False  # they may carry scalars from lane to lane
    restructures = False

    def describe(self) -> str:
        return {
            LoopKind.SERIAL: f"run {self.loop} in order",
            LoopKind.PARALLEL: f"run {self.loop} on threads",
            LoopKind.VECTOR: f"vectorise {self.loop}, {self.width} wide" + ", as a scan" * self.scans,
            LoopKind.JAM: f"unroll and jam {self.loop} by {self.width}",
            LoopKind.UNROLL: f"unroll {self.loop} by {self.width}",
            LoopKind.BLOCK: f"run {self.loop} on the blocks of a grid",
            LoopKind.THREAD: f"run {self.loop} on {self.width} threads of a block",
            LoopKind.MATRIX: f"give the product at {self.loop} to the tensor cores",
        }[self.kind]

    def rewrite(self, program: ir.Program, loop: ir.For, place: Place) -> ir.Program:
        if self.width < 1:
            raise self.refusal("the width must be positive", loop)
        if self.kind is LoopKind.VECTOR and not (self.width.bit_count() == 1 and 2 <= self.width <= WIDEST_VECTOR):
            raise self.refusal(f"the width must be a power of two, from 2 to {WIDEST_VECTOR}", loop)
        if reason := _misplaced(place, loop, self.kind):
            raise self.refusal(reason, loop)
        on_gpu = any(outer.kind in ir.GPU_KINDS for outer in loops_on(place.path))
        conflicts = dependences_in_lanes if self.kind is LoopKind.VECTOR and not on_gpu else carried
        dependences = [] if self.kind in (LoopKind.SERIAL, LoopKind.UNROLL) else conflicts(place, loop)
        if (self.atomic or self.scans) and (self.kind is not LoopKind.VECTOR or on_gpu):
            raise self.refusal("only the vectors of a CPU can choose to share elements", loop)
        scanned = [scan.store.buffer for scan in scans_of(program, loop) or ()] if self.scans else []
        if self.scans and not scanned:
            raise self.refusal("it carries no scalar, or one that is not assigned once from scalars", loop)
        dependences = [each for each in dependences if each.buffer not in scanned]
        if self.atomic:
            shared = [each for each in dependences if each.reducer and not in_register(program, each.buffer)]
            loop, dependences = _with_atomics(place, loop, shared), [d for d in dependences if d not in shared]
        if self.kind in ir.GPU_KINDS:
            if reason := _gpu_obstacle(place, loop, self.kind, self.width, dependences):
                raise self.refusal(reason, loop)
            loop = _with_atomics(place, loop, dependences)
        elif reason := obstacle(program, loop, self.kind, dependences, scanned):
            raise self.refusal(reason, loop)
        return replace_loop(program, self.loop, replace(loop, kind=self.kind, width=self.width))


def _misplaced(place: Place, loop: ir.For, kind: LoopKind) -> str | None:
    """Threads go outside everything else, and there is one vector axis."""
    pairs = [(outer.kind, kind, outer) for outer in loops_on(place.path)]
    pairs += [(kind, inner.kind, inner) for inner in traversal.loops_in(loop.body)]
    for outer, inner, other in pairs:
        in_lock_step = outer in (LoopKind.VECTOR, LoopKind.JAM)
        if (in_lock_step and inner in (LoopKind.PARALLEL, *ir.GPU_KINDS)) or outer is inner is LoopKind.VECTOR:
            return f"{other.name} is a {other.kind.value} loop"
    return None


def obstacle(
    program: ir.Program,
    loop: ir.For,
    kind: LoopKind,
    dependences: list[Dependence],
    scanned: Collection[ir.Buffer] = (),
) -> str | None:
    """Why the loop's iterations cannot run in this way, if they cannot."""
    if kind is LoopKind.SERIAL:
        return None
    if (reason := control_obstacle(loop, kind, scanned)) or kind is LoopKind.UNROLL:
        return reason
    for dependence in dependences:
        private_parts = kind is LoopKind.VECTOR and in_register(program, dependence.buffer)
        if not (dependence.reducer and (private_parts or kind is LoopKind.JAM)):
            return dependence.describe()
    # Threads and lanes work on copies of a scalar, so even one iteration's lone store to it would be lost.
    for scalar in traversal.results_of(loop.body):
        if in_register(program, scalar) and kind is not LoopKind.JAM and scalar not in scanned:
            op = sole_reducer(traversal.accesses(loop.body, scalar))
            if not (kind is LoopKind.VECTOR and op and may_reorder(scalar.dtype, program.strict)):
                return f"it assigns {scalar.name}, which outlives an iteration"
    return None


def control_obstacle(loop: ir.For, kind: LoopKind, scanned: Collection[ir.Buffer] = ()) -> str | None:
    """The part of `obstacle` that concerns control flow and private storage."""
    if any(isinstance(jump, ir.Break) or kind is not LoopKind.PARALLEL for jump in traversal.jumps(loop.body)):
        return "a break or continue leaves it"
    if traversal.calls_out(loop.body):
        return "it calls a Python function"
    if kind in (LoopKind.PARALLEL, LoopKind.UNROLL):
        return None
    if tensors := sorted(buffer.name for buffer in traversal.allocated(loop.body) if buffer.shape):
        return f"each iteration has its own tensor {tensors[0]}"
    if kind is LoopKind.VECTOR and (inner_loops := traversal.loops_in(loop.body)):
        varying = varying_in(loop, scanned)
        for inner in inner_loops:
            if varying.affects((inner.start, inner.stop)):
                return f"the length of {inner.name} differs between iterations"
    if kind is LoopKind.VECTOR and traversal.find(loop.body, ir.Continue):
        return "a loop inside it has a continue"
    return None


def runs_on_host(frame: ir.For | Guard) -> bool:
    """Whether the host can steer it without reading the device's memory."""
    if isinstance(frame, ir.For):
        return not (traversal.touched((frame.start, frame.stop)) or traversal.jumps(frame.body))
    return frame.condition is not None and traversal.is_arithmetic(frame.condition)


def _gpu_obstacle(place: Place, loop: ir.For, kind: LoopKind, width: int, dependences: list[Dependence]) -> str | None:
    """Why the loop cannot be of this kind, if it cannot."""
    if reason := control_obstacle(loop, LoopKind.UNROLL):
        return reason
    if inner := next((each for each in traversal.loops_in(loop.body) if each.kind in ir.GPU_KINDS), None):
        return f"{inner.name} is already a {inner.kind.value} loop"
    vectors = (each for each in traversal.loops_in(loop.body) if each.kind is LoopKind.VECTOR)
    if scan := next((each for each in vectors if scans_of(place.program, each)), None):
        return f"{scan.name} is a scan in the lanes of a CPU"
    if kind is LoopKind.MATRIX:
        return _not_a_fragment(place, loop, dependences)
    is_block = kind is LoopKind.BLOCK
    if reason := _misplaced_block(place.path, loop) if is_block else _misplaced_threads(place.path, loop, width):
        return reason
    scalars = _block_scalars(place)
    for scalar in sorted(
        scalars & traversal.written(loop.body) - traversal.allocated(loop.body), key=lambda buffer: buffer.name
    ):
        if not (
            sole_reducer(traversal.accesses(loop.body, scalar)) and may_reorder(scalar.dtype, place.program.strict)
        ):
            return f"it assigns {scalar.name}, which outlives an iteration"
    return next((each.describe() for each in dependences if not each.reducer), None)


def _with_atomics(place: Place, loop: ir.For, dependences: list[Dependence]) -> ir.For:
    shared = {(each.buffer, each.reducer) for each in dependences if each.buffer not in _block_scalars(place)}

    return replace_each(loop, ir.Update, lambda u: replace(u, atomic=True) if (u.buffer, u.op) in shared else u)


def _block_scalars(place: Place) -> set[ir.Buffer]:
    """Each thread has its own copy of these. A scalar that outlives the launch is in memory instead."""
    grid = [loop for loop in loops_on(place.path) if loop.kind is LoopKind.BLOCK]
    return {buffer for buffer in traversal.allocated(grid[-1:]) if not buffer.shape}


def _not_a_fragment(place: Place, loop: ir.For, dependences: list[Dependence]) -> str | None:
    """The lanes of a warp share both of the loops, and the tensor cores add up the terms in an order of their own."""
    loops = band(loop)[:2]
    if [(each.start, each.stop) for each in loops] != [(ir.Const(0), ir.Const(extent)) for extent in MATRIX]:
        return "it does not head a perfect nest of {} by {}".format(*MATRIX)
    if not any(outer.kind is LoopKind.THREAD and outer.width % WARP == 0 for outer in loops_on(place.path)):
        return "it is not inside a loop over warps"
    if place.program.strict:
        return "strict=True keeps the order of its terms"
    if any(not buffer.shape for buffer in traversal.written(loop.body) - traversal.allocated(loops[1].body)):
        return "it assigns a scalar that outlives an iteration"
    return next((each.describe() for each in dependences + carried(place.within(loop), loops[1])), None)


def _band_above(path: Path, kind: LoopKind) -> list[ir.For]:
    """The loops of one kind that a loop at the path's end would make a perfect nest with, outermost first."""
    above = takewhile(lambda f: isinstance(f, ir.For) and f.kind is kind and len(f.body) == 1, reversed(path))
    return loops_on(tuple(above)[::-1])


def _ragged(above: list[ir.For], loop: ir.For) -> str | None:
    bounds = (loop.start, loop.stop)
    if traversal.variables(bounds) & {outer.var for outer in above} or (
        above and any(b.shape for b in traversal.touched(bounds))
    ):
        return "its bounds depend on the loops that it shares the work with"
    return None


def _misplaced_block(path: Path, loop: ir.For) -> str | None:
    above = _band_above(path, LoopKind.BLOCK)
    host = path[: len(path) - len(above)]
    if any(outer.kind is not LoopKind.SERIAL for outer in loops_on(host)):
        return "it is inside another launch"
    if not all(map(runs_on_host, (*host, loop))):
        return "the host would have to read a tensor to launch it"
    return _ragged(above, loop)


def _misplaced_threads(path: Path, loop: ir.For, width: int) -> str | None:
    """Threads inside other threads, unless they make one perfect nest, are a team within a warp."""
    above = _band_above(path, LoopKind.THREAD)
    outside = loops_on(path[: len(path) - len(above)])
    if not any(outer.kind is LoopKind.BLOCK for outer in outside):
        return "it is not inside a launch"
    if width > MOST_THREADS:
        return f"a block has at most {MOST_THREADS} threads"
    teams = [outer for outer in outside if outer.kind is LoopKind.THREAD]
    if teams and (above or len(teams) > 1 or width.bit_count() > 1 or width > WARP):
        return f"the threads of one iteration of {teams[0].name} have to be one loop, and a power of two up to {WARP}"
    return _ragged(above, loop)
