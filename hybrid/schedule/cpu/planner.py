"""Chooses a schedule for the CPU. It only lists steps; each step checks itself."""

from hybrid.ir.nodes import Program
from hybrid.schedule.arrange import arrange
from hybrid.schedule.cpu.contraction import Contractions
from hybrid.schedule.cpu.costs import Costs
from hybrid.schedule.cpu.machine import Machine
from hybrid.schedule.cpu.streaming import Streaming, outermost_loops
from hybrid.schedule.schedule import Schedule


def plan(program: Program, machine: Machine) -> Schedule:
    schedule = Schedule(program)
    costs = Costs(schedule, machine)

    def plan_nest(name: str, threads: bool) -> None:
        if not contractions.plan(name, threads):
            streaming.plan(name, threads)

    streaming = Streaming(schedule, costs, plan_nest)
    contractions = Contractions(schedule, costs, streaming.plan)
    arrange(schedule)
    for loop in outermost_loops(schedule.program.body):
        plan_nest(loop.name, threads=True)
    return schedule
