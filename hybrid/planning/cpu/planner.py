"""Chooses a schedule for the CPU. It only lists steps; each step checks itself."""

from functools import partial

from hybrid.ir.nodes import Program
from hybrid.planning.arrange import arrange
from hybrid.planning.costs import Costs, CpuCosts
from hybrid.planning.cpu.contractions.driver import Contractions
from hybrid.planning.cpu.directed import follow
from hybrid.planning.cpu.factorisations import plan_factorisation
from hybrid.planning.cpu.locality import prefetch_next_rows, write_past_caches
from hybrid.planning.cpu.precomputation import (
    precompute_sums,
    put_channels_last,
    store_operands,
    tabulate,
    turn_columns,
)
from hybrid.planning.cpu.recurrences import Scans, peel_lone_iteration, plan_wavefronts
from hybrid.planning.cpu.streaming import Streaming
from hybrid.planning.cpu.vector_axes import limit_lengths, prepare_vector_axes, sink_row_sums
from hybrid.planning.fusion.driver import fuse
from hybrid.planning.schedule import Schedule, is_scheduled, outermost_loops
from hybrid.planning.targets import Machine


def plan(program: Program, machine: Machine) -> Schedule:
    schedule = Schedule(program, machine.answers)
    costs = Costs(schedule, schedule.choices.assumed(machine))
    _prepare(schedule, costs)
    nests = _Nests(schedule, costs)
    for loop in outermost_loops(schedule.program.body):
        if is_scheduled(loop):
            follow(schedule, costs, loop.name)
        else:
            nests.plan(loop.name, threads=schedule.choices.whether(f"threads for {loop.name}"))
    write_past_caches(schedule, costs)
    with schedule.optional("fetching the next row"):
        prefetch_next_rows(schedule, costs)
    return schedule


def _prepare(schedule: Schedule, costs: CpuCosts) -> None:
    """Each nest is brought to its usual form before fusion, and what fusion leaves is made fit for vectors."""
    limit_lengths(schedule)
    precompute_sums(schedule, costs)
    store_operands(schedule, costs)
    turn_columns(schedule, costs)
    arrange(schedule)
    sink_row_sums(schedule, costs)
    with schedule.optional("fusion"):
        fuse(schedule, costs.target)
    tabulate(schedule, costs)
    put_channels_last(schedule, costs)
    prepare_vector_axes(schedule, costs)


class _Nests:
    """A rule gives up on a nest that it does not suit. It hands the nests that it cuts out back to `plan`."""

    def __init__(self, schedule: Schedule, costs: CpuCosts) -> None:
        self._schedule, self._costs = schedule, costs
        self._streaming = Streaming(schedule, costs, self.plan)
        self._scans = Scans(schedule, costs, self.plan)
        self._contractions = Contractions(schedule, costs, self._streaming)

    def plan(self, name: str, threads: bool) -> None:
        """The first rule that fits, from the one that gains most."""
        schedule, costs = self._schedule, self._costs
        factorisations = partial(plan_factorisation, schedule, costs, self.plan)
        wavefronts = partial(plan_wavefronts, schedule, costs, self.plan)
        as_products = self._contractions.lay_out, factorisations, self._contractions.in_row_blocks
        for rule in (*as_products, self._lone_iteration, self._scans.plan, wavefronts):
            with schedule.attempt():
                return rule(name, threads)
        return self._streaming.plan(name, threads)

    def _lone_iteration(self, name: str, threads: bool) -> None:
        for piece in peel_lone_iteration(self._schedule, self._costs, name, threads):
            self._streaming.plan(piece, threads)
