"""Time one formulation of one row, and check what it returns."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter
from typing import Any, Literal

import numpy as np

from benchmarks.adapters import Adapter
from benchmarks.libraries import to_numpy
from benchmarks.rows import Row

Status = Literal["ok", "wrong", "refused", "crashed", "n/a"]
Figures = dict[str, float]


@dataclass(frozen=True)
class Measurement:
    formulation: str
    status: Status
    figures: Figures = field(default_factory=dict)  # if the status is "ok"
    detail: str = ""

    @property
    def value(self) -> float | None:
        """The first figure, of which less is better."""
        return next(iter(self.figures.values()), None)


class WrongResult(Exception):
    pass


@dataclass(frozen=True)
class Trial:
    """What a probe is given."""

    row: Row
    adapter: Adapter
    formulation: Any
    inputs: Sequence[Any]
    expected: Any
    budget: float = 0  # seconds of calls for one figure

    def prepared(self) -> Callable[[], Any]:
        function = self.adapter.prepare(self.formulation, self.row)
        call = partial(function, *self._arguments())
        if not self.row.in_place:
            return call
        # Each call gives another answer, so the one to check is made afresh.
        return lambda: (call(), lambda: function(*self._arguments()))[1]

    def _arguments(self) -> list[Any]:
        inputs = [np.copy(x) for x in self.inputs] if self.row.in_place else self.inputs
        return [self.adapter.convert(x) if isinstance(x, np.ndarray) else x for x in inputs]

    def check(self, result: Any) -> None:
        self.compare(self.on_host(result))

    def on_host(self, result: Any) -> Any:
        return to_numpy(result() if self.row.in_place else result)

    def compare(self, arrays: Any) -> None:
        if defect := self.row.defect(arrays, self.expected):
            raise WrongResult(defect)


Probe = Callable[[Trial], Figures]


def median_seconds(call: Callable[[], Any], budget: float, repeats: int = 1) -> tuple[float, Any]:
    """Repeat a call until the budget is spent; return its median time and its last result."""
    samples: list[float] = []
    deadline, more = perf_counter() + budget, range(repeats - 1)
    while not samples or perf_counter() < deadline:
        result = None  # lets the allocator reuse the last output's memory
        start = perf_counter()
        for _ in more:
            call()
        result = call()
        samples.append((perf_counter() - start) / repeats)
    # The first calls wake threads and fault pages in.
    return statistics.median(samples[len(samples) // 4 :]), result


def timed(trial: Trial) -> Figures:
    """The first and last results are both checked, since a reused buffer can spoil only later ones."""
    trial.check((call := trial.prepared())())
    seconds, result = median_seconds(call, trial.budget, trial.row.repeats)
    trial.check(result)
    return {"seconds": seconds}


def measure(name: str, probe: Probe, trial: Trial) -> Measurement:
    try:
        return Measurement(name, "ok", probe(trial))
    except WrongResult as error:
        return Measurement(name, "wrong", detail=str(error))
    except Exception as error:
        return refusal(name, error)


def refusal(name: str, error: Exception) -> Measurement:
    first_line = str(error).strip().partition("\n")[0]
    return Measurement(name, "refused", detail=f"{type(error).__name__}: {first_line}"[:200])
