"""Time one formulation of one row, and check what it returns."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter
from typing import Literal

import numpy as np

from benchmarks.peers import Adapter
from benchmarks.tables.core import Array, Workload

Status = Literal["ok", "wrong", "refused", "crashed", "missing"]


@dataclass(frozen=True)
class Measurement:
    formulation: str
    status: Status
    seconds: float | None = None  # the median call, if the status is "ok"
    first_call: float | None = None  # compilation included
    detail: str = ""


def defect(result: np.ndarray, expected: np.ndarray, workload: Workload) -> str:
    """What is wrong with a result; empty if nothing is."""
    if result.shape != expected.shape:
        return f"shape {result.shape}, expected {expected.shape}"
    if result.dtype != workload.dtype:
        return f"dtype {result.dtype}, expected {workload.dtype}"
    if not result.flags.c_contiguous:
        return "not contiguous"
    deviation = workload.deviation(result, expected)
    return f"off by {deviation:.3g} times the tolerance" if deviation > 1 else ""


def median_seconds(call: Callable[[], Array], budget: float) -> tuple[float, Array]:
    """Repeat a call until the budget is spent; return its median time and its last result."""
    samples: list[float] = []
    deadline = perf_counter() + budget
    while not samples or perf_counter() < deadline:
        result = None  # lets the allocator reuse the last output's memory
        start = perf_counter()
        result = call()
        samples.append(perf_counter() - start)
    # The first calls wake threads and fault pages in.
    return statistics.median(samples[len(samples) // 4 :]), result


def measure(
    name: str, call: Callable[[], Array], adapter: Adapter, workload: Workload, expected: np.ndarray, budget: float
) -> Measurement:
    """Time a call. Its first and last results are both checked, since a reused buffer can spoil only later ones."""
    try:
        start = perf_counter()
        result = call()
        first_call = perf_counter() - start
        problem = defect(adapter.to_numpy(result), expected, workload)
        if not problem:
            del result
            seconds, result = median_seconds(call, budget)
            problem = defect(adapter.to_numpy(result), expected, workload)
    except Exception as error:
        return refusal(name, error)
    if problem:
        return Measurement(name, "wrong", detail=problem)
    return Measurement(name, "ok", seconds, first_call)


def refusal(name: str, error: Exception) -> Measurement:
    first_line = str(error).strip().partition("\n")[0]
    return Measurement(name, "refused", detail=f"{type(error).__name__}: {first_line}"[:200])
