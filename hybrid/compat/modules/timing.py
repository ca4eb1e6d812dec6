"""What `time_evaluator` measures."""

import math
import statistics
from collections.abc import Callable, Sequence

from hybrid.runtime.cuda.device import DEFAULT_STREAM, Device
from hybrid.runtime.profiling import wall_seconds


class BenchmarkResult:
    """Seconds for one call. Each of `results` is the mean of one repeat."""

    def __init__(self, results: Sequence[float]) -> None:
        self.results = tuple(results)
        self.mean, self.median = statistics.fmean(results), statistics.median(results)
        self.min, self.max, self.std = min(results), max(results), statistics.pstdev(results)

    def __repr__(self) -> str:
        return f"BenchmarkResult({', '.join(f'{name}={value}' for name, value in vars(self).items())})"


def measure(
    call: Callable[[], object], number: int, repeat: int, least_seconds: float, gpu: Device | None = None
) -> BenchmarkResult:
    """After one call that is not timed. `number` grows until a repeat takes `least_seconds`."""

    def calls() -> None:
        for _ in range(number):
            call()

    call()
    results: list[float] = []
    while len(results) < repeat:
        seconds = gpu.seconds(calls, DEFAULT_STREAM) if gpu else wall_seconds(calls)
        if seconds >= least_seconds:
            results.append(seconds / number)
        else:
            number = math.ceil(number * min(100, 1.2 * least_seconds / max(seconds, 1e-9)))
    return BenchmarkResult(results)
