"""How hybrid bears load: ten times the work, and a core that another process holds."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from time import perf_counter

import hybrid
from benchmarks import memory, report, roofline
from benchmarks.peers import OURS, PEERS
from benchmarks.rounds import BUDGET, in_new_process, run_in_one_process
from benchmarks.tables.core import CORE

TIMES = 10
# The shapes for a multiple of the work. Both sizes are past two L2 caches of 1 MiB, and fit an L3 of 32 MiB.
SHAPES = {
    "matmul": lambda times: [(384 * times, 512), (512, 512)],
    "min_plus": lambda times: [(384 * times, 512), (512, 512)],
    "conv2d": lambda times: [(times, 64, 66, 66), (64, 64, 3, 3)],
    "attention": lambda times: [(4 * times, 512, 64)] * 3,
    "softmax": lambda times: [(272 * times, 1024)],
    "blur": lambda times: [(272 * times, 1024)],
    "column_sum": lambda times: [(544 * times, 1024)],
}
GROWN = {
    f"{row} x{times}": replace(CORE[row], shapes=shapes(times))
    for row, shapes in SHAPES.items()
    for times in (1, TIMES)
}
CROWDED = ("matmul", "min_plus", "softmax", "layernorm", "stencil")


def growth(rounds: int) -> str:
    results = run_in_one_process(f"{__name__}:GROWN", list(GROWN), PEERS[OURS].adapter, rounds)
    if results.failed_rows:
        sys.exit(report.failures(results))
    least, most = (
        roofline.measure_limits({row: GROWN[f"{row} x{times}"] for row in SHAPES}, rounds) for times in (1, TIMES)
    )
    body = []
    for row in SHAPES:
        pair = [f"{row} x{times}" for times in (1, TIMES)]
        cells = [results.cell(name, OURS) for name in pair]
        peaks = [f"{in_new_process(peak_bytes, name) / memory.MIB:.1f}" for name in pair]
        growths = [f"{after.seconds / before.seconds:.1f}x" for before, after in [cells, (least[row], most[row])]]
        body.append([row, *map(report.milliseconds, cells), *growths, *peaks])
    return report.paragraphs(
        "Ten times the work: the target is 12x the time. The machine's own limit grows by more than 10x where "
        "the larger size gets less from the caches. Memory is the peak beyond the inputs and the output.",
        report.markdown_table(["workload", "ms", "ms, 10x", "growth", "the limit's growth", "MiB", "MiB, 10x"], body),
    )


def peak_bytes(row: str) -> int:
    kernel, inputs = hybrid.kernel(GROWN[row].kernel), GROWN[row].inputs()
    kernel.compile(*inputs)
    memory.reset_peak()
    before = memory.peak_bytes()
    result = kernel(*inputs)
    return max(0, memory.peak_bytes() - before - result.nbytes)


def neighbour(rounds: int) -> str:
    body = [
        [row, f"{alone * 1e3:.2f}", f"{crowded * 1e3:.2f}", report.ratio_text(crowded / alone)]
        for row, (alone, crowded) in in_new_process(alone_and_crowded, rounds).items()
    ]
    return report.paragraphs(
        "With another process holding one core, beside one thread on an idle machine. The target is 1.2x the time. "
        "Times are mean milliseconds, since a median would hide the calls that wait for the neighbour.",
        report.markdown_table(["workload", "one thread", "all threads, with a neighbour", "time"], body),
    )


def alone_and_crowded(rounds: int) -> dict[str, tuple[float, float]]:
    times = {}
    for row in CROWDED:
        inputs = CORE[row].inputs()
        call, alone, crowded = partial(hybrid.kernel(CORE[row].kernel), *inputs), [], []
        for _ in range(rounds):
            hybrid.set_num_threads(1)
            alone.append(_mean_seconds(call))
            hybrid.set_num_threads(len(report.cores()))
            with _a_core_held():
                crowded.append(_mean_seconds(call))
                result = call()
        if CORE[row].error(result, inputs) > 1:
            sys.exit(f"{row} is wrong beside a neighbour")
        times[row] = min(alone), min(crowded)
    return times


def _mean_seconds(call: Callable[[], object]) -> float:
    call()
    count, start = 0, perf_counter()
    while not count or perf_counter() < start + BUDGET:
        call()
        count += 1
    return (perf_counter() - start) / count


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
