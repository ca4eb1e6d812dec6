"""Chooses a schedule for the CPU. It only lists steps; each step checks itself."""

from hybrid.ir.nodes import Program
from hybrid.schedule.arrange import arrange
from hybrid.schedule.cpu.chains import Chains
from hybrid.schedule.cpu.contraction import Contractions
from hybrid.schedule.cpu.costs import Costs
from hybrid.schedule.cpu.crossing import turn_columns
from hybrid.schedule.cpu.directed import follow
from hybrid.schedule.cpu.edges import limit_lengths
from hybrid.schedule.cpu.elimination import plan_elimination
from hybrid.schedule.cpu.lone_iterations import set_apart
from hybrid.schedule.cpu.lookups import put_channels_last
from hybrid.schedule.cpu.machine import Machine
from hybrid.schedule.cpu.operands import store_operands
from hybrid.schedule.cpu.row_blocks import open_up
from hybrid.schedule.cpu.smoothing import hold_rows, smooth
from hybrid.schedule.cpu.streaming import Streaming
from hybrid.schedule.cpu.tables import precompute_sums, tabulate
from hybrid.schedule.cpu.threads import mark_shared
from hybrid.schedule.cpu.traffic import fetch_next_rows, stream_outputs
from hybrid.schedule.cpu.waves import plan_waves
from hybrid.schedule.fusion.driver import fuse
from hybrid.schedule.fusion.nests import is_scheduled
from hybrid.schedule.schedule import Schedule, outermost_loops


def plan(program: Program, machine: Machine) -> Schedule:
    schedule = Schedule(program, machine.answers)
    costs = Costs(schedule, schedule.choices.assumed(machine))

    def plan_nest(name: str, threads: bool) -> None:
        if contractions.plan(name, threads):
            return
        with schedule.attempt():
            plan_elimination(schedule, costs, plan_nest, name, threads)
            return
        with schedule.attempt():
            sharing = open_up(schedule, costs, contractions.cycles, name, threads)
            for piece in sharing.inside:
                if not contractions.plan(piece, threads=False):
                    streaming.plan(piece, threads=False)
            mark_shared(schedule, costs, sharing.shared, sharing.cycles)
            return
        if pieces := set_apart(schedule, costs, name, threads):
            for piece in pieces:
                streaming.plan(piece, threads)
        elif not (chains.plan(name, threads) or plan_waves(schedule, costs, plan_nest, name, threads)):
            streaming.plan(name, threads)

    streaming = Streaming(schedule, costs, plan_nest)
    chains = Chains(schedule, costs, plan_nest)
    contractions = Contractions(schedule, costs, streaming)
    limit_lengths(schedule)
    precompute_sums(schedule, costs)
    store_operands(schedule, costs)
    turn_columns(schedule, costs)
    arrange(schedule)
    hold_rows(schedule, costs)
    with schedule.optional("fusion"):
        fuse(schedule, costs)
    tabulate(schedule, costs)
    put_channels_last(schedule, costs)
    smooth(schedule, costs)
    for loop in outermost_loops(schedule.program.body):
        if is_scheduled(loop):
            follow(schedule, costs, loop.name)
        else:
            plan_nest(loop.name, threads=schedule.choices.whether(f"threads for {loop.name}"))
    stream_outputs(schedule, costs)
    with schedule.optional("fetching the next row"):
        fetch_next_rows(schedule, costs)
    return schedule
