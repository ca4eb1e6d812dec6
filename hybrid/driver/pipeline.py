"""From a frontend's program to a build: the order of the stages, which is the same for both targets."""

import pickle
from collections.abc import Sequence
from dataclasses import replace

from hybrid.codegen.cpu.generate import generate
from hybrid.ir.nodes import Program
from hybrid.planning.cpu.planner import plan
from hybrid.planning.races import race_warnings
from hybrid.planning.schedule import Schedule
from hybrid.planning.targets import Answers, Gpu, Machine, Target
from hybrid.runtime import interrupts, native
from hybrid.runtime.builds import Build, DeviceBuild, Plan, generated
from hybrid.transforms.passes.barriers.split import split_at_barriers
from hybrid.transforms.passes.padding import pad_rows
from hybrid.transforms.passes.pipeline import AFTER_SCHEDULING, BEFORE_SCHEDULING, run_passes
from hybrid.transforms.rewrites import Step


def prepared(program: Program) -> Program:
    """A frontend's program, as a planner takes it."""
    return run_passes(program, (split_at_barriers, *BEFORE_SCHEDULING))


def lowered(scheduled: Program) -> Program:
    """A planner's program, as a code generator takes it."""
    return run_passes(scheduled, AFTER_SCHEDULING)


def planned(unscheduled: Program, target: Target) -> Schedule:
    if isinstance(target, Machine):
        return plan(unscheduled, target)
    with interrupts.deferred():  # a process that has no GPU never loads it
        from hybrid.planning.gpu import planner
    return planner.plan(unscheduled, target)


def build(program: Program, machine: Machine) -> Build:
    with native.compiling():
        unscheduled = prepared(program)
        schedule = planned(unscheduled, machine)
        return replace(build_scheduled(unscheduled, schedule.steps, schedule.program), answers=machine.answers)


def build_scheduled(unscheduled: Program, steps: Sequence[Step], scheduled: Program) -> Build:
    with native.compiling():
        module = generate(lowered(pad_rows(scheduled)))
        code = native.object_code(module.functions)
        return Build(**vars(_recorded(unscheduled, steps, scheduled)), module=module, code=code)


def build_for_device(program: Program, gpu: Gpu) -> DeviceBuild:
    with native.compiling():
        unscheduled = prepared(program)
        schedule = planned(unscheduled, gpu)
        module = generated(lowered(schedule.program), capability=gpu.capability)
        recorded = _recorded(unscheduled, schedule.steps, schedule.program, gpu.answers)
        return DeviceBuild(**vars(recorded), module=module, capability=gpu.capability)


def _recorded(unscheduled: Program, steps: Sequence[Step], scheduled: Program, answers: Answers = ()) -> Plan:
    return Plan(unscheduled, pickle.dumps(tuple(steps)), scheduled, race_warnings(unscheduled), answers)
