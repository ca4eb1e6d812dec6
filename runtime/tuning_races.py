"""Times two builds of a program against each other. They take turns, so that a busy moment counts against both."""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass

from hybrid.runtime.executable import Executable
from hybrid.runtime.tuning_samples import Rig

Clock = Callable[[], float]

_RESOLUTION = 1e-9
_TURN = 0.005  # seconds of calls
_MOST_CALLS = 200  # in a turn
_HEAT_ROUNDS = 7
_FEWEST_FINAL_ROUNDS, _MOST_FINAL_ROUNDS = 7, 40
_LONGEST_FINAL = 1.0  # seconds, once it has had its fewest rounds
_WORTHWHILE = 0.97  # of the other's time
_HOPELESS = 1.3
_LUCK = 0.01  # the chance that a build which is no faster wins enough rounds of a final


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
    def __init__(self, rig: Rig, clock: Clock) -> None:
        self._rig, self._clock, self._first_turn = rig, clock, 0.0

    @property
    def shortest_final(self) -> float:
        """In seconds, once something has been timed."""
        return 2 * _FEWEST_FINAL_ROUNDS * self._first_turn

    def seconds(self, executable: Executable) -> float:
        """The median call of a turn."""
        launch, clock, start = self._rig.launcher(executable), self._clock, self._clock()
        calls: list[float] = []
        # The first call wakes the threads and fills the caches, which only a long one can afford.
        while len(calls) < _MOST_CALLS and clock() - start < _TURN * (1 if len(calls) > 1 else 10):
            self._rig.restore()
            began = clock()
            launch()
            calls.append(max(clock() - began, _RESOLUTION))
        self._first_turn = self._first_turn or clock() - start
        return statistics.median(calls[1:] or calls)

    def heat(self, challenger: Executable, holder: Executable) -> Race:
        """A short race, which ends as soon as the challenger is far behind or has lost most of the rounds."""

        def is_over(ratios: list[float]) -> bool:
            is_behind = min(ratios) > _HOPELESS or 2 * sum(ratio > _WORTHWHILE for ratio in ratios) > _HEAT_ROUNDS
            return is_behind or len(ratios) == _HEAT_ROUNDS

        return self._race(challenger, holder, is_over)

    def final(self, challenger: Executable, holder: Executable, deadline: float) -> Race:
        """Its length does not depend on who is ahead, as the sign test requires."""
        last_start = min(deadline, self._clock() + _LONGEST_FINAL) - 2 * self._first_turn

        def is_over(ratios: list[float]) -> bool:
            return len(ratios) >= (_FEWEST_FINAL_ROUNDS if self._clock() > last_start else _MOST_FINAL_ROUNDS)

        return self._race(challenger, holder, is_over)

    def _race(self, challenger: Executable, holder: Executable, is_over: Callable[[list[float]], bool]) -> Race:
        ratios: list[float] = []
        while not ratios or not is_over(ratios):
            order = (holder, challenger) if len(ratios) % 2 else (challenger, holder)
            times = {executable: self.seconds(executable) for executable in order}
            ratios.append(times[challenger] / times[holder])
        return Race(tuple(ratios))
