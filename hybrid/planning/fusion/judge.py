"""Tries a fusion, keeps it only if it should be faster, and remembers why a tensor stayed."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from hybrid.analysis.lockstep import SHUFFLED_STRIDE
from hybrid.analysis.places import band, loops_on, statement_paths
from hybrid.errors import ScheduleError
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import Access, accesses, allocated, blocks
from hybrid.planning.cpu.costs import Costs
from hybrid.planning.cpu.streams.contiguity import turns_loads
from hybrid.planning.fusion.nests import tiled_reductions
from hybrid.planning.schedule import Schedule, give_up

_CYCLES_PER_BYTE = 1 / 8  # to write a tensor that does not stay in cache, and to read it back
_MANY_ITERATIONS = 1 << 15  # with fewer, the order in which memory is read matters little


class Judge:
    def __init__(self, schedule: Schedule, costs: Costs, boundary_cycles: int) -> None:
        """`boundary_cycles` is what any tensor between two nests costs, however small it is."""
        self.schedule, self.costs, self.boundary_cycles = schedule, costs, boundary_cycles
        self.reasons: dict[str, dict[str, None]] = defaultdict(dict)

    @contextmanager
    def attempt(self, buffers: Iterable[ir.Buffer]) -> Iterator[None]:
        """Like the schedule's. A refusal is noted against the buffers that were to go."""
        with self.schedule.attempt():
            try:
                yield
            except ScheduleError as error:
                for buffer in buffers:
                    self.reasons[buffer.name][error.problem] = None
                raise

    def gain(self, buffers: Iterable[ir.Buffer]) -> float:
        """The cycles saved if these tensors are gone."""
        return self.boundary_cycles + sum(map(self.costs.bytes, buffers)) * _CYCLES_PER_BYTE

    def scattered(self, nests: Sequence[ir.For]) -> int:
        """How many accesses in long loops the planner will have to make one element at a time."""
        return sum(map(self._scattered, nests))

    def require_contiguous(self, nests: Sequence[ir.For], before: int) -> None:
        if self.scattered(nests) > before:
            give_up("together they could not go through memory in order")

    def _scattered(self, nest: ir.For) -> int:
        costs = self.costs
        repeats = costs.trips(*loops_on(self.schedule.find(nest.name)[1].path))
        sites = [
            (access, loops[-1])
            for stmt, path in statement_paths((nest,))
            if not blocks(stmt) and repeats * costs.trips(*(loops := loops_on(path))) > _MANY_ITERATIONS
            for access in dict.fromkeys(accesses(stmt))
            if access.indices
        ]

        def jumping(axis: ir.For | None) -> list[Access]:
            strides = ((access, costs.stride(access, (axis or own).var)) for access, own in sites)
            return [access for access, stride in strides if stride is None or abs(stride) > SHUFFLED_STRIDE]

        if not (found := jumping(None)) or tiled_reductions(nest):
            return 0
        loops = band(nest)
        if turns_loads(self.schedule, costs, loops):
            found = [access for access in found if costs.stride(access, loops[-1].var) is None]
        movable = [loop for loop in loops if not any(buffer.shape for buffer in allocated(loop.body))]
        return min(map(len, [found, *map(jumping, movable)]))
