"""Simulated time, for the tests of tuning."""

import numpy as np

from hybrid.runtime.cuda.array import on_host
from hybrid.runtime.cuda.executable import DeviceExecutable
from hybrid.runtime.executable import Executable


class Stopwatch:
    """A clock that only launches move: the nth schedule to run takes `costs[n]` seconds, and any later one `rest`.

    A cost may be an iterator, with the time of each launch.
    """

    def __init__(self, monkeypatch, *costs, spoiled=None, rest=9, gpu=None):
        self.now, self.schedules, self.launches = 0.0, [], []
        kind = DeviceExecutable if gpu else Executable
        run = kind.run

        def timed(executable, arrays, scalars, extents):
            before = [array.copy() for array in arrays]
            run(executable, arrays, scalars, extents)
            if executable.build.steps not in self.schedules:
                self.schedules.append(executable.build.steps)
            number = self.schedules.index(executable.build.steps)
            cost = costs[number] if number < len(costs) else rest
            self.now += cost if isinstance(cost, int | float) else next(cost)
            self.launches.append((number, before))
            if number == spoiled:
                wrong = np.array(on_host(arrays[-1]))
                wrong.flat[-1] += 10
                arrays[-1][...] = wrong

        def between_events(work, stream):
            """The host's clock is of no use here: it shows the same time for every schedule."""
            began = self.now
            work()
            seconds, self.now = self.now - began, began + 1
            return seconds

        monkeypatch.setattr(kind, "run", timed)
        if gpu:
            monkeypatch.setattr(gpu, "seconds", between_events)

    def __call__(self):
        return self.now
