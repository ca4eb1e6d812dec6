"""`python -m hybrid selftest`: checks a dozen kernels against NumPy on each device, and times them."""

import statistics
import time
import timeit
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hybrid.array.tensor import Tensor
from hybrid.runtime.cuda.device import DEFAULT_STREAM, Device, is_simulated
from hybrid.selftest.cases import CASES, Case

__all__ = ["CASES", "run"]

_TIMING = 0.05  # seconds of calls
_MOST_CALLS = 50


def run(device: Device | None, size: int | None = None) -> int:
    """Prints a line for each kernel as it ends, and gives how many failed. A device of None is the CPU."""
    size = size or (1024 if device is None else 16 if is_simulated() else 4096)
    _show("kernel", "first input", "first call, s", "then, ms", "result")
    failures = 0
    for name, case in CASES.items():
        inputs = case.inputs(np.random.default_rng(0), size)
        try:
            first, usual, error = _tried(case, inputs, device)
        except Exception as failure:  # the other kernels may still work
            times, verdict = ("", ""), f"FAILED: {type(failure).__name__}: {failure}"
        else:
            times = f"{first:.2f}", f"{usual * 1e3:.3f}"
            verdict = "ok" if error <= case.tolerance else f"WRONG: off by {error:.2g} of the largest result"
        _show(name, f"{inputs[0].dtype}{list(inputs[0].shape)}", *times, verdict)
        failures += verdict != "ok"
    return failures


def _show(*cells: str) -> None:
    print("  {:<20}{:<24}{:>14}{:>11}  {}".format(*cells), flush=True)


def _tried(case: Case, inputs: Sequence[Any], device: Device | None) -> tuple[float, float, float]:
    """The seconds of the first call, which compiles, and of a later one; and the error of the two."""
    function, placed = case.compiled(), [Tensor(x).to(device or "cpu") for x in inputs]
    began = time.perf_counter()
    results = [function(*placed).asnumpy()]
    first = time.perf_counter() - began
    usual = _median_seconds(lambda: function(*placed), device)
    results.append(function(*placed).asnumpy())
    expected = case.expected(*(x.astype(np.float64) if x.dtype.kind == "f" else x for x in inputs))
    return first, usual, float(np.abs(np.stack(results) - expected).max() / np.abs(expected).max())


def _median_seconds(call: Callable[[], object], device: Device | None) -> float:
    times: list[float] = []
    deadline = time.perf_counter() + _TIMING
    while not times or (len(times) < _MOST_CALLS and time.perf_counter() < deadline):
        times.append(device.seconds(call, DEFAULT_STREAM) if device else timeit.timeit(call, number=1))
    return statistics.median(times)
