"""Chooses a schedule for the CPU. It only lists steps; each step checks itself."""

from hybrid.ir.nodes import Program
from hybrid.planning.arrange import arrange
from hybrid.planning.cpu.contractions.driver import Contractions
from hybrid.planning.cpu.contractions.row_blocks import open_up
from hybrid.planning.cpu.costs import CpuCosts
from hybrid.planning.cpu.directed import follow
from hybrid.planning.cpu.preparation.lengths import limit_lengths
from hybrid.planning.cpu.preparation.lookups import put_channels_last
from hybrid.planning.cpu.preparation.operands import store_operands
from hybrid.planning.cpu.preparation.smoothing import hold_rows, smooth
from hybrid.planning.cpu.preparation.tables import precompute_sums, tabulate
from hybrid.planning.cpu.recurrences.chains import Chains
from hybrid.planning.cpu.recurrences.crossing import turn_columns
from hybrid.planning.cpu.recurrences.elimination import plan_elimination
from hybrid.planning.cpu.recurrences.lone_iterations import set_apart
from hybrid.planning.cpu.recurrences.waves import plan_waves
from hybrid.planning.cpu.streams.driver import Streaming
from hybrid.planning.cpu.streams.traffic import fetch_next_rows, stream_outputs
from hybrid.planning.cpu.threads import mark_shared
from hybrid.planning.fusion.driver import fuse_with
from hybrid.planning.fusion.nests import is_scheduled
from hybrid.planning.schedule import Schedule, outermost_loops
from hybrid.planning.targets import Machine


def plan(program: Program, machine: Machine) -> Schedule:
    schedule = Schedule(program, machine.answers)
    costs = CpuCosts(schedule, schedule.choices.assumed(machine))
    _prepare(schedule, costs)
    nests = _Nests(schedule, costs)
    for loop in outermost_loops(schedule.program.body):
        if is_scheduled(loop):
            follow(schedule, costs, loop.name)
        else:
            nests.plan(loop.name, threads=schedule.choices.whether(f"threads for {loop.name}"))
    stream_outputs(schedule, costs)
    with schedule.optional("fetching the next row"):
        fetch_next_rows(schedule, costs)
    return schedule


def _prepare(schedule: Schedule, costs: CpuCosts) -> None:
    """Each nest is brought to its usual form before fusion, and what fusion leaves is made fit for vectors."""
    limit_lengths(schedule)
    precompute_sums(schedule, costs)
    store_operands(schedule, costs)
    turn_columns(schedule, costs)
    arrange(schedule)
    hold_rows(schedule, costs)
    with schedule.optional("fusion"):
        fuse_with(costs)
    tabulate(schedule, costs)
    put_channels_last(schedule, costs)
    smooth(schedule, costs)


class _Nests:
    """Each rule hands the nests that it cuts out back to `plan`."""

    def __init__(self, schedule: Schedule, costs: CpuCosts) -> None:
        self._schedule, self._costs = schedule, costs
        self._streaming = Streaming(schedule, costs, self.plan)
        self._chains = Chains(schedule, costs, self.plan)
        self._contractions = Contractions(schedule, costs, self._streaming)

    def plan(self, name: str, threads: bool) -> None:
        """The first rule that fits, from the one that gains most."""
        as_products = self._contractions.plan, self._elimination, self._row_blocks
        side_by_side = self._lone_iteration, self._chains.plan, self._waves
        if not any(rule(name, threads) for rule in (*as_products, *side_by_side)):
            self._streaming.plan(name, threads)

    def _elimination(self, name: str, threads: bool) -> bool:
        with self._schedule.attempt():
            plan_elimination(self._schedule, self._costs, self.plan, name, threads)
            return True
        return False

    def _row_blocks(self, name: str, threads: bool) -> bool:
        with self._schedule.attempt():
            sharing = open_up(self._schedule, self._costs, self._contractions.cycles, name, threads)
            for piece in sharing.inside:
                if not self._contractions.plan(piece, threads=False):
                    self._streaming.plan(piece, threads=False)
            mark_shared(self._schedule, self._costs, sharing.shared, sharing.cycles)
            return True
        return False

    def _lone_iteration(self, name: str, threads: bool) -> bool:
        pieces = set_apart(self._schedule, self._costs, name, threads)
        for piece in pieces:
            self._streaming.plan(piece, threads)
        return bool(pieces)

    def _waves(self, name: str, threads: bool) -> bool:
        return plan_waves(self._schedule, self._costs, self.plan, name, threads)
