"""How many threads a plan keeps busy: each launch's width, and its share of the work."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from hybrid.analysis.frequencies import Frequencies, Values, known
from hybrid.analysis.places import Guard, Path, is_seldom_taken, loops_on, statement_paths, tests_on
from hybrid.ir import nodes as ir
from hybrid.ir.nodes import LoopKind
from hybrid.ir.traversal import blocks, loops_in, node_count, touched, variables
from hybrid.planning.costs import UNKNOWN_TRIPS
from hybrid.transforms.rewrites.kinds import WARP

FEWEST_THREADS = 16_384  # with fewer, a large GPU has under four warps for each multiprocessor
_MAIN_SHARE = 0.25  # of a plan's work
_LONGEST_BY_DATA = 2**16  # iterations. A greater limit on a loop's length comes only from a dtype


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
    counts = _Counts(program, {size.name: typical for size, typical in program.sizes} | dict(values or {}))
    launches: dict[str, tuple[ir.For, Path, list[_Load]]] = {}
    for stmt, path in statement_paths(program.body):
        grid = [loop for loop in loops_on(path) if loop.kind is LoopKind.BLOCK]
        is_work = not (blocks(stmt) or isinstance(stmt, ir.Allocate) or is_seldom_taken(path))
        if grid and is_work and (load := counts.load(stmt, path)).work:
            launches.setdefault(grid[0].name, (grid[0], path, []))[2].append(load)
    total = sum(load.work for _, _, loads in launches.values() for load in loads)
    return [counts.width(*each, total) for each in launches.values()]


def narrow(found: Sequence[Width]) -> list[Width]:
    """The launches that have too few threads, heaviest first, if they do a main share of the work between them."""
    few = sorted((each for each in found if each.threads < FEWEST_THREADS), key=lambda each: -each.work)
    return few if sum(each.share for each in few) >= _MAIN_SHARE else []


class _Counts:
    def __init__(self, program: ir.Program, values: Values) -> None:
        self._values, self._counts = values, Frequencies(program.body, values, samples=64, open_trips=UNKNOWN_TRIPS)
        self._shares: dict[tuple[ir.Var, ir.Expr], float] = {}

    def _trips(self, loops: Sequence[ir.For], kind: LoopKind) -> float:
        return math.prod(max(1, self._counts.trips(loop)) for loop in loops if loop.kind is kind)

    def load(self, stmt: ir.Stmt, path: Path) -> _Load:
        """Outside the phases, a block's threads all do the same, and count as one."""
        loops, runs = loops_on(path), self._counts.runs(stmt, path)
        for loop in loops:
            if touched((loop.start, loop.stop)) and self._counts.trips(loop) > _LONGEST_BY_DATA:
                runs *= UNKNOWN_TRIPS / self._counts.trips(loop)
        if runs and any(isinstance(frame, Guard) and frame.repeated for frame in path):
            # A `while` loop is taken to go through the tensors that it uses, if nothing around it does.
            runs = max([runs, *(math.prod(known(n, self._values) or 1 for n in each.shape) for each in touched(stmt))])
        phase = [loop for loop in loops if loop.kind is LoopKind.THREAD]
        busy = math.prod(self._passing(loop, test) for loop in phase for test in tests_on(path))
        lanes = WARP if any(loop.kind is LoopKind.MATRIX for loop in loops) else 1
        threads = min(
            max((loop.width for loop in phase), default=1), self._trips(loops, LoopKind.THREAD) * lanes * busy
        )
        return _Load(self._trips(loops, LoopKind.BLOCK) * threads, runs * busy * node_count(stmt))

    def _passing(self, loop: ir.For, test: ir.Expr) -> float:
        """The share of a phase's threads that pass a test in their first turn, if every block has the same."""
        if loop.var not in variables(test):
            return 1
        if (loop.var, test) not in self._shares:
            first = {**self._values, **{inner.name: 0 for inner in loops_in(loop.body)}}
            threads = range(min(loop.width, round(self._counts.trips(loop))) or 1)
            passing = (known(test, first | {loop.name: thread}) != 0 for thread in threads)
            self._shares[loop.var, test] = (sum(passing) or len(threads)) / len(threads)
        return self._shares[loop.var, test]

    def width(self, launch: ir.For, path: Path, loads: list[_Load], total: float) -> Width:
        work = left = sum(load.work for load in loads)
        for median in sorted(loads, key=lambda load: -load.threads):
            if (left := left - median.work) <= work / 2:
                break
        repeats, grid = (
            self._counts.runs(launch, path[: path.index(launch)]),
            self._trips(loops_on(path), LoopKind.BLOCK),
        )
        steps = sum(load.work / load.threads for load in loads)
        return Width(launch, round(repeats), round(grid), round(median.threads), work, work / total, steps)
