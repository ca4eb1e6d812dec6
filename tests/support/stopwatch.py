"""Simulated time, for the tests of tuning."""

from hybrid.runtime.executable import Executable


class Stopwatch:
    """A clock that only launches move: the nth schedule to run takes `costs[n]` seconds, and any later one `rest`.

    A cost may be an iterator, with the time of each launch.
    """

    def __init__(self, monkeypatch, *costs, spoiled=None, rest=9):
        self.now, self.schedules, self.launches = 0.0, [], []
        run = Executable.run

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
                arrays[-1].flat[-1] += 10

        monkeypatch.setattr(Executable, "run", timed)

    def __call__(self):
        return self.now
