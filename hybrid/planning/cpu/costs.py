"""The estimates that only the CPU planner needs."""

from collections.abc import Sequence

from hybrid.analysis.lockstep import SHUFFLED_STRIDE
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import Access, loops_in, variables
from hybrid.planning.costs import UNKNOWN_TRIPS, Costs
from hybrid.planning.schedule import Schedule
from hybrid.planning.targets import Machine


class CpuCosts(Costs):
    def __init__(self, schedule: Schedule, machine: Machine) -> None:
        super().__init__(schedule, machine)
        self.machine = machine

    def repeated_accesses(self, axis: ir.For) -> list[Access]:
        """Those that take the time: with a long loop inside the axis, only those that it makes again and again."""
        long = [loop for loop in loops_in(axis.body) if not loops_in(loop.body) and self.trips(loop) >= UNKNOWN_TRIPS]
        if not long:
            return self.memory_accesses(axis.body)
        return [each for loop in long for each in self.memory_accesses(loop.body) if each not in self._unmoved(loop)]

    def walks(self, block: Sequence[ir.Stmt], axis: ir.Var) -> int:
        """The most rows of one tensor that loops in the block go through in order, along which `axis` runs."""
        loops = loops_in(block)

        def rows(access: Access) -> int:
            return self.trips(*(loop for loop in loops if abs(self.stride(access, loop.var) or 0) > SHUFFLED_STRIDE))

        return max((rows(each) for each in self.memory_accesses(block) if axis in variables(each.indices)), default=1)
