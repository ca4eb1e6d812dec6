"""From a frontend's program to object code: the order of the stages."""

from dataclasses import replace

from hybrid.codegen.cpu.generate import generate
from hybrid.ir.nodes import Program
from hybrid.planning.cpu.planner import plan
from hybrid.planning.targets import Machine
from hybrid.runtime import native
from hybrid.runtime.builds import Build
from hybrid.runtime.planning import prepared, recorded
from hybrid.transforms.passes.pipeline import AFTER_SCHEDULING, run_passes
from hybrid.transforms.rewrites import Step


def build(program: Program, machine: Machine) -> Build:
    with native.compiling():
        unscheduled = prepared(program)
        schedule = plan(unscheduled, machine)
        return replace(build_scheduled(unscheduled, tuple(schedule.steps), schedule.program), answers=machine.answers)


def build_scheduled(unscheduled: Program, steps: tuple[Step, ...], scheduled: Program) -> Build:
    with native.compiling():
        module = generate(run_passes(scheduled, AFTER_SCHEDULING))
        code = native.object_code(module.functions)
        return Build(**vars(recorded(unscheduled, steps, scheduled)), module=module, code=code)
