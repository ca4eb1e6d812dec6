"""From a frontend's program to object code: the order of the stages."""

import pickle
from dataclasses import replace

from hybrid.codegen.cpu.generate import generate
from hybrid.ir.nodes import Program
from hybrid.passes.barriers.races import race_warnings
from hybrid.passes.barriers.split import split_at_barriers
from hybrid.passes.pipeline import AFTER_SCHEDULING, BEFORE_SCHEDULING, run_passes
from hybrid.runtime import native
from hybrid.runtime.builds import Build
from hybrid.schedule.cpu.machine import Machine
from hybrid.schedule.cpu.planner import plan
from hybrid.schedule.hints import unsafe_hints
from hybrid.schedule.rewrites import Step


def build(program: Program, machine: Machine) -> Build:
    with native.compiling():
        unscheduled = run_passes(program, (split_at_barriers, *BEFORE_SCHEDULING))
        schedule = plan(unscheduled, machine)
        return replace(build_scheduled(unscheduled, tuple(schedule.steps), schedule.program), answers=machine.answers)


def build_scheduled(unscheduled: Program, steps: tuple[Step, ...], scheduled: Program) -> Build:
    with native.compiling():
        module = generate(run_passes(scheduled, AFTER_SCHEDULING))
        warnings = unsafe_hints(unscheduled) + race_warnings(unscheduled)
        code = native.object_code(module.functions)
        return Build(unscheduled, pickle.dumps(steps), scheduled, module, code, warnings)
