"""The process in which one peer is timed. It reads a pickled `Job` and writes one line of JSON per finished row."""

import json
import pickle
import pkgutil
import sys
from collections.abc import Collection
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.measure import Measurement, measure, refusal
from benchmarks.peers import Adapter
from benchmarks.tables.core import Workload


@dataclass(frozen=True)
class Job:
    suite: str  # module:attribute of a dict of workloads
    adapter: str  # module:attribute
    rows: list[tuple[str, Collection[str]]]  # each with the formulations to leave out
    folder: Path  # holds each row's expected result
    budget: float

    @property
    def output(self) -> Path:
        return self.folder / "measurements.jsonl"


def measure_row(job: Job, adapter: Adapter, row: str, workload: Workload, skip: Collection[str]) -> list[Measurement]:
    inputs = workload.inputs()
    expected = np.load(job.folder / f"{row}.npy", mmap_mode="r")
    try:
        formulations = adapter.formulations(row, workload)
        arguments = [adapter.from_numpy(x) for x in inputs]
    except Exception as error:
        return [refusal("", error)]
    return [
        measure(name, partial(function, *arguments), adapter, workload, expected, job.budget)
        for name, function in formulations.items()
        if name not in skip
    ]


def main() -> None:
    job: Job = pickle.load(sys.stdin.buffer)
    suite, adapter = pkgutil.resolve_name(job.suite), pkgutil.resolve_name(job.adapter)
    with job.output.open("w") as output:
        for row, skip in job.rows:
            measurements = measure_row(job, adapter, row, suite[row], skip)
            print(json.dumps([asdict(m) for m in measurements]), file=output, flush=True)


if __name__ == "__main__":
    main()
