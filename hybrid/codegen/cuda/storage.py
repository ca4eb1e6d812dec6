"""How a thread's finished program holds each of its buffers, and the layout of its block's shared memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from itertools import count

from hybrid.codegen.cuda.abi import ALIGNMENT
from hybrid.errors import CompileError
from hybrid.ir import linear
from hybrid.ir import nodes as ir
from hybrid.ir.nodes import LoopKind
from hybrid.ir.rebuilding import substitute
from hybrid.ir.traversal import accesses, allocated, blocks, loops_in, may_fault, touched, variables

Layout = dict[ir.Buffer, range]

_FREE_BYTES = 12 * 1024  # so little never keeps a block off a multiprocessor, and reuse may cost a barrier


@dataclass(frozen=True)
class Storage:
    """Any other buffer is a local array, which is in registers only if LLVM writes out the loops around it."""

    memory: frozenset[ir.Buffer]  # global or shared
    shared: Layout
    variables: frozenset[ir.Buffer]  # each element is a Python variable
    # Those of the variables that only carry groups of so many elements between two wide copies. One variable holds a
    # whole group: taking it apart would make the thread wait for the load.
    packed: dict[ir.Buffer, int]

    @staticmethod
    def of(body: ir.Block, shared: Layout) -> Storage:
        own, uses = allocated(body), accesses(body)
        heads = [loop for loop in loops_in(body) if loop.kind in (LoopKind.VECTOR, LoopKind.MATRIX)]
        lanes = {loop.var for loop in loops_in(heads)}

        def is_constant(index: ir.Expr) -> bool:
            return variables(index) <= lanes and not touched(index) and not may_fault(index)

        constant = own - {use.buffer for use in uses if not all(map(is_constant, use.indices))}
        copies = {id(use): loop for loop in heads if loop.kind is LoopKind.VECTOR for use in accesses(loop)}
        groups: dict[ir.Buffer, set[int]] = defaultdict(set)
        for use in uses:
            if use.buffer in constant:
                groups[use.buffer].add(_group(use.indices, copies[id(use)]) if id(use) in copies else 0)
        packed = {buffer: max(counts) for buffer, counts in groups.items() if len(counts) == 1 and max(counts)}
        return Storage(frozenset(use.buffer for use in uses) - own, shared, frozenset(constant), packed)


def _group(indices: tuple[ir.Expr, ...], copy: ir.For) -> int:
    """The width of the copy, if it covers one whole group along the last axis, and otherwise 0."""
    first = linear.sub(indices[-1], copy.var) if indices else None
    return copy.width if isinstance(first, ir.Const) and first.value % copy.width == 0 else 0


def moves(stmt: ir.Stmt) -> list[ir.Store]:
    """Each lane's store, if this is a wide copy."""
    match stmt:
        case ir.For(lane, _, _, (ir.Store() as move,), LoopKind.VECTOR, width):
            return [substitute(move, {lane: ir.Const(number)}) for number in range(width)]
    return []


def elements(buffer: ir.Buffer) -> int:
    """Of a buffer that a block or a thread has to itself."""
    reaches = (linear.mul(linear.sub(n, 1), step) for n, step in zip(buffer.shape, linear.strides(buffer), strict=True))
    count = linear.product(buffer.shape) if buffer.strides is None else linear.add(1, *reaches)
    if not isinstance(count, ir.Const):
        remedy = "Give it a constant shape, or allocate it outside the loops that run in parallel."
        raise CompileError(f"`{buffer.name}` is private to a GPU block, but its size is not a constant", None, remedy)
    return max(0, int(count.value))


def overlap(first: range, second: range) -> bool:
    return max(first.start, second.start) < min(first.stop, second.stop)


def total_bytes(layout: Layout) -> int:
    return max((place.stop for place in layout.values()), default=0)


def lay_out(body: ir.Block, shared: Collection[ir.Buffer]) -> Layout:
    """The bytes of shared memory for each buffer. Those that are never in use at the same time may share theirs."""
    layout: Layout = {}
    lives = _lives(body, shared)
    sizes = {buffer: -(-elements(buffer) * buffer.dtype.size // ALIGNMENT) * ALIGNMENT for buffer in lives}
    is_roomy = sum(sizes.values()) <= _FREE_BYTES
    for buffer, size in sorted(sizes.items(), key=lambda item: -item[1]):
        taken = [place for other, place in layout.items() if is_roomy or overlap(lives[buffer], lives[other])]
        choices = (range(start, start + size) for start in sorted({0, *(place.stop for place in taken)}))
        layout[buffer] = next(choice for choice in choices if not any(overlap(choice, place) for place in taken))
    return layout


def _lives(body: ir.Block, shared: Collection[ir.Buffer]) -> dict[ir.Buffer, range]:
    """From the first to the last statement that uses each, among those of the block that allocates it."""
    lives: dict[ir.Buffer, range] = {}
    clock = count()

    def visit(block: ir.Block) -> None:
        here = [stmt.buffer for stmt in block if isinstance(stmt, ir.Allocate) and stmt.buffer in shared]
        for stmt in block:
            begins = next(clock)
            for inner in blocks(stmt):
                visit(inner)
            ends, used = next(clock), touched(stmt) if here else set()
            lives.update({b: range(lives[b].start if b in lives else begins, ends) for b in here if b in used})

    visit(body)
    return lives
