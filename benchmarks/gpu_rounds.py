"""Time rows on a GPU, each in a process of its own, since a kernel's fault spoils the device for a whole process.

Compiling takes far longer than timing. So several rows compile at once, and then each has the GPU to itself in turn.
"""

import faulthandler
import fcntl
import os
import pkgutil
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import cache, partial
from multiprocessing.pool import ThreadPool
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

import hybrid
from benchmarks import report
from benchmarks.adapters import ADAPTERS
from benchmarks.libraries import to_torch, torch
from benchmarks.measure import Figures, Measurement, Trial, measure, refusal
from benchmarks.results import Results, is_ours
from benchmarks.rounds import Run, in_new_process
from benchmarks.rows import COPY, OURS, Row, in_torch, widened
from benchmarks.worker import labelled
from hybrid.runtime.cuda import device as devices
from hybrid.runtime.cuda.array import empty_on

_ROUND = 0.02  # seconds of calls between two events
_MOST_CALLS = 100  # in a round
_SLOW = 0.5  # seconds of a call that is timed only once
_LONGEST_COMPILE, _LONGEST_TURN = 150, 60  # seconds, after which a row's process ends
_ROW_BYTES = 6 << 30  # of the GPU's memory, for each row that is under way


@cache
def has_torch() -> bool:
    """One that can use the GPU."""
    return not devices.is_simulated() and ADAPTERS["torch"].installed and torch.cuda.is_available()


class GpuRun(Run):
    def __post_init__(self) -> None:
        """Each row's process computes its reference."""

    def time(self) -> Results:
        self.times = results = self.results()
        room = torch.cuda.get_device_properties(0).total_memory // _ROW_BYTES if has_torch() else 2
        with ThreadPool(max(1, min(room, len(report.cores()) * 3 // 4))) as pool:
            for row, found in pool.imap_unordered(lambda row: (row, self._measured(row)), self.rows):
                for column, measurements in found.items():
                    results.add(row, column, measurements)
                print(report.line(results, row), flush=True)
        print()
        return results

    def _measured(self, row: str) -> dict[str, list[Measurement]]:
        settings = self.suite, row, self.columns, str(self.folder / "lock"), self.small, self.rounds
        try:
            found = in_new_process(measure_row, *settings)
        except subprocess.CalledProcessError as error:
            return {OURS: [Measurement("", "crashed", detail=f"exit status {error.returncode}")]}
        return {column: [Measurement(**fields) for fields in each] for column, each in found.items()}


def measure_row(suite: str, name: str, columns: Sequence[str], lock: str, small: bool, rounds: int) -> dict[str, Any]:
    """Each column's measurements. Whatever the host can do alone is done outside the row's turn."""
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # the other rows have the other cores
    row: Row = pkgutil.resolve_name(suite)[name]
    inputs, is_torchs = row.inputs(small), bool(row.torch) and has_torch()
    wide, expected = (widened(inputs), None) if is_torchs else ([], row.expected(inputs))
    found: dict[str, list[Measurement]] = {column: [] for column in columns}
    ready, timed = [], []

    @contextmanager
    def failing(column: str, label: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            found[column].append(refusal(label, error))
        if has_torch():
            torch.cuda.empty_cache()

    with _holding(Path(lock), fcntl.LOCK_SH, _LONGEST_COMPILE):
        for column, label, trial in trials(row, columns, inputs):
            with failing(column, label):
                call = trial.prepared()
                if column != "torch":  # which has nothing to compile, and may want all of the memory
                    call()
                ready.append((column, label, trial, call))
        devices.find().synchronize(None)
    with _holding(Path(lock), fcntl.LOCK_EX, _LONGEST_TURN):
        if is_torchs:
            try:
                expected = in_torch(row.torch[0], row.wanted if row.backward else (), *wide, device="cuda")
            except torch.OutOfMemoryError:
                return {OURS: [asdict(Measurement("", "n/a", detail="its reference does not fit on this GPU"))]}
            torch.cuda.empty_cache()
        for column, label, trial, call in ready:
            with failing(column, label):
                timed.append((column, label, trial, device_seconds(call, rounds), trial.on_host(call())))
        if row.is_memory_bound:
            size = row.bytes_read(*inputs) + np.size(expected) * np.dtype(row.dtype).itemsize
            found[COPY].append(Measurement("", "ok", {"seconds": _copy_seconds(size // 2, rounds)}))
    for column, label, trial, seconds, result in timed:
        found[column].append(measure(label, partial(_checked, seconds, result), replace(trial, expected=expected)))
    return {column: list(map(asdict, each)) for column, each in found.items()}


def trials(row: Row, columns: Sequence[str], inputs: Sequence[Any]) -> Iterator[tuple[str, str, Trial]]:
    """Ours comes first. The columns of one library share their inputs, unless they write them."""
    if has_torch():
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    converters = {"torch": partial(to_torch, device="cuda"), "hybrid": lambda x: hybrid.Tensor(x).to("cuda")}

    @cache
    def shared(package: str) -> list[Any]:
        return [converters[package](x) if isinstance(x, np.ndarray) else x for x in inputs]

    for column in sorted(row.columns.keys() & columns, key=lambda column: (not is_ours(column), column)):
        route, formulations = row.columns[column]
        adapter = replace(ADAPTERS[route], convert=converters[package := ADAPTERS[route].package])
        if package == "hybrid" or has_torch():
            for label, each in labelled(formulations):
                yield column, label, Trial(row, adapter, each, inputs if row.in_place else shared(package), None)


def _checked(seconds: float, result: Any, trial: Trial) -> Figures:
    trial.compare(result)
    return {"seconds": seconds}


@contextmanager
def _holding(lock: Path, kind: int, limit: float) -> Iterator[None]:
    """A call that is stuck in the driver cannot be interrupted, so past the limit the process says where, and ends."""
    with lock.open("a") as file:
        fcntl.flock(file, kind)
        faulthandler.dump_traceback_later(limit, exit=True)
        try:
            yield
        finally:
            faulthandler.cancel_dump_traceback_later()


def device_seconds(call: Callable[[], object], rounds: int) -> float:
    """The mean of the best round, between events on the default stream, which is torch's too."""

    def mean(count: int) -> float:
        def calls() -> None:
            for _ in range(count):
                call()

        return devices.find().seconds(calls, devices.DEFAULT_STREAM) / count

    call()
    if (once := mean(1)) > _SLOW:
        return once
    return min(mean(_calls_in_a_round(once)) for _ in range(rounds))


def host_seconds(call: Callable[[], object], rounds: int) -> float:
    """The mean of the best round. The queue is emptied between rounds, so that it never fills."""

    def mean(count: int) -> float:
        devices.find().synchronize(None)
        began = perf_counter()
        for _ in range(count):
            call()
        return (perf_counter() - began) / count

    call()
    count = _calls_in_a_round(mean(1))
    return min(mean(count) for _ in range(rounds))


def _calls_in_a_round(seconds: float) -> int:
    return max(1, min(_MOST_CALLS, int(_ROUND / seconds)))


def _copy_seconds(size: int, rounds: int) -> float:
    source, target = (empty_on(devices.find(), (size,), np.dtype("uint8")) for _ in range(2))
    return device_seconds(partial(target.__setitem__, ..., source), rounds)
