"""How many threads a plan keeps busy: each launch's width, and its share of the work."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from hybrid.analysis.frequencies import Frequencies, Values, known
from hybrid.analysis.places import Guard, Path, is_seldom_taken, loops_on, statement_paths
from hybrid.ir import nodes as ir
from hybrid.ir.nodes import LoopKind
from hybrid.ir.traversal import blocks, node_count, touched
from hybrid.planning.costs import UNKNOWN_TRIPS
from hybrid.transforms.rewrites.kinds import WARP

FEWEST_THREADS = 16_384  # with fewer, a large GPU has under four warps for each multiprocessor


@dataclass(frozen=True)
class Width:
    launch: ir.For  # its outermost BLOCK loop
    repeats: int  # how often the host launches it
    blocks: int
    threads: int  # of the whole grid: half of its work keeps at least so many busy
    work: float  # the nodes that all of its launches evaluate
    share: float  # of the plan's work
    steps: float  # the nodes that one thread evaluates, one after another


@dataclass(frozen=True)
class _Load:
    threads: float
    work: float


def widths(program: ir.Program, values: Values | None = None) -> list[Width]:
    """For a program in block form, and a call's sizes and scalars. By default, for the sizes that were planned for."""
    given = {size.name: typical for size, typical in program.sizes} | dict(values or {})
    counts = Frequencies(program.body, given, samples=64, open_trips=UNKNOWN_TRIPS)
    launches: dict[str, tuple[ir.For, Path, list[_Load]]] = {}
    for stmt, path in statement_paths(program.body):
        grid = [loop for loop in loops_on(path) if loop.kind is LoopKind.BLOCK]
        is_work = not (blocks(stmt) or isinstance(stmt, ir.Allocate) or is_seldom_taken(path))
        if grid and is_work and (runs := _runs(counts, stmt, path, given)):
            load = _Load(_threads(counts, loops_on(path)), runs * node_count(stmt))
            launches.setdefault(grid[0].name, (grid[0], path, []))[2].append(load)
    total = sum(load.work for _, _, loads in launches.values() for load in loads)
    return [_width(counts, *each, total) for each in launches.values()]


def narrow(found: Sequence[Width]) -> list[Width]:
    """The launches that have too few threads, heaviest first, if they do a quarter of the work between them."""
    few = sorted((each for each in found if each.threads < FEWEST_THREADS), key=lambda each: -each.work)
    return few if sum(each.share for each in few) >= 0.25 else []


def _runs(counts: Frequencies, stmt: ir.Stmt, path: Path, values: Values) -> float:
    """A `while` loop is taken to go through the tensors that it uses, if nothing around it does."""
    runs = counts.runs(stmt, path)
    if runs and any(isinstance(frame, Guard) and frame.repeated for frame in path):
        return max([runs, *(math.prod(known(n, values) or 1 for n in buffer.shape) for buffer in touched(stmt))])
    return runs


def _threads(counts: Frequencies, around: Sequence[ir.For]) -> float:
    """That share a statement. Outside the phases, a block's threads all do the same, and count as one."""

    def trips(kind: LoopKind) -> float:
        return math.prod(max(1, counts.trips(loop)) for loop in around if loop.kind is kind)

    lanes = WARP if any(loop.kind is LoopKind.MATRIX for loop in around) else 1
    most = max((loop.width for loop in around if loop.kind is LoopKind.THREAD), default=1)
    return trips(LoopKind.BLOCK) * min(most, trips(LoopKind.THREAD) * lanes)


def _width(counts: Frequencies, launch: ir.For, path: Path, loads: list[_Load], total: float) -> Width:
    work = left = sum(load.work for load in loads)
    for median in sorted(loads, key=lambda load: -load.threads):
        if (left := left - median.work) <= work / 2:
            break
    repeats = counts.runs(launch, path[: path.index(launch)])
    grid = math.prod(counts.trips(loop) for loop in loops_on(path) if loop.kind is LoopKind.BLOCK)
    steps = sum(load.work / load.threads for load in loads)
    return Width(launch, round(repeats), round(grid), round(median.threads), work, work / total, steps)
