"""What a worker can find out about a row, other than its time. Each probe takes a `Trial` and gives figures."""

import ctypes
import gc
import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from time import perf_counter

import numpy as np

import hybrid
from benchmarks import report
from benchmarks.libraries import to_numpy
from benchmarks.measure import Figures, Trial, WrongResult, median_seconds
from benchmarks.rows import in_torch
from hybrid.runtime import buffers


def _bytes(result: np.ndarray | tuple[np.ndarray, ...]) -> int:
    return sum(map(_bytes, result)) if isinstance(result, tuple) else result.nbytes


def _peak_bytes() -> int:
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


def peak_memory(trial: Trial) -> Figures:
    """The bytes that a call adds to a process which has its inputs and its compiled code. It needs Linux."""
    (call := trial.prepared())()
    # Memory that was freed is still resident, and the call would reuse it unseen.
    buffers.release_idle()
    gc.collect()
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # lowers the peak to the present size
    before = _peak_bytes()
    result = call()
    added = _peak_bytes() - before
    trial.check(result)
    return {"peak": added, "results": 0 if trial.row.in_place else _bytes(to_numpy(result))}


def _seconds(call: Callable[[], object]) -> float:
    start = perf_counter()
    call()
    return perf_counter() - start


def first_call(trial: Trial, is_cold: bool) -> Figures:
    """For a row with both passes, the forward pass has been called before."""
    row, results = trial.row, []
    if row.backward:
        if trial.adapter.package == "torch":
            in_torch(lambda x: -x, [0], np.ones(1), np.ones(1))  # torch's own first gradient imports SymPy
        replace(trial, row=replace(row, backward=False), inputs=trial.inputs[:-1]).prepared()()
    loading = _seconds(lambda: hybrid.kernel("def f(x): return -x")(np.ones(1))) if is_cold and not row.backward else 0
    call = trial.prepared()
    own = _seconds(lambda: results.append(call()))
    trial.check(*results)
    return {"compiling": own, "cold": loading + own} if is_cold else {"warm": own}


def share_of_limit(trial: Trial, rounds: int) -> Figures:
    """The row and its limit are timed in turns: a virtual machine's share of the last cache can halve in a minute."""
    from benchmarks import limits  # it loads LLVM

    row, inputs = trial.row, trial.inputs
    trial.check(result := (call := trial.prepared())())
    operations = row.operations(trial.expected.size, *inputs) if row.operations else 0
    read, written = row.bytes_read(*inputs), _bytes(to_numpy(result))
    least = partial(limits.least_seconds, operations, inputs[0].dtype == "int8", read, written)
    turns = [(*least(), median_seconds(call, trial.budget / 2)[0]) for _ in range(rounds)]
    arithmetic, memory, ours = map(min, zip(*turns, strict=True))
    limit = max(arithmetic, memory)
    amounts = {"M operations": operations / 1e6, "G a second": operations / ours / 1e9, "MiB": read + written}
    return {"ms": ours, **amounts, "bound by": memory > arithmetic, "limit": limit, "share": limit / ours}


def run_time_sizes(trial: Trial, rounds: int) -> Figures:
    row, count = trial.row, len(trial.inputs[trial.row.batched[0]])

    def first(length: int) -> Sequence[np.ndarray]:
        return [x[:length] if at in row.batched else x for at, x in enumerate(trial.inputs)]

    def ratio(length: int) -> float:
        exact, general, inputs = hybrid.kernel(row.kernel), hybrid.kernel(row.kernel), first(length)
        for fewer in (1, 2):
            general.compile(*first(length - fewer))
        if "size" not in general.compile(*inputs).ir.splitlines()[0] or row.error(general(*inputs), inputs) > 1:
            raise WrongResult("there is no right variant with run-time sizes")
        exact.compile(*inputs)
        calls = [partial(kernel, *inputs) for kernel in (exact, general)]
        fastest = np.min([[median_seconds(call, trial.budget)[0] for call in calls] for _ in range(rounds)], axis=0)
        return float(fastest[0] / fastest[1])

    return {"full batch": ratio(count), "a tenth, or 5": ratio(min(count, max(5, count // 10)))}


def beside_a_neighbour(trial: Trial, rounds: int) -> Figures:
    def mean_seconds() -> float:
        call()
        count, start = 0, perf_counter()
        while not count or perf_counter() < start + trial.budget:
            call()
            count += 1
        return (perf_counter() - start) / count

    call, alone, crowded = trial.prepared(), [], []
    for _ in range(rounds):
        hybrid.set_num_threads(1)
        alone.append(mean_seconds())
        hybrid.set_num_threads(len(report.cores()))
        with _a_core_held():
            crowded.append(mean_seconds())
            result = call()
    trial.check(result)
    return {"one thread": min(alone), "all, with a neighbour": min(crowded), "time": min(crowded) / min(alone)}


@contextmanager
def _a_core_held() -> Iterator[None]:
    spin = f"import os\nprint(flush=True)\nwhile os.getppid() == {os.getpid()}: sum(range(10_000))"
    with subprocess.Popen([sys.executable, "-S", "-c", spin], stdout=subprocess.PIPE) as process:
        try:
            with suppress(AttributeError):
                os.sched_setaffinity(process.pid, report.cores()[-1:])
            process.stdout.readline()
            yield
        finally:
            process.kill()
