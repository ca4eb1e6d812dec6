"""The questions that can be asked of any rows. Each gives its results, and a table of them in Markdown."""

import compileall
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

import hybrid
from benchmarks import gpu_rounds, probes, report
from benchmarks.libraries import to_torch, torch
from benchmarks.measure import Figures
from benchmarks.report import Format, duration, paragraphs, ratio_text
from benchmarks.results import Results
from benchmarks.rounds import ROOT, Run, worker_environment
from benchmarks.tables.core import CORE
from hybrid.runtime.cuda import device as devices

Answer = tuple[Results, str]
_SECONDS = "{:.2f}".format
_START_UP = """
import time
start = time.perf_counter()
import numpy as np
import {library}

@{decorator}
def matmul(a, b):
    c = {zeros}((a.shape[0], b.shape[1]), a.dtype)
    for i in range(a.shape[0]):
        for j in range(b.shape[1]):
            for k in range(a.shape[1]):
                c[i, j] += a[i, k] * b[k, j]
    return c

a = np.ones((256, 256), "float32")
assert (matmul(a, a) == 256).all()
print(time.perf_counter() - start)
"""


def _mebibytes(size: float) -> str:
    return f"{size / 2**20:.1f}"


def times(run: Run) -> Answer:
    """Each row's time, beside its peers'."""
    return (results := run.time()), report.comparison(results, run.headline)


def memory(run: Run) -> Answer:
    """Peak MiB beyond the inputs, results included. After `times`, it is that of each one's fastest formulation."""
    results, timed = run.results(), run.times or run.results()
    # Here, memory that is freed has to go back to the system.
    malloc = {"MALLOC_MMAP_MAX_": "65536", "MALLOC_TRIM_THRESHOLD_": "131072"}
    for row in run.rows:
        for column in run.columns:
            slower = {m.formulation for m in timed.outcomes(row, column)} - {timed.cell(row, column).formulation}
            run.probe(results, probes.peak_memory, column, [(row, slower)], **malloc)
    more = {"results": lambda row: _mebibytes(results.cell(row, run.ours[0]).figures.get("results", 0))}
    return results, paragraphs(memory.__doc__, report.side_by_side(results, _mebibytes, more))


def first_call(run: Run) -> Answer:
    """Seconds for the first call in a new process, with an empty cache and a warm one. Compiling is the part of a cold
    call that is not loading the compiler. A row with both passes follows its forward pass.
    """
    column = run.ours[0]
    results, warm = run.results([column]), run.results([column])
    for row in [*run.rows] * run.rounds:
        with tempfile.TemporaryDirectory() as cache:
            for each in (results, warm):
                probe = partial(probes.first_call, is_cold=each is results)
                run.probe(each, probe, column, [(row, ())], HYBRID_CACHE_DIR=cache)
    for (row, _), colds in results.measurements.items():
        best = warm.cell(row, column)
        colds[:] = [replace(m, figures=m.figures | best.figures) if m.figures else m for m in colds]
        colds += [best] * (best.status != "ok")
    table = report.our_figures(results, dict.fromkeys(["cold", "compiling", "warm"], _SECONDS), "compiling")
    return results, paragraphs(summary(first_call), table)


def _in_one_process(
    measure: Callable[[Run], Answer], run: Run, probe: Callable[..., Figures], formats: Mapping[str, Format]
) -> Answer:
    results = run.results(run.ours[:1])
    run.probe(results, partial(probe, rounds=run.rounds), run.ours[0], [(row, ()) for row in run.rows])
    return results, paragraphs(summary(measure), report.our_figures(results, formats, "limit"))


def limits(run: Run) -> Answer:
    """Each row's share of its limit: the longer of its operations at the peak rate, and its bytes at the bandwidth for
    so many. An `exp` or a division counts as one operation, and a byte counts once. Times are milliseconds.
    """
    formats = {"M operations": "{:,.0f}".format, "G a second": "{:.0f}".format, "MiB": _mebibytes}
    formats |= {"bound by": ("arithmetic", "memory").__getitem__, "limit": duration, "ms": duration}
    return _in_one_process(limits, run, probes.share_of_limit, formats | {"share": "{:.0%}".format})


def run_time_sizes(run: Run) -> Answer:
    """The speed of each row when its first extent is a run-time size, beside code for the exact shapes."""
    formats = dict.fromkeys(["full batch", "a tenth, or 5"], ratio_text)
    return _in_one_process(run_time_sizes, run, probes.run_time_sizes, formats)


def neighbour(run: Run) -> Answer:
    """With another process holding one core, beside one thread on an idle machine. The target is 1.2x the time. Times
    are mean milliseconds, since a median would hide the calls that wait for the neighbour.
    """
    formats = {"one thread": duration, "all, with a neighbour": duration, "time": ratio_text}
    return _in_one_process(neighbour, run, probes.beside_a_neighbour, formats)


def machine(rounds: int) -> str:
    """The machine's peak rates of arithmetic, and its bandwidths."""
    from benchmarks.limits import table  # it loads LLVM

    return table()


def start_up(rounds: int) -> str:
    """The first call of a product in a new process, imports included. The target is to be no slower than numba."""
    plain = _START_UP.format(library="numba", decorator="numba.njit", zeros="np.zeros")
    ours = _START_UP.format(library="hybrid", decorator="hybrid.kernel", zeros="output_tensor")
    programs = {"plain numba": plain, "hybrid, empty cache": ours, "hybrid, warm cache": ours}

    def seconds(folder: str, program: str) -> float:
        (script := Path(folder, "start_up.py")).write_text(program)
        environment = worker_environment(os.environ) | {"HYBRID_CACHE_DIR": folder, "PYTHONPATH": str(ROOT)}
        return float(subprocess.check_output([sys.executable, script], env=environment))

    def one_round() -> list[float]:
        with tempfile.TemporaryDirectory() as folder:
            return [seconds(folder, program) for program in programs.values()]

    for package in ("hybrid", "frontends", "runtime"):  # as installing does, and as it has done for numba
        compileall.compile_dir(ROOT / package, quiet=2)
    best = np.min([one_round() for _ in range(rounds)], axis=0)
    body = [[name, _SECONDS(each), ratio_text(each / best[0])] for name, each in zip(programs, best, strict=True)]
    return paragraphs(summary(start_up), report.markdown_table(["first call", "seconds", "time"], body))


def launches(rounds: int) -> str:
    """Microseconds that a call on a GPU takes on the host. The target is 8."""
    if reason := devices.absence():
        return f"No launch was timed: {reason}."
    row = CORE["bias_gelu"]
    kernel, inputs = hybrid.kernel(row.kernel), [hybrid.Tensor(x).to("cuda") for x in row.inputs(small=True)]
    calls = {"a kernel on three Tensors": partial(kernel, *inputs)}
    if gpu_rounds.has_torch():
        theirs = [to_torch(x, "cuda") for x in row.inputs(small=True)]
        calls |= {"on three torch tensors": partial(kernel, *theirs), "torch.add": partial(torch.add, *theirs[:2])}
    body = [[title, f"{gpu_rounds.host_seconds(call, rounds) * 1e6:.1f}"] for title, call in calls.items()]
    return paragraphs(summary(launches), report.markdown_table(["call", "µs"], body))


def summary(measure: Callable[..., object]) -> str:
    return " ".join(measure.__doc__.split())


MEASURES = {each.__name__: each for each in (times, memory, first_call, limits, run_time_sizes, neighbour)}
# These need no rows, and are named as tables are.
WITHOUT_ROWS = {each.__name__: each for each in (machine, start_up, launches)}
