"""The rewrite that says how a loop runs: on threads, in SIMD lanes, jammed, unrolled, or on the parts of a GPU."""

from dataclasses import dataclass, replace

from hybrid.analysis.dependence import Dependence, carried, sole_reducer
from hybrid.analysis.lockstep import varying_in
from hybrid.analysis.places import Place, loops_on
from hybrid.ir import nodes as ir
from hybrid.ir.nodes import LoopKind, in_register
from hybrid.ir.operators import may_reorder
from hybrid.ir.traversal import accesses, allocated, calls_out, find, jumps, loops_in, written
from hybrid.transforms.rewrites import grid
from hybrid.transforms.rewrites.step import Step, replace_loop

WIDEST_VECTOR = 256


@dataclass(frozen=True)
class SetKind(Step):
    kind: LoopKind
    width: int = 1

    def describe(self) -> str:
        return {
            LoopKind.SERIAL: f"run {self.loop} in order",
            LoopKind.PARALLEL: f"run {self.loop} on threads",
            LoopKind.VECTOR: f"vectorise {self.loop}, {self.width} wide",
            LoopKind.JAM: f"unroll and jam {self.loop} by {self.width}",
            LoopKind.UNROLL: f"unroll {self.loop} by {self.width}",
            LoopKind.BLOCK: f"run {self.loop} on the blocks of a grid",
            LoopKind.THREAD: f"run {self.loop} on {self.width} threads of a block",
            LoopKind.MATRIX: f"give the product at {self.loop} to the tensor cores",
        }[self.kind]

    def apply(self, program: ir.Program) -> ir.Program:
        loop, place = self.find(program, self.loop)
        if self.width < 1:
            raise self.refusal("the width must be positive", loop)
        if self.kind is LoopKind.VECTOR and not (self.width.bit_count() == 1 and 2 <= self.width <= WIDEST_VECTOR):
            raise self.refusal(f"the width must be a power of two, from 2 to {WIDEST_VECTOR}", loop)
        if reason := _misplaced(place, loop, self.kind):
            raise self.refusal(reason, loop)
        dependences = [] if self.kind in (LoopKind.SERIAL, LoopKind.UNROLL) else carried(place, loop)
        if self.kind in ir.GPU_KINDS:
            if reason := grid.obstacle(place, loop, self.kind, self.width, dependences):
                raise self.refusal(reason, loop)
            loop = grid.with_atomics(place, loop, dependences)
        elif reason := obstacle(program, loop, self.kind, dependences):
            raise self.refusal(reason, loop)
        return replace_loop(program, self.loop, replace(loop, kind=self.kind, width=self.width))


def _misplaced(place: Place, loop: ir.For, kind: LoopKind) -> str | None:
    """Threads go outside everything else, and there is one vector axis."""
    pairs = [(outer.kind, kind, outer) for outer in loops_on(place.path)]
    pairs += [(kind, inner.kind, inner) for inner in loops_in(loop.body)]
    for outer, inner, other in pairs:
        in_lock_step = outer in (LoopKind.VECTOR, LoopKind.JAM)
        if (in_lock_step and inner in (LoopKind.PARALLEL, *ir.GPU_KINDS)) or outer is inner is LoopKind.VECTOR:
            return f"{other.name} is a {other.kind.value} loop"
    return None


def obstacle(program: ir.Program, loop: ir.For, kind: LoopKind, dependences: list[Dependence]) -> str | None:
    """Why the loop's iterations cannot run in this way, if they cannot."""
    if kind is LoopKind.SERIAL:
        return None
    if (reason := control_obstacle(loop, kind)) or kind is LoopKind.UNROLL:
        return reason
    for dependence in dependences:
        private_parts = kind is LoopKind.VECTOR and in_register(program, dependence.buffer)
        if not (dependence.reducer and (private_parts or kind is LoopKind.JAM)):
            return dependence.describe()
    # Threads and lanes work on copies of a scalar, so even one iteration's lone store to it would be lost.
    for scalar in sorted(written(loop.body) - allocated(loop.body), key=lambda buffer: buffer.name):
        if in_register(program, scalar) and kind is not LoopKind.JAM:
            op = sole_reducer(accesses(loop.body, scalar))
            if not (kind is LoopKind.VECTOR and op and may_reorder(scalar.dtype, program.strict)):
                return f"it assigns {scalar.name}, which outlives an iteration"
    return None


def control_obstacle(loop: ir.For, kind: LoopKind) -> str | None:
    """The part of `obstacle` that concerns control flow and private storage."""
    if any(isinstance(jump, ir.Break) or kind is not LoopKind.PARALLEL for jump in jumps(loop.body)):
        return "a break or continue leaves it"
    if calls_out(loop.body):
        return "it calls a Python function"
    if kind in (LoopKind.PARALLEL, LoopKind.UNROLL):
        return None
    if tensors := sorted(buffer.name for buffer in allocated(loop.body) if buffer.shape):
        return f"each iteration has its own tensor {tensors[0]}"
    if kind is LoopKind.VECTOR and (inner_loops := loops_in(loop.body)):
        varying = varying_in(loop)
        for inner in inner_loops:
            if varying.affects((inner.start, inner.stop)):
                return f"the length of {inner.name} differs between iterations"
    if kind is LoopKind.VECTOR and find(loop.body, ir.Continue):
        return "a loop inside it has a continue"
    return None
