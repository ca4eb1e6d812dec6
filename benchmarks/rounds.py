"""Run the peers in turn, each in a process of its own: a library's idle threads spin, and would slow the next."""

import argparse
import json
import os
import pickle
import pkgutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.measure import Measurement
from benchmarks.peers import OURS, Peer
from benchmarks.results import Results
from benchmarks.worker import Job

ROOT = Path(__file__).parent.parent
BUDGET = 0.2  # seconds of calls per measurement
TIMEOUT = 900  # seconds per worker


def worker_environment(inherited: Mapping[str, str]) -> dict[str, str]:
    # These two tie OpenBLAS to an older processor's kernels, which can slow NumPy's product 3x.
    kept = {name: value for name, value in inherited.items() if name not in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")}
    # Keep freed memory in the process, or page faults outweigh the kernels.
    return kept | {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "4000000000"}


@contextmanager
def expected_results(suite: str, rows: Iterable[str]) -> Iterator[Path]:
    """A folder of the rows' float64 references, computed before any timing so that they disturb none."""
    workloads = pkgutil.resolve_name(suite)
    with tempfile.TemporaryDirectory(prefix="hybrid-benchmarks-") as folder:
        for row in rows:
            np.save(Path(folder, f"{row}.npy"), workloads[row].expected(workloads[row].inputs()))
        yield Path(folder)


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


def run_in_one_process(suite: str, rows: list[str], adapter: str, rounds: int) -> Results:
    """For rows that are compared with each other: speeds drift more between processes than between them."""
    results = Results(rows, [OURS])
    turns = [(row, ()) for number in range(rounds) for row in (reversed(rows) if number % 2 else rows)]
    with expected_results(suite, rows) as folder:
        for row, measurements in run_job(Job(suite, adapter, turns, folder, BUDGET), {}):
            results.add(row, OURS, measurements)
    return results


def in_new_process(function: Callable[..., Any], *arguments: object) -> Any:
    """Calls a module's function as a worker would. Its arguments and its result are JSON."""
    call = f"module.{function.__name__}(*json.loads(sys.argv[1]))"
    spec = sys.modules[function.__module__].__spec__  # which has the name even of the one that runs as `__main__`
    program = f"import json, sys, {spec and spec.name} as module; print(json.dumps({call}))"
    command = [sys.executable, "-c", program, json.dumps(arguments)]
    return json.loads(subprocess.check_output(command, cwd=ROOT, env=worker_environment(os.environ)))


def add_rounds_option(parser: argparse.ArgumentParser, default: int) -> None:
    def rounds(text: str) -> int:
        if int(text) < 1:
            raise argparse.ArgumentTypeError("must be at least 1")
        return int(text)

    parser.add_argument("--rounds", type=rounds, default=default, metavar="N", help="default: %(default)s")


def parse_rounds(arguments: list[str], module: str, description: str | None, default: int) -> int:
    """The command line of a benchmark whose only option is `--rounds`."""
    parser = argparse.ArgumentParser(prog=f"python -m benchmarks.{module}", description=description)
    add_rounds_option(parser, default)
    return parser.parse_args(arguments).rounds


def run_rounds(suite: str, rows: list[str], peers: Mapping[str, Peer], rounds: int, budget: float = BUDGET) -> Results:
    results = Results(rows, list(peers))
    present = [name for name, peer in peers.items() if peer.installed]
    with expected_results(suite, rows) as folder:
        for number in range(1, rounds + 1):
            for name in present if number % 2 else reversed(present):
                pending = [(row, results.settled(row, name)) for row in rows if results.needs_round(row, name)]
                print(f"round {number} of {rounds}: {name}, {len(pending)} of {len(rows)} rows", file=sys.stderr)
                job = Job(suite, peers[name].adapter, pending, folder, budget)
                for row, measurements in run_job(job, peers[name].environment):
                    results.add(row, name, measurements)
    return results
