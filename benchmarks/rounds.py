"""Run the columns in turn, each in a process of its own: a library's idle threads spin, and would slow the next."""

import argparse
import json
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from benchmarks.measure import Measurement, Probe, timed
from benchmarks.results import Results, is_ours
from benchmarks.rows import Row
from benchmarks.worker import Job

ROOT = Path(__file__).parent.parent
BUDGET = 0.2  # seconds of calls per measurement
TIMEOUT = 900  # seconds per worker


def worker_environment(inherited: Mapping[str, str]) -> dict[str, str]:
    # These two tie OpenBLAS to an older processor's kernels, which can slow NumPy's product 3x.
    kept = {name: value for name, value in inherited.items() if name not in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")}
    # Keep freed memory in the process, or page faults outweigh the kernels.
    return kept | {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "4000000000"}


def run_job(job: Job, environment: Mapping[str, str]) -> Iterator[tuple[str, list[Measurement]]]:
    """Yield each row's measurements. A row that kills its worker is reported, and a new worker takes the rest."""
    while job.rows:
        job.output.write_text("")
        try:
            done = subprocess.run(
                [sys.executable, "-m", "benchmarks.worker"],
                input=pickle.dumps(job),
                capture_output=True,
                cwd=ROOT,
                env=worker_environment(os.environ) | environment,
                timeout=TIMEOUT,
            )
            last_words = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            cause = f"exit status {done.returncode} {last_words}".strip()
        except subprocess.TimeoutExpired:
            cause = f"still running after {TIMEOUT} s"
        lines = job.output.read_text().splitlines()
        for (row, _), line in zip(job.rows, lines, strict=False):
            yield row, [Measurement(**fields) for fields in json.loads(line)]
        if len(lines) < len(job.rows):
            yield job.rows[len(lines)][0], [Measurement("", "crashed", detail=cause)]
        job = replace(job, rows=job.rows[len(lines) + 1 :])


@dataclass
class Run:
    """Some rows of one table."""

    suite: str  # module:attribute of the table's rows
    rows: Mapping[str, Row]
    columns: Sequence[str]
    folder: Path  # an empty one
    rounds: int = 1
    small: bool = False  # to check the rows quickly
    environment: Mapping[str, str] = field(default_factory=dict)  # added to the workers'
    headline: Sequence[str] = ()  # rows that have a mean of their own
    times: Results | None = None  # once they are known

    def __post_init__(self) -> None:
        """The references are computed before any timing, so that they disturb none."""
        for name, row in self.rows.items():
            (self.folder / name).write_bytes(pickle.dumps(row.expected(row.inputs(self.small))))

    @property
    def ours(self) -> list[str]:
        return list(filter(is_ours, self.columns))

    def results(self, columns: Sequence[str] | None = None) -> Results:
        return Results(self.rows, self.columns if columns is None else columns)

    def probe(
        self, results: Results, probe: Probe, column: str, rows: list[tuple[str, Collection[str]]], **environment: str
    ) -> None:
        """Adds to the results what one process finds. Each row comes with the formulations to leave out."""
        rows = [each for each in rows if column in self.rows[each[0]].columns]
        job = Job(self.suite, column, rows, probe, self.folder, self.small, 0 if self.small else BUDGET)
        # The other libraries keep their code between processes by default.
        caches = {"NUMBA_CACHE_DIR": f"{self.folder}/.numba", "JAX_COMPILATION_CACHE_DIR": f"{self.folder}/.jax"}
        caches["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
        for row, measurements in run_job(job, {**caches, **self.environment, **environment}):
            results.add(row, column, measurements)

    def time(self) -> Results:
        self.times = results = self.results()
        if len(self.columns) == 1:
            # These rows are compared with each other, and speeds drift more between processes than between rows.
            turns = [(row, ()) for number in range(self.rounds) for row in list(self.rows)[:: (-1) ** number]]
            self.probe(results, timed, *self.columns, turns)
            return results
        for number in range(self.rounds):
            for column in self.columns[:: (-1) ** number]:
                rows = [(row, results.settled(row, column)) for row in self.rows if results.needs_round(row, column)]
                print(f"round {number + 1} of {self.rounds}: {column}, {len(rows)} rows", file=sys.stderr)
                self.probe(results, timed, column, rows)
        return results


def in_new_process(function: Callable[..., Any], *arguments: object) -> Any:
    """Calls a module's function as a worker would. Its arguments and its result are JSON."""
    call = f"module.{function.__name__}(*json.loads(sys.argv[1]))"
    spec = sys.modules[function.__module__].__spec__  # which has the name even of the one that runs as `__main__`
    program = f"import json, sys, {spec and spec.name} as module; print(json.dumps({call}))"
    command = [sys.executable, "-c", program, json.dumps(arguments)]
    printed = subprocess.check_output(command, cwd=ROOT, env=worker_environment(os.environ))
    return json.loads(printed.splitlines()[-1])


def add_rounds_option(parser: argparse.ArgumentParser, default: int | None) -> None:
    def rounds(text: str) -> int:
        if int(text) < 1:
            raise argparse.ArgumentTypeError("must be at least 1")
        return int(text)

    parser.add_argument("--rounds", type=rounds, default=default, metavar="N", help=f"default: {default or 'by table'}")
