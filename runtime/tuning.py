"""Times several schedules of a program, and keeps the fastest that gives the default's results.

The candidates are what the planner chooses for machines that differ a little from this one. So each is a sensible
schedule, and the winner's machine is all that is needed to build it again.
"""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, replace

import ml_dtypes
import numpy as np

from hybrid.ir.dtypes import DType
from hybrid.ir.nodes import Program
from hybrid.ir.traversal import calls_out
from hybrid.runtime import cache, host, native
from hybrid.runtime.buffers import Array
from hybrid.runtime.builds import Build
from hybrid.runtime.executable import Executable
from hybrid.runtime.tuning_samples import Rig, Sample, invented
from hybrid.schedule.cpu.machine import Machine
from hybrid.schedule.cpu.planner import plan

Clock = Callable[[], float]

_FEWEST_ROUNDS, _MOST_ROUNDS = 2, 50
_SECONDS_FOR_EACH = 0.1
_CALLS_IN_A_ROW = 2  # the first wakes the threads and fills the caches


@dataclass(frozen=True)
class Trial:
    machine: Machine  # that was planned for
    build: Build
    seconds: float | None = None  # the fastest call; None if it was not timed
    remark: str = ""  # and why not


@dataclass(frozen=True)
class Tuning:
    trials: tuple[Trial, ...]  # the default comes first

    @property
    def best(self) -> Trial:
        return min(self.trials, key=lambda trial: math.inf if trial.seconds is None else trial.seconds)

    def __str__(self) -> str:
        default, best = self.trials[0].machine, self.best
        lines = []
        for trial in self.trials:
            settings = {each.name: getattr(trial.machine, each.name) for each in fields(Machine)}
            changes = [f"{name}={value}" for name, value in settings.items() if value != getattr(default, name)]
            outcome = f"not timed: {trial.remark}" if trial.seconds is None else f"{trial.seconds * 1e3:.4g} ms"
            lines.append(f"{', '.join(changes) or 'default'}: {outcome}{', chosen' * (trial is best)}")
        return "\n".join(lines)


def tune(
    program: Program, sample: Sample | None = None, machine: Machine | None = None, clock: Clock = time.perf_counter
) -> Tuning:
    """Without a sample, one is made up. If the program faults on a sample that was given, that is raised."""
    machine = machine or host.machine()
    default = _trial(program, machine)
    if calls_out(program.body):
        return Tuning((replace(default, remark="it calls Python functions, which may have effects"),))
    executables = [Executable(default.build)]
    if (sample := sample or invented(program, executables[0])) is None:
        return Tuning((replace(default, remark="no random data is known to suit it"),))
    rig = Rig(program, sample)
    expected, timed, rejected = rig.results(executables[0]), [default], []
    for trial in _rivals(program, default):
        executable = Executable(trial.build)
        if all(_agree(a, b, program.strict) for a, b in zip(rig.results(executable), expected, strict=True)):
            timed.append(trial)
            executables.append(executable)
        else:
            rejected.append(replace(trial, remark="its results differ from the default's"))
    times = _fastest_calls(rig, executables, clock)
    return Tuning((*(replace(trial, seconds=each) for trial, each in zip(timed, times, strict=True)), *rejected))


def _trial(program: Program, machine: Machine) -> Trial:
    with native.COMPILER_LOCK:
        return Trial(machine, cache.find_or_build(program, machine))


def _rivals(program: Program, default: Trial) -> Iterator[Trial]:
    """One for each list of steps that has not been seen. Planning is much cheaper than compiling."""
    seen = {default.build.steps}
    for machine in _neighbours(default.machine):
        with native.COMPILER_LOCK:
            steps = tuple(plan(default.build.unscheduled, machine).steps)
        if steps not in seen:
            seen.add(steps)
            yield _trial(program, machine)


def _neighbours(machine: Machine) -> list[Machine]:
    return [
        replace(machine, vector_bytes=max(16, machine.vector_bytes // 2)),
        replace(machine, vector_bytes=machine.vector_bytes * 2),
        replace(machine, vector_registers=machine.vector_registers * 3 // 4),
        replace(machine, vector_registers=machine.vector_registers // 2),
        replace(machine, l1_bytes=machine.l1_bytes // 2, l2_bytes=machine.l2_bytes // 2),
        replace(machine, l1_bytes=machine.l1_bytes * 2, l2_bytes=machine.l2_bytes * 2),
        replace(machine, threads=1),
        replace(machine, threads=machine.threads * 4),
        replace(machine, launch_cycles=machine.launch_cycles // 8),
    ]


def _agree(result: Array, expected: Array, strict: bool) -> bool:
    """A reordered sum is allowed half of its digits, counted from the largest result."""
    if not DType.of(expected.dtype).is_float:
        return bool(np.array_equal(result, expected))
    precision = float(ml_dtypes.finfo(expected.dtype).eps)  # type: ignore[no-untyped-call]
    result, expected = result.astype(np.float64), expected.astype(np.float64)
    largest = np.abs(expected).max(initial=0, where=np.isfinite(expected))
    return bool(np.allclose(result, expected, 0, 0 if strict else math.sqrt(precision) * largest, equal_nan=True))


def _fastest_calls(rig: Rig, executables: Sequence[Executable], clock: Clock) -> list[float]:
    """They take turns, so that a busy moment does not count against just one."""
    launchers = list(map(rig.launcher, executables))
    fastest, spent = [math.inf] * len(executables), 0.0
    for done in range(_MOST_ROUNDS):
        if done >= _FEWEST_ROUNDS and spent >= _SECONDS_FOR_EACH * len(executables):
            break
        for number, launch in enumerate(launchers):
            for _ in range(_CALLS_IN_A_ROW):
                rig.restore()
                began = clock()
                launch()
                seconds = clock() - began
                fastest[number], spent = min(fastest[number], seconds), spent + seconds
    return fastest
