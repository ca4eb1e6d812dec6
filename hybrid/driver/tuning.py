"""Searches for a faster schedule of a program, by measuring.

The search climbs from the default: it gives the planner another answer to one of its questions, and keeps the answer
if the new schedule gives the default's results sooner. The answers are all that is needed to build the winner again.
"""

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from hybrid.driver import cache, pipeline
from hybrid.driver.cache import Runnable
from hybrid.driver.tuning_samples import Rig, Sample, agree, invented
from hybrid.ir.nodes import Program
from hybrid.ir.traversal import calls_out
from hybrid.planning.targets import Answer, Answers, Target
from hybrid.runtime import native
from hybrid.runtime.cuda.device import DEFAULT_STREAM, Device
from hybrid.transforms.rewrites import Step

Clock = Callable[[], float]
Reporter = Callable[["Trial"], None]

_RESOLUTION = 1e-9
_TURN = 0.005  # seconds of calls
_MOST_CALLS = 200  # in a turn
_HEAT_ROUNDS = 7
_FEWEST_FINAL_ROUNDS, _MOST_FINAL_ROUNDS = 7, 40
_LONGEST_FINAL = 1.0  # seconds, once it has had its fewest rounds
_WORTHWHILE = 0.97  # of the other's time
_HOPELESS = 1.3
_LUCK = 0.01  # the chance that a build which is no faster wins enough rounds of a final
_USUAL_COMPILE = 0.5  # seconds, until one has been timed


@dataclass(frozen=True)
class Trial:
    machine: Target  # that was planned for, with the answers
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
    device: Device | None = None,
    deadline: float = math.inf,
    most_trials: float = math.inf,
    earlier: Answers = (),
    report: Reporter = lambda _: None,
    clock: Clock = time.perf_counter,
) -> Tuning:
    """Without a sample, one is made up, for the CPU. If the program faults on a sample that was given, that is raised.

    The `earlier` winner is tried first, however near the deadline is.
    """
    executable = _compiled(program, device, machine := cache.machine_for(device))
    if (has_effects := calls_out(program.body)) or (sample := sample or invented(program, executable)) is None:
        why = (
            "it calls Python functions, which may have effects" if has_effects else "no random data is known to suit it"
        )
        default = Trial(machine, executable.build.steps, remark=f"since {why}")
        return Tuning((default,), default)
    search = _Search(program, Rig(program, sample, device), executable, clock, report)
    if earlier:
        search.try_answers(earlier)
    while search.untried and len(search.trials) < most_trials and search.has_time_until(deadline):
        search.try_next()
    return search.finish(deadline)


def _compiled(program: Program, device: Device | None, machine: Target) -> Runnable:
    with native.COMPILER_LOCK:
        return cache.load(program, device, machine)


@dataclass(frozen=True)
class Race:
    ratios: tuple[float, ...]  # the challenger's time over the holder's, in each round

    @property
    def ratio(self) -> float:
        return statistics.median(self.ratios)

    @property
    def looks_faster(self) -> bool:
        return self.ratio <= _WORTHWHILE

    @property
    def is_faster(self) -> bool:
        """By a sign test, which assumes nothing about the noise."""
        rounds, wins = len(self.ratios), sum(ratio < 1 for ratio in self.ratios)
        by_luck = sum(math.comb(rounds, count) for count in range(wins, rounds + 1)) / (1 << rounds)
        return self.looks_faster and by_luck <= _LUCK


class Track:
    """Times two builds against each other. They take turns, so that a busy moment counts against both."""

    def __init__(self, rig: Rig, clock: Clock) -> None:
        self._rig, self._clock, self._first_turn = rig, clock, 0.0

    @property
    def shortest_final(self) -> float:
        """In seconds, once something has been timed."""
        return 2 * _FEWEST_FINAL_ROUNDS * self._first_turn

    def seconds(self, executable: Runnable) -> float:
        """The median call of a turn."""
        launch, clock, start = self._rig.launcher(executable), self._clock, self._clock()
        calls: list[float] = []
        # The first call wakes the threads and fills the caches, which only a long one can afford.
        while len(calls) < _MOST_CALLS and clock() - start < _TURN * (1 if len(calls) > 1 else 10):
            self._rig.restore()
            calls.append(max(self._timed(launch), _RESOLUTION))
        self._first_turn = self._first_turn or clock() - start
        return statistics.median(calls[1:] or calls)

    def _timed(self, launch: Callable[[], None]) -> float:
        """A launch on a GPU returns at once, so events time it."""
        if self._rig.device:
            return self._rig.device.seconds(launch, DEFAULT_STREAM)
        began = self._clock()
        launch()
        return self._clock() - began

    def heat(self, challenger: Runnable, holder: Runnable) -> Race:
        """A short race, which ends as soon as the challenger is far behind or has lost most of the rounds."""

        def is_over(ratios: list[float]) -> bool:
            is_behind = min(ratios) > _HOPELESS or 2 * sum(ratio > _WORTHWHILE for ratio in ratios) > _HEAT_ROUNDS
            return is_behind or len(ratios) == _HEAT_ROUNDS

        return self._race(challenger, holder, is_over)

    def final(self, challenger: Runnable, holder: Runnable, deadline: float) -> Race:
        """Its length does not depend on who is ahead, as the sign test requires."""
        last_start = min(deadline, self._clock() + _LONGEST_FINAL) - 2 * self._first_turn

        def is_over(ratios: list[float]) -> bool:
            return len(ratios) >= (_FEWEST_FINAL_ROUNDS if self._clock() > last_start else _MOST_FINAL_ROUNDS)

        return self._race(challenger, holder, is_over)

    def _race(self, challenger: Runnable, holder: Runnable, is_over: Callable[[list[float]], bool]) -> Race:
        ratios: list[float] = []
        while not ratios or not is_over(ratios):
            order = (holder, challenger) if len(ratios) % 2 else (challenger, holder)
            times = {executable: self.seconds(executable) for executable in order}
            ratios.append(times[challenger] / times[holder])
        return Race(tuple(ratios))


class _Search:
    def __init__(self, program: Program, rig: Rig, executable: Runnable, clock: Clock, report: Reporter) -> None:
        self._program, self._rig, self._clock, self._report = program, rig, clock, report
        self._unscheduled = executable.build.unscheduled
        self._track, self._expected = Track(rig, clock), rig.results(executable)
        self._usual_seconds = self._leader_seconds = self._track.seconds(executable)
        self._longest_trial = _USUAL_COMPILE + self._track.shortest_final
        machine = cache.machine_for(rig.device)
        self.trials = [Trial(machine, executable.build.steps, self._usual_seconds)]
        self._leaders = [(0, executable)]  # each trial that has been in front
        self._seen = {executable.build.steps}
        self._asked: set[tuple[str, Answer]] = set()
        report(self.trials[0])
        self.untried = self._planned(machine)[1]  # changes to the leader's answers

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

    def _tried(self, machine: Target) -> Trial | None:
        """None for a schedule that has been seen. Planning is much cheaper than compiling."""
        steps, rivals = self._planned(machine)
        if steps in self._seen:
            return None
        self._seen.add(steps)
        executable = _compiled(self._program, self._rig.device, machine)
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

    def _planned(self, machine: Target) -> tuple[tuple[Step, ...], list[tuple[str, Answer]]]:
        with native.compiling():
            schedule = pipeline.planned(self._unscheduled, machine)
        return tuple(schedule.steps), schedule.choices.rivals(schedule.steps)
