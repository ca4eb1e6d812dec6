"""The process in which one column is measured. It reads a pickled `Job` and writes a line of JSON for each row."""

import json
import pickle
import pkgutil
import sys
from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from benchmarks.adapters import ADAPTERS
from benchmarks.measure import Measurement, Probe, Trial, measure
from benchmarks.rows import Row


@dataclass(frozen=True)
class Job:
    suite: str  # module:attribute of a dict of rows
    column: str
    rows: list[tuple[str, Collection[str]]]  # each with the formulations to leave out
    probe: Probe
    folder: Path  # holds each row's expected result, in a file of the row's name
    small: bool
    budget: float

    @property
    def output(self) -> Path:
        return self.folder / "measurements.jsonl"


def labelled(formulations: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    for number, each in enumerate(formulations, 1):
        yield f"{number} {each[-1] if isinstance(each, tuple) else getattr(each, '__name__', '')}", each


def measure_row(job: Job, name: str, row: Row, skip: Collection[str]) -> Iterator[Measurement]:
    inputs, expected = row.inputs(job.small), pickle.loads((job.folder / name).read_bytes())
    adapter, formulations = row.columns[job.column]
    for label, each in labelled(formulations):
        if label not in skip:
            yield measure(label, job.probe, Trial(row, ADAPTERS[adapter], each, inputs, expected, job.budget))


def main() -> None:
    job: Job = pickle.load(sys.stdin.buffer)
    suite = pkgutil.resolve_name(job.suite)
    with job.output.open("w") as output:
        for name, skip in job.rows:
            print(json.dumps(list(map(asdict, measure_row(job, name, suite[name], skip)))), file=output, flush=True)


if __name__ == "__main__":
    main()
