"""Searches for a faster schedule of a program, by measuring.

The search climbs from the default: it gives the planner another answer to one of its questions, and keeps the answer
if the new schedule gives the default's results sooner. The answers are all that is needed to build the winner again.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from hybrid.ir.nodes import Program
from hybrid.ir.traversal import calls_out
from hybrid.planning.cpu.planner import plan
from hybrid.planning.targets import Answer, Answers, Machine
from hybrid.runtime import cache, host, native
from hybrid.runtime.executable import Executable
from hybrid.runtime.tuning_races import Clock, Track
from hybrid.runtime.tuning_samples import Rig, Sample, agree, invented
from hybrid.transforms.rewrites import Step

_USUAL_COMPILE = 0.5  # seconds, until one has been timed


@dataclass(frozen=True)
class Trial:
    machine: Machine  # that was planned for, with the answers
    steps: tuple[Step, ...] = ()
    seconds: float | None = None  # of a call, scaled to the machine's speed when the default was timed
    remark: str = ""  # why it was not timed, or did not win

    def __str__(self) -> str:
        outcome = "not timed" if self.seconds is None else f"{self.seconds * 1e3:.4g} ms"
        changes = "; ".join(f"{question} = {answer}" for question, answer in self.machine.answers)
        return f"{changes or 'default'}: {outcome}{self.remark and f', {self.remark}'}"


@dataclass(frozen=True, repr=False)
class Tuning:
    """Printing it lists the schedules that were tried."""

    trials: tuple[Trial, ...]  # the default comes first
    best: Trial
    is_complete: bool = True  # or else the search was cut short

    @property
    def speedup(self) -> float:
        """The default's time over the winner's, in the final race between them."""
        default, best = self.trials[0].seconds, self.best.seconds
        return default / best if default and best else 1.0

    def __str__(self) -> str:
        return "\n".join(f"{trial}{', chosen' * (trial is self.best)}" for trial in self.trials)

    def __repr__(self) -> str:
        return f"<tuning: {self.speedup:.2f}x, from {self.best}; {len(self.trials)} tried>"


def tune(
    program: Program,
    sample: Sample | None = None,
    *,
    deadline: float = math.inf,
    most_trials: float = math.inf,
    earlier: Answers = (),
    report: Callable[[Trial], None] = lambda _: None,
    clock: Clock = time.perf_counter,
) -> Tuning:
    """Without a sample, one is made up. If the program faults on a sample that was given, that is raised.

    The `earlier` winner is tried first, however near the deadline is.
    """
    executable = _compiled(program, host.machine())
    default = Trial(host.machine(), executable.build.steps)
    if calls_out(program.body):
        return _untimed(default, "since it calls Python functions, which may have effects")
    if (sample := sample or invented(program, executable)) is None:
        return _untimed(default, "since no random data is known to suit it")
    search = _Search(program, Rig(program, sample), default, executable, clock, report)
    if earlier:
        search.try_answers(earlier)
    while search.untried and len(search.trials) < most_trials and search.has_time_until(deadline):
        search.try_next()
    return search.finish(deadline)


def _untimed(default: Trial, remark: str) -> Tuning:
    default = replace(default, remark=remark)
    return Tuning((default,), default)


def _compiled(program: Program, machine: Machine) -> Executable:
    with native.COMPILER_LOCK:
        return Executable(cache.find_or_build(program, machine))


class _Search:
    def __init__(
        self,
        program: Program,
        rig: Rig,
        default: Trial,
        executable: Executable,
        clock: Clock,
        report: Callable[[Trial], None],
    ) -> None:
        self._program, self._rig, self._clock, self._report = program, rig, clock, report
        self._unscheduled = executable.build.unscheduled
        self._track, self._expected = Track(rig, clock), rig.results(executable)
        self._usual_seconds = self._leader_seconds = self._track.seconds(executable)
        self._longest_trial = _USUAL_COMPILE + self._track.shortest_final
        self.trials = [replace(default, seconds=self._usual_seconds)]
        self._leaders = [(0, executable)]  # each trial that has been in front
        self._seen = {default.steps}
        self._asked: set[tuple[str, Answer]] = set()
        report(self.trials[0])
        self.untried = self._planned(default.machine)[1]  # changes to the leader's answers

    def has_time_until(self, deadline: float) -> bool:
        return self._clock() + self._longest_trial + self._track.shortest_final <= deadline

    def try_next(self) -> None:
        self._asked.add(change := self.untried.pop(0))
        leader = self.trials[self._leaders[-1][0]]
        self.try_answers(tuple(sorted(dict([*leader.machine.answers, change]).items())))

    def try_answers(self, answers: Answers) -> None:
        began, machine = self._clock(), replace(self.trials[0].machine, answers=answers)
        try:
            trial = self._tried(machine)
        except Exception as error:  # the default works, so one candidate's failure need not end the search
            trial = Trial(machine, remark=f"since it failed with {type(error).__name__}: {error}".partition("\n")[0])
        if trial:
            self.trials.append(trial)
            self._report(trial)
        self._longest_trial = max(self._longest_trial, self._clock() - began)

    def _tried(self, machine: Machine) -> Trial | None:
        """None for a schedule that has been seen. Planning is much cheaper than compiling."""
        steps, rivals = self._planned(machine)
        if steps in self._seen:
            return None
        self._seen.add(steps)
        executable = _compiled(self._program, machine)
        if not agree(self._rig.results(executable), self._expected, self._program.strict):
            return Trial(machine, steps, remark="since its results differ from the default's")
        race = self._track.heat(executable, self._leaders[-1][1])
        seconds = self._leader_seconds * race.ratio
        if race.looks_faster:
            self._leaders.append((len(self.trials), executable))
            self._leader_seconds = seconds
            self.untried = [change for change in rivals if change not in self._asked]
        return Trial(machine, steps, seconds)

    def finish(self, deadline: float) -> Tuning:
        """Of many trials, one may lead by luck. So each leader, from the last, has to beat the default afresh."""
        (winner, default), *finalists = self._leaders
        for number, executable in reversed(finalists):
            race = self._track.final(executable, default, deadline)
            remark = "" if race.is_faster else "but not clearly faster than the default"
            self.trials[number] = replace(self.trials[number], seconds=self._usual_seconds * race.ratio, remark=remark)
            if race.is_faster:
                winner = number
            if race.is_faster or self._clock() + self._track.shortest_final > deadline:
                break
        return Tuning(tuple(self.trials), self.trials[winner], is_complete=not self.untried)

    def _planned(self, machine: Machine) -> tuple[tuple[Step, ...], list[tuple[str, Answer]]]:
        with native.compiling():
            schedule = plan(self._unscheduled, machine)
        return tuple(schedule.steps), schedule.choices.rivals(schedule.steps)
